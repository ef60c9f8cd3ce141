//! What the agents' reports say of a balancer.

use std::cmp::Reverse;

use ulb_crds::config::BalancerConfig;
use ulb_crds::report::{AddressConflict, NodeReport};
use ulb_crds::{FaultReason, NodeCounts};

use crate::agents::nodes::AgentNodes;
use crate::agents::startup::StartupFailures;
use crate::decide::fault::{Fault, some_of};
use crate::world::World;

pub struct NodeReports<'a> {
    /// The Ready nodes that should run an agent, each with its report.
    nodes: Vec<(&'a str, Option<&'a NodeReport>)>,
    /// The same nodes' reports, the latest first.
    latest: Vec<(&'a str, &'a NodeReport)>,
    startup_failures: StartupFailures<'a>,
}

impl<'a> NodeReports<'a> {
    pub fn new(world: &'a World, agents: &'a AgentNodes) -> Self {
        let reports = world.reports_by_node();
        let nodes = agents.ready().map(|node| (node, reports.get(node).copied())).collect();
        let mut latest: Vec<_> =
            world.reports.values().filter(|report| agents.is_node_ready(&report.node)).collect();
        latest.sort_by_key(|report| Reverse(report.version));
        let latest = latest.into_iter().filter_map(|report| Some((&*report.node, report.body.as_ref()?)));
        Self { nodes, latest: latest.collect(), startup_failures: StartupFailures::new(world) }
    }

    /// Counts the nodes that have programmed this config, and says why the others have not.
    pub fn programming(&self, config: &BalancerConfig) -> (NodeCounts, Option<Fault>) {
        let (mut failed, mut pending) = (Vec::new(), Vec::new());
        for &(node, report) in &self.nodes {
            match report.and_then(|report| report.problem.as_ref().or(report.failed.get(&config.vni))) {
                Some(why) => failed.push(format!("node {node}: {why}")),
                // The revision covers the generation, so an edit is never taken for programmed.
                None if report.and_then(|r| r.programmed.get(&config.vni)) == Some(&config.revision) => {}
                None => pending.push(node),
            }
        }
        let total = self.nodes.len();
        let counts =
            NodeCounts { programmed: (total - failed.len() - pending.len()) as u32, total: total as u32 };
        let fault = if total == 0 {
            let message = "No Ready node runs an agent. Check the chart's agent.nodeSelector, agent.affinity \
                           and agent.tolerations.";
            Some(Fault::new(FaultReason::NoNodes, message))
        } else if !failed.is_empty() {
            Some(Fault::new(FaultReason::Failed, format!("Not programmed on {}", some_of(failed, "; "))))
        } else if !pending.is_empty() {
            Some(Fault::new(FaultReason::Pending, self.why_pending(&pending)))
        } else {
            None
        };
        (counts, fault)
    }

    fn why_pending(&self, nodes: &[&str]) -> String {
        let reasons = self.startup_failures.by_reason(nodes);
        let cause = if reasons.is_empty() {
            "If this lasts, see the agent's log there".to_owned()
        } else {
            let quoted = reasons.into_iter().map(|(why, nodes)| format!("{}: {why}", some_of(nodes, ", ")));
            format!("No agent runs on {}", some_of(quoted, "; "))
        };
        format!("Waiting for {}. {cause}.", some_of(nodes, ", "))
    }

    /// The Ready nodes that have reported, each with its report.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, &'a NodeReport)> {
        self.nodes.iter().filter_map(|&(node, report)| Some((node, report?)))
    }

    /// The pods whose replies leave from no VIP. They don't affect `Ready`, because a server may well answer
    /// most requests as it should.
    pub fn untranslated(&self, config: &BalancerConfig) -> Option<Fault> {
        let found: Vec<_> = (self.nodes.iter())
            .filter_map(|&(node, report)| Some((node, report?.untranslated.get(&config.vni)?)))
            .map(|(node, pods)| format!("{} on node {node}", some_of(pods, ", ")))
            .collect();
        (!found.is_empty()).then(|| {
            let message = format!(
                "Replies of {} leave from another address than the VIP. `kubectl ulb doctor` shows which, and \
                 has the remedy.",
                some_of(found, "; ")
            );
            Fault::new(FaultReason::WrongSource, message)
        })
    }

    /// The backend that all connection ids name. It doesn't affect `Ready`, because anyone can forge ids.
    pub fn id_skew(&self, config: &BalancerConfig) -> Option<Fault> {
        let found: Vec<_> = (self.nodes.iter())
            .filter_map(|&(node, report)| Some((node, report?.sole_named.get(&config.vni)?)))
            .map(|(node, backends)| format!("{} (seen on node {node})", some_of(backends, ", ")))
            .collect();
        (!found.is_empty()).then(|| {
            let message = format!(
                "Connection ids name only the backend {}, even those of clients that began with other backends. \
                 Each server must put its own server id into the ids that it issues. If it can't, as nginx \
                 can't, remove spec.connectionId.",
                some_of(found, "; ")
            );
            Fault::new(FaultReason::OneServerId, message)
        })
    }

    /// A node that has died stays Ready for a while, and its last report still claims the addresses.
    /// The latest claim therefore wins.
    pub fn announcer(&self, config: &BalancerConfig) -> Option<&'a str> {
        let claim = self.latest.iter().find(|(_, report)| report.announcing.contains(&config.vni));
        claim.filter(|_| config.needs_announcer()).map(|&(node, _)| node)
    }

    /// Another host that answers for an address, by the latest report of a node that leads for the balancer.
    /// The fault comes first if the address waits for that host, and second if it is announced all the same.
    pub fn address_conflict(&self, config: &BalancerConfig) -> [Option<Fault>; 2] {
        let mut reports = self.latest.iter().map(|(_, report)| report);
        let leader =
            reports.find(|it| it.announcing.contains(&config.vni) || it.conflicts.contains_key(&config.vni));
        let conflict = leader.and_then(|report| report.conflicts.get(&config.vni));
        let is_its = |address| config.addresses.contains(address) || config.snat_addresses.contains(address);
        let Some(AddressConflict { address, mac, announced }) =
            conflict.filter(|it| config.announce && is_its(&it.address))
        else {
            return [None, None];
        };
        let remedy = if *announced {
            "ulb goes on announcing it, so the two take each other's traffic. Remove the address from one of them."
        } else {
            "ulb announces it once that host lets go. Correct the address, or set spec.announce.force to take it."
        };
        let message = format!("The host with the MAC address {mac} answers for {address}. {remedy}");
        let fault = Some(Fault::new(FaultReason::AddressInUse, message));
        if *announced { [None, fault] } else { [fault, None] }
    }

    pub fn check_ingress(&self, config: &BalancerConfig) -> Result<(), Fault> {
        let has_shared_address = config.address_owners.len() < config.addresses.len();
        let takes_clients = |node: &str| {
            config.ingress_nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
                && (has_shared_address || config.address_owners.values().any(|owner| owner == node))
        };
        if self.nodes.iter().any(|&(node, _)| takes_clients(node)) {
            return Ok(());
        }
        let message = "No Ready node with an agent takes clients' packets for these addresses. Check \
                       spec.ingressNodeSelector against the nodes' labels.";
        Err(Fault::new(FaultReason::NoIngressNodes, message))
    }
}
