//! What may lose a balancer's packets on a node. None of it affects `Ready`, because ulb can't tell for sure: a
//! firewall rule may let the packets through, and no client may ever come that way.

use std::collections::BTreeSet;

use ulb_crds::config::BalancerConfig;
use ulb_crds::{FaultReason, ReplyPath};

use super::backends::endpoints;
use super::nodes::NodeReports;
use crate::agents::nodes::AgentNodes;
use crate::decide::fault::{Fault, some_of};
use crate::world::World;

/// MetalLB announces from no node that has this label, and a cloud's balancer sends nothing there.
const EXCLUDED_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub fn obstacles(
    config: &BalancerConfig,
    world: &World,
    agents: &AgentNodes,
    reports: &NodeReports,
) -> Option<Fault> {
    let found = [
        of_balancer(config, reports),
        off_segment(config, world, reports),
        without_agent(config, world, agents),
        of_pods(config, reports),
    ];
    let sentences: Vec<_> = found.into_iter().flatten().collect();
    (!sentences.is_empty()).then(|| Fault::new(FaultReason::PacketsMayBeLost, sentences.join(" ")))
}

fn of_pods(config: &BalancerConfig, reports: &NodeReports) -> Option<String> {
    let found: Vec<_> = (reports.iter())
        .flat_map(|(node, report)| {
            report.obstacles.iter().map(move |(check, words)| format!("node {node}, {check}: {words}"))
        })
        .collect();
    (!config.backends.is_static() && !found.is_empty())
        .then(|| format!("{}. `kubectl ulb doctor` has the remedies.", some_of(found, "; ")))
}

fn of_balancer(config: &BalancerConfig, reports: &NodeReports) -> Option<String> {
    let found: Vec<_> = (reports.iter())
        .flat_map(|(node, report)| {
            let own = report.balancer_obstacles.iter().filter(|it| it.vnis.contains(&config.vni));
            own.map(move |it| format!("node {node}, {}: {}.", it.check, it.message))
        })
        .collect();
    (!found.is_empty()).then(|| some_of(found, " "))
}

/// The nodes that are not on a VIP's network, where that is a second network of other nodes. They can't know
/// it themselves.
fn off_segment(config: &BalancerConfig, world: &World, reports: &NodeReports) -> Option<String> {
    let segments = || reports.iter().filter_map(|(node, report)| Some((node, report.segments.as_ref()?)));
    config.addresses.iter().find_map(|vip| {
        let (range, _) = segments().flat_map(|(_, all)| all).find(|(it, second)| **second && it.contains(vip))?;
        let off = || segments().filter(|(_, all)| !all.keys().any(|it| it.contains(vip))).map(|(node, _)| node);
        let may_announce = |node: &&str| {
            config.needs_announcer() && config.ingress_nodes.as_ref().is_none_or(|nodes| nodes.contains(*node))
        };
        let announcers: Vec<_> = off().filter(may_announce).collect();
        if !announcers.is_empty() {
            return Some(format!(
                "{vip} lies on {range}, but may be announced by a node that is not on that network: {}. Leave such \
                 nodes out with spec.ingressNodeSelector, in the UdpBalancer or the AddressPool.",
                some_of(announcers, ", ")
            ));
        }
        let with_pods = nodes_that_reply(config, world);
        let senders: Vec<_> = off().filter(|node| with_pods.contains(*node)).collect();
        (!senders.is_empty()).then(|| {
            format!(
                "{vip} lies on {range}, but pods reply by another network from a node that is not on that one: {}. \
                 Set spec.replyPath to ViaIngress, in a UdpBalancer.",
                some_of(senders, ", ")
            )
        })
    })
}

/// The nodes whose pods reply by direct server return.
fn nodes_that_reply(config: &BalancerConfig, world: &World) -> BTreeSet<String> {
    if config.reply_path != ReplyPath::Direct {
        return BTreeSet::new();
    }
    endpoints(world, config).filter_map(|endpoint| Some(endpoint.pod?.node.clone())).collect()
}

/// Any node with an agent takes the packets for a Service's address, but its announcer may choose one without.
fn without_agent(config: &BalancerConfig, world: &World, agents: &AgentNodes) -> Option<String> {
    let is_announced_by_others =
        !config.announce && config.routing.is_none() && config.address_owners.len() < config.addresses.len();
    let service = config.address_service.as_ref().filter(|_| is_announced_by_others)?;
    let exposed = world.nodes.iter().filter(|(key, node)| {
        node.ready && !agents.contains(&key.name) && !node.labels.contains_key(EXCLUDED_LABEL)
    });
    let names: Vec<_> = exposed.map(|(key, _)| &key.name).collect();
    (!names.is_empty()).then(|| {
        format!(
            "MetalLB or the cloud may bring the addresses of Service {service} to a node that runs no agent: {}. Let \
             the agent run there, or give such nodes the label {EXCLUDED_LABEL}.",
            some_of(names, ", ")
        )
    })
}
