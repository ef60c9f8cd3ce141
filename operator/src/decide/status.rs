//! Stage 5: tells each resource how its balancer is doing.
//!
//! [`evaluate`] gives a [`BalancerStatus`], which is the same for every kind of resource. Each kind has a
//! status writer in this folder, which turns that into a patch of the kind's own status fields.

mod backends;
mod bgp_peer;
mod conditions;
mod evaluate;
mod events;
mod gateway;
mod gateway_class;
mod health;
mod nodes;
mod obstacles;
mod own_ports;
mod patch;
mod pool;
mod routing;
mod service;
mod sessions;
mod udp_balancer;
mod udp_route;

/// The patches that take back what ulb has said of the Gateway API's objects.
pub mod gateway_api_at_uninstall {
    pub use super::gateway::at_uninstall as gateway;
    pub use super::gateway_class::at_uninstall as class;
    pub use super::udp_route::at_uninstall as route;
}

use ulb_crds::{BackendCounts, NodeCounts};

pub use self::bgp_peer::patches as peer_patches;
use self::evaluate::{BalancerStatus, evaluate};
pub use self::gateway_class::patches as class_patches;
use self::nodes::NodeReports;
pub use self::patch::StatusPatch;
pub use self::pool::patches as pool_patches;
pub use self::service::at_uninstall as service_status_at_uninstall;
use self::sessions::Sessions;
pub use self::udp_balancer::at_uninstall as udp_balancer_status_at_uninstall;
use super::inputs::Inputs;
use super::plan::Plan;
use crate::world::{BalancerId, GatewayApi, Kind};

pub struct StatusUpdate {
    pub id: BalancerId,
    /// `None` once the balancer is deleted.
    pub gauges: Option<BalancerGauges>,
    /// `None` if the resource's status is already right.
    pub patch: Option<StatusPatch>,
    /// Whether it is a first status that only says that the agents are at work.
    pub is_interim: bool,
}

/// What the operator's metrics show of a balancer.
#[derive(Clone, Copy, Default)]
pub struct BalancerGauges {
    pub ready: bool,
    pub backends: BackendCounts,
    pub nodes: NodeCounts,
}

/// Takes balancers from `stale` until `max_patches` of them need a patch. `hold_back` may take a patch out,
/// which then does not count.
pub fn updates(
    mut stale: impl Iterator<Item = BalancerId>,
    max_patches: usize,
    mut hold_back: impl FnMut(&mut StatusUpdate),
    is_retry: bool,
    plan: &Plan,
    Inputs { world, agents, now, .. }: Inputs<'_>,
) -> Vec<StatusUpdate> {
    let reports = NodeReports::new(world, agents);
    let sessions = Sessions::new(&plan.cluster.bgp_peers, world, agents);
    let status_of =
        |id: &BalancerId| Some(evaluate(plan.balancers.get(id)?, world, agents, &reports, &sessions));
    let GatewayApi { gateways, routes, .. } = &world.gateway_api;
    let (mut updates, mut patches) = (Vec::new(), 0);
    while patches < max_patches
        && let Some(id) = stale.next()
    {
        let status = status_of(&id);
        let route = plan
            .attachments
            .routes
            .get(&id.key)
            .filter(|_| id.kind == Kind::UdpRoute && id.gateway.is_none());
        // A route that gets no packets has no balancer, and must show as not ready all the same.
        let gauges = status.as_ref().map(gauges).or(route.map(|_| BalancerGauges::default()));
        let patch = match (id.kind, &status) {
            // That lasts for one write, so it is worth reporting only if writes fail.
            (_, Some(status)) if status.awaits_ledger() && !is_retry => None,
            (Kind::UdpBalancer, Some(status)) => udp_balancer::patch(&id, status, world, now),
            (Kind::UdpBalancer, None) => None,
            (Kind::Service, Some(status)) => service::patch(&id, status, world, now),
            (Kind::Service, None) => world.services.get(&id.key).and_then(service::withdraw),
            (Kind::Gateway, Some(status)) => {
                (gateways.get(&id.key).zip(plan.attachments.gateways.get(&id.key)))
                    .and_then(|(gateway, judged)| gateway::patch(&id, gateway, judged, status, now))
            }
            (Kind::Gateway, None) => {
                gateways.get(&id.key).and_then(|gateway| gateway::withdraw(gateway, now))
            }
            (Kind::UdpRoute, _) if id.gateway.is_some() => None,
            (Kind::UdpRoute, _) => {
                routes.get(&id.key).and_then(|object| udp_route::patch(&id, object, route, status_of, now))
            }
        };
        let is_new = |id: &BalancerId| {
            id.kind == Kind::UdpBalancer
                && world.udp_balancers.get(&id.key).is_some_and(|it| it.status.conditions.is_empty())
        };
        let is_interim = is_new(&id) && status.is_some_and(|status| status.awaits_agents());
        let mut update = StatusUpdate { id, gauges, patch, is_interim };
        hold_back(&mut update);
        patches += usize::from(update.patch.is_some());
        updates.push(update);
    }
    updates
}

fn gauges(status: &BalancerStatus<'_>) -> BalancerGauges {
    BalancerGauges { ready: status.unready.is_none(), backends: status.backends, nodes: status.nodes }
}
