//! The part of the report that says what this node announces.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use ulb_core::announce::Announcing;
use ulb_core::announce::bgp::{SessionState, SessionStatus};
use ulb_core::announce::probes::mac_text;
use ulb_core::programmed::Programmed;
use ulb_crds::report::{AddressConflict, BgpSessionReport};

/// The report has room for no more. The agent's log has them all.
const MOST_CONFLICTS: usize = 64;
/// `kubectl ulb bgp` lists the others.
const LISTED_ROUTES: usize = 4;

/// The VNIs to report as announced, and the conflicts.
///
/// A balancer with a held-back address must not look ready. Until a conflict says why, it is left out.
pub fn report(
    announcing: &Announcing,
    programmed: &Programmed,
) -> (BTreeSet<u32>, BTreeMap<u32, AddressConflict>) {
    let conflicts = announcing.conflicts.iter().take(MOST_CONFLICTS).map(|(vni, it)| {
        (*vni, AddressConflict { address: it.address, mac: mac_text(it.mac), announced: it.is_announced })
    });
    let (mut balancers, conflicts) = (announcing.balancers.clone(), BTreeMap::from_iter(conflicts));
    for (vni, _) in &programmed.held_back {
        if conflicts.get(vni).is_none_or(|conflict| conflict.announced) {
            balancers.remove(vni);
        }
    }
    (balancers, conflicts)
}

pub fn session(status: &SessionStatus) -> BgpSessionReport {
    // The report keeps whole seconds, and must equal what is read back.
    let since = Timestamp::try_from(status.since).and_then(|exact| Timestamp::from_second(exact.as_second()));
    BgpSessionReport {
        peer: status.peer.clone(),
        address: status.address,
        established: status.state == SessionState::Established,
        since: Time(since.unwrap_or_default()),
        problem: status.problem.clone(),
        routes: status.announced.len() as u32,
        first_routes: status.announced.iter().take(LISTED_ROUTES).copied().collect(),
        bfd: status.bfd.map(|state| state.to_string()),
    }
}
