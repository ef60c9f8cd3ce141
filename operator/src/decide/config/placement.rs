//! Which nodes take a balancer's packets, and how they announce its addresses.

use std::collections::BTreeSet;

use ulb_crds::config::BalancerConfig;
use ulb_crds::endpoints::{EndpointHealth, ServiceKey};
use ulb_crds::{AnnounceMode, FaultReason};

use crate::decide::fault::Fault;
use crate::decide::intent::Placement;
use crate::world::World;

/// Returns why the addresses can't be announced.
pub fn resolve(config: &mut BalancerConfig, placement: &Placement, world: &World) -> Option<Fault> {
    if let Some(announce) = &placement.announce {
        (config.announce, config.force_announce) = (announce.mode == AnnounceMode::Layer2, announce.force);
        config.routing = announce.routing();
    }
    config.ingress_nodes = placement.node_selector.as_ref().map(|selector| {
        let nodes = world.nodes.iter().filter(|(_, node)| selector.matches(&node.labels));
        nodes.map(|(key, _)| key.name.clone()).collect()
    });
    // Without an announcer, packets may arrive at any node, and ulb can serve UDP there.
    let service = placement.local_to.as_ref().filter(|_| config.announce || config.routing.is_some())?;
    let Some(nodes) = nodes_with_endpoints(service, config.ingress_nodes.as_ref(), world) else {
        // The ingress nodes stay, since they hold the associations.
        (config.announce, config.routing) = (false, None);
        let message = format!(
            "Service {}/{} has externalTrafficPolicy Local, and no ingress node has a ready endpoint of it. Start \
             a pod on one, or set the policy to Cluster: UDP keeps the client's address under both.",
            service.namespace, service.name
        );
        return Some(Fault::new(FaultReason::NoIngressNodes, message));
    };
    config.ingress_nodes = Some(nodes);
    None
}

/// Like kube-proxy, this falls back to endpoints that are terminating. Last come the pods that only their node's
/// agent takes for serving: kube-proxy may drop TCP to them, but UDP must go on.
fn nodes_with_endpoints(
    service: &ServiceKey,
    selected: Option<&BTreeSet<String>>,
    world: &World,
) -> Option<BTreeSet<String>> {
    let usable = |mut nodes: BTreeSet<String>| {
        nodes.retain(|node| selected.is_none_or(|all| all.contains(node)));
        (!nodes.is_empty()).then_some(nodes)
    };
    let listed = |wanted| {
        let endpoints = world.slices_of(service).flat_map(|slice| &slice.nodes);
        usable(endpoints.filter(|(health, _)| *health == wanted).map(|(_, node)| node.clone()).collect())
    };
    let vouched_for = || {
        let serving =
            world.endpoints_of(service).into_iter().filter(|it| it.health != EndpointHealth::NotServing);
        usable(serving.filter_map(|endpoint| Some(endpoint.pod?.node.clone())).collect())
    };
    listed(EndpointHealth::Ready).or_else(|| listed(EndpointHealth::Draining)).or_else(vouched_for)
}
