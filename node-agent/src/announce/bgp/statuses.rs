//! Publishes the sessions' statuses, and logs their changes.

use std::collections::BTreeMap;
use std::time::SystemTime;

use tokio::sync::watch;
use tracing::{info, warn};
use ulb_core::announce::bgp::{Endpoint, Session, SessionState, SessionStatus, Unusable};
use ulb_core::network::Network;

/// For one session.
pub struct Reporter(pub watch::Sender<BTreeMap<Endpoint, SessionStatus>>);

impl Reporter {
    pub fn report(&self, session: &Session, network: &Network) {
        let (target, state, times_established) =
            (session.target(), session.state(), session.times_established());
        self.0.send_if_modified(|statuses| {
            let old = statuses.get(&target.endpoint);
            let unchanged =
                old.filter(|old| (old.state, old.times_established) == (state, times_established));
            let new = SessionStatus {
                peer: target.name.clone(),
                address: Some(target.endpoint.address),
                interface: interface(target.endpoint, network),
                state,
                since: unchanged.map_or_else(SystemTime::now, |old| old.since),
                times_established,
                problem: session.problem(),
                announced: session.announced(),
                bfd: session.bfd(),
            };
            let differs = old != Some(&new);
            log(old, &new);
            statuses.insert(target.endpoint, new);
            differs
        });
    }
}

/// The statuses of the peers that have no session. Each keeps the one that it has in `old`.
pub fn without_session(
    unusable: Vec<Unusable>,
    mut old: BTreeMap<Unusable, SessionStatus>,
    network: &Network,
) -> BTreeMap<Unusable, SessionStatus> {
    let new = |unusable: &Unusable| {
        let status = SessionStatus {
            peer: unusable.name.clone(),
            address: unusable.endpoint.map(|endpoint| endpoint.address),
            interface: unusable.endpoint.and_then(|endpoint| interface(endpoint, network)),
            state: SessionState::Down,
            since: SystemTime::now(),
            times_established: 0,
            problem: Some(unusable.problem.clone()),
            announced: Default::default(),
            bfd: None,
        };
        log(None, &status);
        status
    };
    unusable.into_iter().map(|it| old.remove_entry(&it).unwrap_or_else(|| (it.clone(), new(&it)))).collect()
}

fn interface(endpoint: Endpoint, network: &Network) -> Option<String> {
    Some(network.links.get(&endpoint.scope?)?.name.clone())
}

fn log(old: Option<&SessionStatus>, new: &SessionStatus) {
    let (peer, address, interface) = (&new.peer, new.address.map(tracing::field::display), &new.interface);
    let was_up = old.is_some_and(|old| old.state == SessionState::Established);
    let is_up = new.state == SessionState::Established;
    let has_changed = was_up != is_up || old.and_then(|old| old.problem.as_ref()) != new.problem.as_ref();
    match &new.problem {
        _ if !has_changed => {}
        None if is_up && was_up => info!(peer, address, interface, "the BGP session has no problem any more"),
        None if is_up => info!(peer, address, interface, "the BGP session is up"),
        None => info!(peer, address, interface, "the BGP session starts again with new settings"),
        Some(problem) if is_up => warn!(peer, address, interface, "the BGP session is up, but {problem}"),
        Some(problem) => warn!(peer, address, interface, "the BGP session is down: {problem}"),
    }
}
