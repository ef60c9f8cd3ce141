//! Whether the BGP sessions are up, and whether each balancer's routes have a peer to go to.

use ulb_core::announce::bgp::{BfdState, SessionState, SessionStatus};
use ulb_verbs::answers::{Check, Finding};

use super::facts::{BgpBalancer, HostFacts};

/// How many balancers a finding names.
const MOST_NAMED: usize = 5;

pub fn all(facts: &HostFacts) -> Vec<Finding> {
    let of_sessions = facts.bgp_sessions.iter().flat_map(|it| [Some(session(it, facts)), bfd(it)]);
    of_sessions.chain([without_peer(facts)]).flatten().collect()
}

fn session(session: &SessionStatus, facts: &HostFacts) -> Finding {
    let (check, router) = (Check::Bgp, router(session));
    let remedy = "mend what this names; the agent tries again by itself";
    if session.state == SessionState::Established {
        let message = format!("the session with {router} is established");
        return match session.problem.as_ref().filter(|_| !lacks_bfd(session)) {
            Some(problem) => check.warning(format!("{message}, but {problem}"), remedy),
            None => check.ok(message),
        };
    }
    let cause = session.problem.as_deref().unwrap_or("the first attempt has not ended");
    let message = format!("the session with {router} is down: {cause}");
    let is_cut_off = |balancer: &BgpBalancer| {
        let mut sessions = facts.bgp_sessions.iter().filter(|it| balancer.uses(it));
        balancer.uses(session) && sessions.all(|it| it.state == SessionState::Down)
    };
    if facts.bgp_balancers.iter().any(is_cut_off) {
        check.fault(message, remedy)
    } else {
        check.warning(message, remedy)
    }
}

/// While BGP is down, so is BFD, for no cause of its own.
fn bfd(session: &SessionStatus) -> Option<Finding> {
    let state = session.bfd.filter(|_| session.state == SessionState::Established)?;
    let message = format!("BFD with {} is {state}", router(session));
    let cause = session.problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
    Some(match state {
        BfdState::Up => Check::Bfd.ok(message),
        _ => Check::Bfd.warning(
            message + &cause,
            "run BFD at both ends, or remove bfd from the BgpPeer; until then, the router needs the hold time \
             to notice a dead node",
        ),
    })
}

fn without_peer(facts: &HostFacts) -> Option<Finding> {
    let has_no_peer = |balancer: &&BgpBalancer| !facts.bgp_sessions.iter().any(|it| balancer.uses(it));
    let names: Vec<_> = facts.bgp_balancers.iter().filter(has_no_peer).map(|it| it.name.as_str()).collect();
    let list = match names.split_at_checked(MOST_NAMED) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    };
    let message = format!("no BgpPeer of this node gets the routes of {list}");
    let remedy = "add a BgpPeer, or correct announce.bgp.peers";
    (!names.is_empty()).then(|| match facts.delivers {
        // Other nodes may well have a peer.
        Some(true) => Check::Bgp.warning(
            message,
            format!("{remedy} or the peer's nodeSelector, or leave this node out of ingressNodeSelector"),
        ),
        _ => Check::Bgp.fault(message, remedy),
    })
}

fn lacks_bfd(session: &SessionStatus) -> bool {
    session.bfd.is_some_and(|state| state != BfdState::Up)
}

fn router(session: &SessionStatus) -> String {
    session.address.map_or_else(|| session.peer.clone(), |address| format!("{} at {address}", session.peer))
}
