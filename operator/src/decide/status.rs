//! A balancer's status, from its outcome, its endpoints and the nodes' reports.

use std::cmp::Reverse;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use ulb_crds::config::{BackendsConfig, BalancerConfig};
use ulb_crds::health::ALL_PASS;
use ulb_crds::report::NodeReport;
use ulb_crds::{NodeCounts, Summary, UdpBalancerStatus, condition};

use super::backends::{self, Census};
use super::fleet::Fleet;
use super::health::checkup;
use super::plan::Outcome;
use super::resolve::Resolved;
use super::{Fault, some_of};
use crate::world::{Balancer, World};

pub const PENDING: &str = "Pending";
pub const NOT_ANNOUNCED: &str = "NotAnnounced";
pub const NOT_ACCEPTED: &str = "NotAccepted";

pub struct Statuses<'a> {
    world: &'a World,
    fleet: &'a Fleet,
    /// The nodes that are waited for, each with its report.
    nodes: Vec<(&'a str, Option<&'a NodeReport>)>,
    /// The same nodes' reports, the latest first.
    latest: Vec<(&'a str, &'a NodeReport)>,
    now: Timestamp,
}

impl<'a> Statuses<'a> {
    pub fn new(world: &'a World, fleet: &'a Fleet, now: Timestamp) -> Self {
        let reports = world.reports_by_node();
        let nodes = fleet.ready().map(|node| (node, reports.get(node).copied())).collect();
        let mut latest: Vec<_> =
            world.reports.values().filter(|report| fleet.is_ready(&report.node)).collect();
        latest.sort_by_key(|report| Reverse(report.version));
        let latest = latest.into_iter().filter_map(|report| Some((&*report.node, report.body.as_ref()?)));
        Self { world, fleet, nodes, latest: latest.collect(), now }
    }

    pub fn of(&self, balancer: &Balancer, outcome: &Outcome) -> UdpBalancerStatus {
        let running = outcome.running.as_ref();
        let config = running.map(|running| &running.config);
        let not_accepted = Fault::new(NOT_ACCEPTED, "The spec is refused: see the Accepted condition.");
        let mut census = match running {
            Some(running) => self.census(running),
            None => Census { fault: Some(not_accepted.clone()), ..Census::default() },
        };
        let health = config.and_then(|config| checkup(self.world, self.fleet, config)).map(|checkup| {
            census.counts.ready = census.counts.ready.saturating_sub(checkup.passed_over);
            (condition::BACKENDS_HEALTHY, checkup.fault, ALL_PASS)
        });
        let unfit = config.and_then(|config| self.obstacles(config));
        let unfit = unfit.map(|fault| (condition::NODES_FIT, Some(fault), ""));
        let (nodes, unprogrammed) = config.map(|config| self.programming(config)).unwrap_or_default();
        let refusal = outcome.refusal.clone().map(|mut fault| {
            if let Some(config) = config {
                fault.message += &format!(" Generation {} keeps running.", config.generation);
            }
            fault
        });
        let unprogrammed = refusal.as_ref().map(|_| not_accepted).or(unprogrammed);
        let announcer = config.and_then(|config| self.announcer(config));
        let unready = (refusal.clone())
            .or_else(|| running?.address_fault.clone())
            .or_else(|| census.fault.clone().filter(|_| !census.serves))
            .or_else(|| unprogrammed.clone())
            .or_else(|| self.check_ingress(config?).err())
            .or_else(|| (config?.needs_announcer() && announcer.is_none()).then(unannounced));

        let conditions = [
            (condition::ACCEPTED, refusal, "The spec is valid, allowed, and in no conflict."),
            (condition::BACKENDS_AVAILABLE, census.fault, "Every port has a backend."),
            (condition::PROGRAMMED, unprogrammed, "Every Ready node with an agent has this generation."),
            (condition::READY, unready, "Clients are served."),
        ];
        let addresses = config.map_or(&[][..], |config| &config.addresses);
        UdpBalancerStatus {
            observed_generation: Some(balancer.generation),
            conditions: (conditions.into_iter().chain(health).chain(unfit))
                .map(|(kind, fault, good)| self.condition(balancer, kind, fault, good))
                .collect(),
            addresses: addresses.iter().map(ToString::to_string).collect(),
            backends: Some(census.counts),
            nodes: Some(nodes),
            announcing_node: announcer.map(str::to_owned),
            vni: Some(outcome.vni),
            summary: Some(Summary {
                addresses: some_of(addresses, ","),
                ports: some_of(config.iter().flat_map(|config| &config.ports), ","),
                backends: format!("{}/{}", census.counts.ready, census.counts.total),
                nodes: format!("{}/{}", nodes.programmed, nodes.total),
            }),
        }
    }

    fn census(&self, running: &Resolved) -> Census {
        let census = backends::census(self.world, self.fleet, &running.config);
        match running.service_fault.clone() {
            Some(fault) => Census { fault: Some(fault), serves: false, ..census },
            None => census,
        }
    }

    fn programming(&self, config: &BalancerConfig) -> (NodeCounts, Option<Fault>) {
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
            let message =
                "No Ready node runs an agent. Check the chart's agent.nodeSelector and agent.tolerations.";
            Some(Fault::new("NoNodes", message))
        } else if !failed.is_empty() {
            Some(Fault::new("Failed", format!("Not programmed on {}", some_of(failed, "; "))))
        } else if !pending.is_empty() {
            let nodes = some_of(pending, ", ");
            Some(Fault::new(
                PENDING,
                format!("Waiting for {nodes}. If this lasts, see the agent's log there."),
            ))
        } else {
            None
        };
        (counts, fault)
    }

    /// They don't bear on `Ready`: a rule that the agent can't judge may well let the packets through.
    fn obstacles(&self, config: &BalancerConfig) -> Option<Fault> {
        let reports = self.nodes.iter().filter_map(|&(node, report)| Some((node, report?)));
        let found: Vec<_> = reports
            .flat_map(|(node, report)| {
                report.obstacles.iter().map(move |(check, words)| format!("node {node}, {check}: {words}"))
            })
            .collect();
        (matches!(config.backends, BackendsConfig::Service { .. }) && !found.is_empty()).then(|| {
            let message = format!("{}. `kubectl ulb doctor` has the remedies.", some_of(found, "; "));
            Fault::new("PacketsMayBeLost", message)
        })
    }

    /// A node that has died stays Ready for a while, with its last report. Its successor's is the later.
    fn announcer(&self, config: &BalancerConfig) -> Option<&'a str> {
        let claim = self.latest.iter().find(|(_, report)| report.announcing.contains(&config.vni));
        claim.filter(|_| config.needs_announcer()).map(|&(node, _)| node)
    }

    fn check_ingress(&self, config: &BalancerConfig) -> Result<(), Fault> {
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
        Err(Fault::new("NoIngressNodes", message))
    }

    fn condition(&self, balancer: &Balancer, kind: &str, fault: Option<Fault>, good: &str) -> Condition {
        let (status, reason, message) = match fault {
            Some(fault) => ("False", fault.reason, fault.message),
            None => ("True", kind, good.to_owned()),
        };
        let unchanged =
            balancer.status.conditions.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: Some(balancer.generation),
            last_transition_time: unchanged.map_or(Time(self.now), |old| old.last_transition_time.clone()),
        }
    }
}

fn unannounced() -> Fault {
    let message = "No node answers ARP or NDP for the addresses yet. If this lasts, check that an ingress node has a \
                   route to them on an uplink with a link, or set spec.announce.mode to None and route them yourself.";
    Fault::new(NOT_ANNOUNCED, message)
}
