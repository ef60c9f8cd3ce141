//! The series of BGP sessions and routed balancers.

use prometheus_client::registry::Registry;
use ulb_core::announce::bgp::{BfdState, SessionState, SessionStatus};
use ulb_core::announce::routes::{RouteStatus, routed_vips};
use ulb_core::desired::Desired;

use super::series::{CounterFamily, GaugeFamily, add, labels};

pub fn balancers(registry: &mut Registry, status: &RouteStatus, desired: &Desired) {
    let routes: GaugeFamily =
        add(registry, "balancer_routes", "Addresses for which the node has a route out");
    for balancer in desired.balancers.values() {
        let count = status.out_for(balancer).count();
        // Where no route is due, a count of 0 would raise an alert.
        if count > 0 || routed_vips(balancer, desired.cluster.as_deref()).next().is_some() {
            routes.get_or_create(&labels(balancer)).set(count as i64);
        }
    }
}

pub fn sessions(registry: &mut Registry, sessions: &[SessionStatus]) {
    let up: GaugeFamily = add(registry, "bgp_session_up", "Whether the BGP session is established");
    let established: CounterFamily =
        add(registry, "bgp_sessions_established", "Times that the session came up");
    let announced: GaugeFamily =
        add(registry, "bgp_announced_routes", "Routes that the router has been sent");
    let bfd_up: GaugeFamily = add(registry, "bfd_session_up", "Whether the session's BFD is up");
    for session in sessions {
        let labels = vec![("peer", session.peer.clone()), ("address", session.router().unwrap_or_default())];
        up.get_or_create(&labels).set((session.state == SessionState::Established).into());
        established.get_or_create(&labels).inc_by(session.times_established);
        announced.get_or_create(&labels).set(session.announced.len() as i64);
        if let Some(state) = session.bfd {
            bfd_up.get_or_create(&labels).set((state == BfdState::Up).into());
        }
    }
}
