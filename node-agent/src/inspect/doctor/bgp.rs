//! Whether the BGP sessions are up, and whether each routed balancer has its routes out.

use std::collections::BTreeSet;

use ulb_core::announce::bgp::{BfdState, SessionState, SessionStatus};
use ulb_core::announce::routes::NoRoute;
use ulb_verbs::answers::{Check, Finding};

use super::facts::HostFacts;

/// How many balancers a finding names.
const MOST_NAMED: usize = 5;
/// A session's problem ends with its own remedy.
const AS_IT_SAYS: &str = "do as that says; the agent needs no restart";

pub fn all(facts: &HostFacts) -> Vec<Finding> {
    let sessions = facts.bgp_sessions.iter().flat_map(|it| [Some(session(it)), bfd(it)]).flatten();
    let missing = facts.unrouted.iter().map(|(why, balancers)| unrouted(why, balancers));
    let is_complete = facts.unrouted.is_empty() && facts.routes_out > 0;
    let complete = is_complete.then(|| Check::Routes.ok(format!("every route is out: {}", facts.routes_out)));
    sessions.chain(missing).chain(complete).collect()
}

/// Never a fault, because another session may carry the routes.
fn session(session: &SessionStatus) -> Finding {
    let (check, subject) = (Check::Bgp, format!("the session with {}", router(session)));
    match (session.state, &session.problem) {
        (SessionState::Established, None) => check.ok(format!("{subject} is established")),
        (SessionState::Established, Some(problem)) => {
            check.warning(format!("{subject} is established, but {problem}"), AS_IT_SAYS)
        }
        (SessionState::Down, None) => {
            check.warning(format!("{subject} is starting"), "ask again in a few seconds")
        }
        (SessionState::Down, Some(problem)) => {
            check.warning(format!("{subject} is down: {problem}"), AS_IT_SAYS)
        }
    }
}

/// While BGP is down, BFD's state adds nothing.
fn bfd(session: &SessionStatus) -> Option<Finding> {
    let state = session.bfd.filter(|_| session.state == SessionState::Established)?;
    let message = format!("BFD with {} is {state}", router(session));
    Some(match state {
        BfdState::Up => Check::Bfd.ok(message),
        _ => Check::Bfd.warning(
            message + ", so the router needs the hold time to notice if this node dies",
            "run BFD at both ends, or remove bfd from the BgpPeer",
        ),
    })
}

fn unrouted(why: &NoRoute, balancers: &BTreeSet<String>) -> Finding {
    let mut names = Vec::from_iter(balancers.iter().take(MOST_NAMED).map(String::as_str)).join(", ");
    if balancers.len() > MOST_NAMED {
        names += &format!(" and {} more", balancers.len() - MOST_NAMED);
    }
    let (check, lack) = (Check::Routes, format!("a route of {names} is not out"));
    let see_session = |peer| format!("see the check bgp for {peer}");
    match why {
        // Other nodes may well have a peer.
        NoRoute::NoPeer => check.warning(
            format!("{lack}: {why}"),
            "add a BgpPeer, correct its nodeSelector or announce.bgp.peers, or leave this node out of \
             ingressNodeSelector",
        ),
        NoRoute::SessionDown { peer, .. } => check
            .fault(format!("{lack}: no session with the balancer's peers is established"), see_session(peer)),
        NoRoute::HeldBack { peer, .. } => {
            check.fault(format!("{lack}: the session with {peer} holds it back"), see_session(peer))
        }
        NoRoute::NoBackend => check.warning(
            format!("{lack}: {why}"),
            "see the backends in `status`; the route returns with the first",
        ),
        NoRoute::Kernel { .. } => check.fault(
            format!("{lack}: {why}"),
            "see `ip route show table all`, or choose another --route-table",
        ),
        NoRoute::Waiting => check.ok(format!("{lack}: {why}")),
    }
}

fn router(session: &SessionStatus) -> String {
    session.router().map_or_else(|| session.peer.clone(), |address| format!("{} at {address}", session.peer))
}
