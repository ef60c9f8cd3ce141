//! The status writer for `BgpPeer`.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use ulb_crds::{
    BgpPeerStatus, BgpPeerSummary, BgpSession, BgpSessionState, FaultReason, SessionCounts, condition, limits,
};

use super::conditions::Conditions;
use super::events;
use super::patch::StatusPatch;
use super::sessions::{Session, Sessions, worst_problem};
use crate::decide::fault::Fault;
use crate::decide::inputs::Inputs;
use crate::decide::plan::Plan;
use crate::world::CachedPeer;

const LISTED_ROUTES: usize = 16;

/// The name of each peer whose status is out of date, with its patch.
pub fn patches(
    plan: &Plan,
    Inputs { world, agents, now, .. }: Inputs<'_>,
) -> Vec<(String, StatusPatch<String>)> {
    let sessions = Sessions::new(&plan.cluster.bgp_peers, world, agents);
    let patches = world.bgp_peers.iter().filter_map(|(key, peer)| {
        let mut refusal = plan.peers.refusals.get(&key.name).cloned();
        if let Some(refusal) = refusal.as_mut().filter(|_| sessions.peers.contains_key(&key.name)) {
            refusal.message += " What was last accepted keeps running.";
        }
        let wanted = status(peer, refusal.as_ref(), sessions.of(&key.name), now);
        if wanted == peer.status {
            return None;
        }
        let events = events::of_changes(&key.name, &peer.uid, &peer.status.conditions, &wanted.conditions);
        let mut status = json!(wanted);
        // A merge patch keeps the old value of an omitted field, so this gets an explicit null.
        status["sessions"] = status["sessions"].take();
        let body = json!({"metadata": {"resourceVersion": peer.resource_version}, "status": status});
        Some((key.name.clone(), StatusPatch { body, events }))
    });
    patches.collect()
}

fn status(
    peer: &CachedPeer,
    refusal: Option<&Fault>,
    sessions: &[Session<'_>],
    now: Timestamp,
) -> BgpPeerStatus {
    let no_nodes = || {
        let message =
            "It selects no Ready node with an agent. Check spec.nodeSelector against the nodes' labels.";
        sessions.is_empty().then(|| Fault::new(FaultReason::NoNodes, message))
    };
    let unready = refusal.cloned().or_else(no_nodes).or_else(|| worst_problem(sessions.iter()));
    let conditions = Conditions { old: &peer.status.conditions, generation: Some(peer.generation), now };
    let established = sessions.iter().filter(|it| it.state() == BgpSessionState::Established).count() as u32;
    let total = sessions.len() as u32;
    let mut listed = Vec::from_iter(sessions);
    listed.sort_by_key(|session| (session.state(), session.problem.is_none()));
    let address = peer.spec.as_ref().map(|spec| spec.address.map_or("gateway".into(), |it| it.to_string()));
    BgpPeerStatus {
        conditions: vec![
            conditions.one(condition::ACCEPTED, refusal, "The spec is valid, and in no conflict."),
            conditions.one(condition::READY, unready.as_ref(), "Every session is established."),
        ],
        session_counts: Some(SessionCounts { established, total }),
        sessions: listed.into_iter().take(limits::LISTED_SESSIONS).map(entry).collect(),
        summary: Some(BgpPeerSummary {
            address: address.unwrap_or_default(),
            sessions: format!("{established}/{total}"),
        }),
    }
}

fn entry(session @ &Session { node, report, problem, .. }: &Session<'_>) -> BgpSession {
    let routes = report.into_iter().flat_map(|report| &report.first_routes);
    BgpSession {
        node: node.into(),
        address: report.and_then(|report| Some(report.address?.to_string())),
        state: session.state(),
        since: report.map(|report| report.since.clone()),
        bfd: report.and_then(|report| report.bfd.clone()),
        routes: report.map_or(0, |report| report.routes),
        first_routes: routes.take(LISTED_ROUTES).map(ToString::to_string).collect(),
        problem: problem.map(|(_, text)| text.into()),
    }
}
