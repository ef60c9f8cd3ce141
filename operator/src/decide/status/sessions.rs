//! Each `BgpPeer`'s sessions, by the reports of the nodes that it selects.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use ulb_crds::config::Feature;
use ulb_crds::report::{BgpSessionReport, NodeReport};
use ulb_crds::{BgpSessionState, FaultReason};

use crate::agents::nodes::AgentNodes;
use crate::decide::fault::{Fault, some_of};
use crate::decide::peers::PeerConfigs;
use crate::world::{Component, World};

/// A status quotes at most this many bytes of a problem.
const PROBLEM_LENGTH: usize = 512;
/// The worst comes first.
const REASONS: [FaultReason; 5] = [
    FaultReason::SessionDown,
    FaultReason::RoutesHeldBack,
    FaultReason::NodeSilent,
    FaultReason::AgentsTooOld,
    FaultReason::Pending,
];

pub struct Session<'a> {
    pub peer: &'a str,
    pub node: &'a str,
    /// `None` if the node has no report of it that can be trusted.
    pub report: Option<&'a BgpSessionReport>,
    /// Why it is down, holds routes back, or is in an unknown state.
    pub problem: Option<(FaultReason, &'a str)>,
}

impl Session<'_> {
    pub fn state(&self) -> BgpSessionState {
        match self.report {
            Some(report) if report.established => BgpSessionState::Established,
            Some(_) => BgpSessionState::Down,
            None => BgpSessionState::Unknown,
        }
    }
}

pub struct Sessions<'a> {
    pub peers: &'a PeerConfigs,
    world: &'a World,
    agents: &'a AgentNodes,
    /// Whether each node that has an agent's pod has a ready one.
    has_ready_agent: HashMap<&'a str, bool>,
    /// Most passes need none of them.
    by_peer: OnceCell<BTreeMap<&'a str, Vec<Session<'a>>>>,
}

impl<'a> Sessions<'a> {
    pub fn new(peers: &'a PeerConfigs, world: &'a World, agents: &'a AgentNodes) -> Self {
        let mut has_ready_agent = HashMap::new();
        for pod in world.pods.values().filter(|pod| pod.component == Component::Agent) {
            *has_ready_agent.entry(pod.node.as_str()).or_default() |= pod.ready;
        }
        Self { peers, world, agents, has_ready_agent, by_peer: OnceCell::new() }
    }

    /// Each Ready node that the peer selects has at least one.
    pub fn of(&self, peer: &str) -> &[Session<'a>] {
        let by_peer = self.by_peer.get_or_init(|| {
            let reports = self.world.reports_by_node();
            let all = self.peers.iter().map(|(peer, config)| {
                let nodes = self.agents.ready().filter(|node| config.selects(node));
                (
                    peer.as_str(),
                    nodes.flat_map(|node| self.on_node(peer, node, reports.get(node).copied())).collect(),
                )
            });
            all.collect()
        });
        by_peer.get(peer).map_or(&[], Vec::as_slice)
    }

    /// An agent that has died leaves its last report, but not its sessions.
    pub fn may_have_ended(&self, node: &str) -> bool {
        self.has_ready_agent.get(node) == Some(&false)
    }

    fn on_node(&self, peer: &'a str, node: &'a str, report: Option<&'a NodeReport>) -> Vec<Session<'a>> {
        let unknown = |reason, why| Session { peer, node, report: None, problem: Some((reason, why)) };
        if self.world.presence.is_silent(node) {
            return vec![unknown(
                FaultReason::NodeSilent,
                "the node answers no other: check its power and its link",
            )];
        }
        if report.is_some_and(|report| !report.features.contains(Feature::Routing.name())) {
            let why = "the agent is too old for BGP: see the rollout of the DaemonSet ulb-agent";
            return vec![unknown(FaultReason::AgentsTooOld, why)];
        }
        let session = |report: &'a BgpSessionReport| {
            let text =
                report.problem.as_deref().map(|text| &text[..text.floor_char_boundary(PROBLEM_LENGTH)]);
            let problem = match (report.established, text) {
                (true, _) if self.may_have_ended(node) => {
                    return unknown(
                        FaultReason::Pending,
                        "the agent is not ready: if this lasts, see its log",
                    );
                }
                (true, text) => text.map(|text| (FaultReason::RoutesHeldBack, text)),
                (false, Some(text)) => Some((FaultReason::SessionDown, text)),
                (false, None) => Some((FaultReason::Pending, "the agent is connecting")),
            };
            Session { peer, node, report: Some(report), problem }
        };
        let reported =
            report.into_iter().flat_map(|report| &report.bgp_sessions).filter(|it| it.peer == peer);
        let mut sessions = Vec::from_iter(reported.map(session));
        if sessions.is_empty() {
            sessions.push(unknown(
                FaultReason::Pending,
                "the agent has yet to report: if this lasts, see its log",
            ));
        }
        sessions
    }
}

/// Quotes the worst kind of problem that the sessions have. Nodes that have the same one are named together.
pub fn worst_problem<'a>(sessions: impl Iterator<Item = &'a Session<'a>> + Clone) -> Option<Fault> {
    REASONS.into_iter().find_map(|reason| {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for session in sessions.clone() {
            if let Some((_, text)) = session.problem.filter(|(found, _)| *found == reason) {
                nodes.entry((session.peer, text.trim_end_matches('.'))).or_default().push(session.node);
            }
        }
        let sentences = nodes
            .iter()
            .map(|((peer, text), nodes)| format!("BgpPeer {peer} on {}: {text}.", some_of(nodes, ", ")));
        (!nodes.is_empty()).then(|| Fault::new(reason, some_of(sentences, " ")))
    })
}
