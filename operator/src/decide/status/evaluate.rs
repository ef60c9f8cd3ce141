//! How a balancer is doing, from its place in the plan, its endpoints and the agents' reports.

use std::net::IpAddr;

use ulb_crds::config::{BalancerConfig, PortConfig};
use ulb_crds::{BackendCounts, FaultReason, NodeCounts};

use super::backends;
use super::health::{self, HealthSummary};
use super::nodes::NodeReports;
use super::obstacles::obstacles;
use super::own_ports;
use super::routing::{RoutingStatus, routing};
use super::sessions::Sessions;
use crate::agents::nodes::AgentNodes;
use crate::decide::fault::Fault;
use crate::decide::plan::{Assignment, PlannedBalancer, RunningBalancer};
use crate::world::World;

/// A balancer's status, whichever kind of resource asked for it. A fault that is `None` is good news.
#[derive(Default)]
pub struct BalancerStatus<'a> {
    pub vni: u32,
    pub affinity_generation: Option<i64>,
    /// Whether the agents have a config for it.
    pub is_running: bool,
    pub assignment: Option<&'a Assignment>,
    pub addresses: &'a [IpAddr],
    pub ports: &'a [PortConfig],
    pub backends: BackendCounts,
    pub nodes: NodeCounts,
    pub announcing_node: Option<&'a str>,
    /// How many nodes have a route out. `None` if it needs no routes.
    pub routing_nodes: Option<u32>,
    /// Why the current spec is not accepted.
    pub refusal: Option<Fault>,
    /// Why a port or an address family has no backend.
    pub backend_fault: Option<Fault>,
    /// Why a Ready node lacks the current config.
    pub unprogrammed: Option<Fault>,
    /// The first reason why the current spec does not serve clients.
    pub unready: Option<Fault>,
    /// `None` without a health check.
    pub health: Option<HealthSummary>,
    /// The backend that all connection ids name.
    pub id_skew: Option<Fault>,
    /// The backends that get no ports of their own.
    pub unassigned_ports: Option<Fault>,
    /// Another host that answers for an announced address.
    pub rival: Option<Fault>,
    /// The `BgpPeer`s that it names in vain.
    pub missing_peers: Option<Fault>,
    /// What may lose packets on a node.
    pub node_obstacles: Option<Fault>,
    /// The pods whose replies leave from no VIP.
    pub untranslated: Option<Fault>,
    /// A TCP port of the backends' Service that clients try in vain.
    pub unserved_tcp: Option<Fault>,
}

impl BalancerStatus<'_> {
    /// A sentence to add to a true condition's message.
    pub fn routes_out(&self) -> String {
        match self.routing_nodes {
            None => String::new(),
            Some(0) => " They are announced only while a UDPRoute has a backend.".into(),
            Some(1) => " 1 node has a route out.".into(),
            Some(nodes) => format!(" {nodes} nodes have a route out."),
        }
    }

    /// An address from a pool is news in itself, and its status is also a record of it.
    pub fn awaits_agents(&self) -> bool {
        let is_passing =
            |fault: &Fault| [FaultReason::Pending, FaultReason::NotAnnounced].contains(&fault.reason);
        self.refusal.is_none() && self.assignment.is_none() && self.unready.as_ref().is_some_and(is_passing)
    }

    pub fn awaits_ledger(&self) -> bool {
        self.refusal.as_ref().is_some_and(|refusal| refusal.reason == FaultReason::Pending)
    }
}

pub fn evaluate<'a>(
    balancer: &'a PlannedBalancer,
    world: &World,
    agents: &AgentNodes,
    reports: &NodeReports<'a>,
    sessions: &Sessions<'_>,
) -> BalancerStatus<'a> {
    let mut status = match &balancer.running {
        Some(running) => of_running(running, world, agents, reports, sessions),
        None => {
            BalancerStatus { vni: balancer.vni, backend_fault: Some(not_accepted()), ..Default::default() }
        }
    };
    status.assignment = balancer.assignment.as_ref();
    if let Some(mut refusal) = balancer.refusal.clone() {
        match balancer.config().map(|config| config.generation) {
            Some(0) => refusal.message += " The last accepted spec keeps running.",
            Some(generation) => refusal.message += &format!(" Generation {generation} keeps running."),
            None => {}
        }
        status.unprogrammed = Some(not_accepted());
        status.unready = Some(refusal.clone());
        status.refusal = Some(refusal);
    }
    status
}

fn of_running<'a>(
    RunningBalancer { config, address_fault, service_fault, tcp_fault }: &'a RunningBalancer,
    world: &World,
    agents: &AgentNodes,
    reports: &NodeReports<'a>,
    sessions: &Sessions<'_>,
) -> BalancerStatus<'a> {
    let mut backends = backends::availability(world, agents, config);
    backends.fault = service_fault.clone().or(backends.fault);
    let health = health::summary(world, agents, config);
    let ejected = health.as_ref().map_or(0, |health| health.ejected);
    let (nodes, unprogrammed) = reports.programming(config);
    let announcing_node = reports.announcer(config);
    let [held_back, rival] = reports.address_conflict(config);
    let RoutingStatus { nodes: routing_nodes, unrouted, missing_peers } =
        routing(config, world, reports, sessions);
    let unready = (address_fault.clone())
        .or_else(|| backends.fault.clone().filter(|_| !backends.serves))
        .or_else(|| unprogrammed.clone())
        .or_else(|| reports.check_ingress(config).err())
        .or(held_back)
        .or_else(|| check_announced(config, announcing_node).err())
        .or(unrouted);
    BalancerStatus {
        vni: config.vni,
        affinity_generation: config.affinity_generation,
        is_running: true,
        assignment: None,
        addresses: &config.addresses,
        ports: &config.ports,
        backends: BackendCounts { ready: backends.counts.ready.saturating_sub(ejected), ..backends.counts },
        nodes,
        announcing_node,
        routing_nodes,
        refusal: None,
        backend_fault: backends.fault,
        unprogrammed,
        unready,
        health,
        id_skew: reports.id_skew(config),
        unassigned_ports: own_ports::unassigned(world, config),
        rival,
        missing_peers,
        node_obstacles: obstacles(config, world, agents, reports),
        untranslated: reports.untranslated(config),
        unserved_tcp: tcp_fault.clone(),
    }
}

fn not_accepted() -> Fault {
    Fault::new(FaultReason::NotAccepted, "The spec is refused: see the Accepted condition.")
}

fn check_announced(config: &BalancerConfig, announcing_node: Option<&str>) -> Result<(), Fault> {
    if !config.needs_announcer() || announcing_node.is_some() {
        return Ok(());
    }
    let message = "No node answers ARP or NDP for the addresses yet. If this lasts, check that an ingress node has a \
                   route to them on an uplink with a link, or set spec.announce.mode to None and route them yourself.";
    Err(Fault::new(FaultReason::NotAnnounced, message))
}
