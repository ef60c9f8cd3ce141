//! How many nodes have a route out for a balancer, and why none has.

use ulb_crds::config::{BalancerConfig, Routing};
use ulb_crds::{BgpOptions, FaultReason};

use super::nodes::NodeReports;
use super::sessions::{Sessions, worst_problem};
use crate::decide::fault::{Fault, some_of};
use crate::world::{Key, World};

#[derive(Default)]
pub struct RoutingStatus {
    /// `None` if the balancer needs no routes.
    pub nodes: Option<u32>,
    /// Why no node has a route out.
    pub unrouted: Option<Fault>,
    /// The peers that the balancer names, and that don't run.
    pub missing_peers: Option<Fault>,
}

pub fn routing(
    config: &BalancerConfig,
    world: &World,
    reports: &NodeReports,
    sessions: &Sessions,
) -> RoutingStatus {
    let Some(routing) =
        config.routing.as_ref().filter(|_| config.address_owners.len() < config.addresses.len())
    else {
        return RoutingStatus::default();
    };
    let bgp = if let Routing::Bgp(options) = routing { Some(options) } else { None };
    // A route in the kernel's table outlasts the agent.
    let is_live =
        |node: &str| !world.presence.is_silent(node) && (bgp.is_none() || !sessions.may_have_ended(node));
    let routed = reports.iter().filter(|(node, report)| report.routed.contains(&config.vni) && is_live(node));
    let nodes = routed.count() as u32;
    let missing_peers = bgp.and_then(|options| missing_peers(options, world, sessions));
    let unrouted = (nodes == 0).then(|| {
        let of_peers = bgp.and_then(|options| peer_fault(config, options, missing_peers.as_ref(), sessions));
        of_peers.unwrap_or_else(|| {
            // A balancer with ports has a condition of its own for that.
            if config.ports.is_empty() && !config.has_other_backends {
                let message = "No endpoint is ready, so no node announces the addresses. Check that the Service's selector \
                               matches running pods.";
                return Fault::new(FaultReason::NoBackends, message);
            }
            let message = "No node has a route out for the addresses yet. If this lasts, see the agents' logs. \
                           Balancers that share an address announce it only from the ingress nodes that they have in common.";
            Fault::new(FaultReason::NotAnnounced, message)
        })
    });
    RoutingStatus { nodes: Some(nodes), unrouted, missing_peers }
}

fn missing_peers(options: &BgpOptions, world: &World, sessions: &Sessions) -> Option<Fault> {
    let missing = options.peers.iter().flatten().filter(|name| !sessions.peers.contains_key(*name));
    let described = missing.map(|name| match world.bgp_peers.get(&Key::new("", name)) {
        Some(_) => format!("the BgpPeer {name}, which is refused: see its conditions"),
        None => format!("the BgpPeer {name}, which does not exist: create it, or correct the name"),
    });
    let described = some_of(described, "; and ");
    (!described.is_empty())
        .then(|| Fault::new(FaultReason::NoPeers, format!("announce.bgp.peers names {described}.")))
}

/// Why no ingress node has a session that takes the routes. `None` if one has.
fn peer_fault(
    config: &BalancerConfig,
    options: &BgpOptions,
    missing_peers: Option<&Fault>,
    sessions: &Sessions,
) -> Option<Fault> {
    let is_wanted = |name: &&String| options.peers.as_ref().is_none_or(|names| names.contains(name));
    let peers = Vec::from_iter(sessions.peers.keys().filter(is_wanted));
    if peers.is_empty() {
        let message = "The addresses are announced by BGP, but the cluster has no accepted BgpPeer. Create one, or \
                       see `kubectl get bgppeers`.";
        return missing_peers.cloned().or(Some(Fault::new(FaultReason::NoPeers, message)));
    }
    let all = peers.iter().flat_map(|peer| sessions.of(peer));
    let usable = all.filter(|it| config.ingress_nodes.as_ref().is_none_or(|nodes| nodes.contains(it.node)));
    if usable.clone().next().is_none() {
        let message = format!(
            "No Ready ingress node is selected by the BgpPeer {}. Check its spec.nodeSelector against \
             ingressNodeSelector and the nodes' labels.",
            some_of(&peers, " or ")
        );
        return Some(Fault::new(FaultReason::NoPeers, message));
    }
    if usable.clone().any(|session| session.problem.is_none()) {
        return None;
    }
    worst_problem(usable)
        .map(|fault| Fault::new(fault.reason, format!("No node has a route out. {}", fault.message)))
}
