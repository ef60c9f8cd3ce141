//! What `status` says of health checks.

use ulb_core::desired::{Backend, BackendState, Balancer};
use ulb_crds::condition::BACKENDS_HEALTHY;
use ulb_crds::health::{self, ALL_PASS, Candidate};
use ulb_verbs::answers::{BackendStatus, Condition};

/// `None` for a backend that is not probed.
pub fn of(balancer: &Balancer, backend: &Backend) -> Option<String> {
    balancer.health_check.as_ref()?;
    match backend.state {
        _ if balancer.health.failing.contains(&backend.address) => Some("failing".into()),
        BackendState::Ready | BackendState::Draining => Some("passing".into()),
        BackendState::Lingering | BackendState::Absent => None,
    }
}

/// The backends that have failed for so long that the maps no longer have them.
pub fn removed(balancer: &Balancer) -> impl Iterator<Item = BackendStatus> {
    let removed =
        |backend| BackendStatus { state: "removed".into(), ..super::status::uncounted(balancer, backend) };
    balancer.health.removed.iter().map(removed)
}

/// For a single host, where there is no operator to say so.
pub fn condition(balancer: &Balancer) -> Option<Condition> {
    balancer.health_check.as_ref()?;
    let weighted = balancer.backends.iter().chain(&balancer.health.removed).filter(|it| it.weight > 0);
    let candidates = weighted.map(|backend| Candidate {
        name: backend.name.clone(),
        address: backend.address,
        failing: balancer.health.failing.contains(&backend.address),
    });
    let fault = health::fault(&Vec::from_iter(candidates));
    let status = if fault.is_none() { "True" } else { "False" };
    let (reason, message) = fault.unwrap_or((BACKENDS_HEALTHY, ALL_PASS.into()));
    Some(Condition { kind: BACKENDS_HEALTHY.into(), status: status.into(), reason: reason.into(), message })
}
