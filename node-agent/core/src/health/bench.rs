//! What becomes of failing backends. They are treated as pods that are not serving: they get no new
//! clients, and after a grace they lose their old ones.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::desired::{Backend, BackendState, Balancer};

#[derive(Default)]
pub struct Bench {
    /// When each failing backend loses its clients.
    removals: BTreeMap<IpAddr, Instant>,
    deadline: Option<Instant>,
}

impl Bench {
    /// Where all of a family fail, the probe is the likelier fault, and none is held against them.
    /// Their graces start once one passes, so the others have time to follow it.
    pub fn apply(
        &mut self,
        source: &Arc<Balancer>,
        mut failing: BTreeSet<IpAddr>,
        now: Instant,
        grace: Duration,
    ) -> Arc<Balancer> {
        let serving = || source.backends.iter().filter(|backend| is_serving(backend));
        failing = serving().map(|backend| backend.address).filter(|it| failing.contains(it)).collect();
        let takers = serving().filter(|backend| backend.weight > 0 && !failing.contains(&backend.address));
        let families_served: BTreeSet<_> = takers.map(|backend| backend.address.is_ipv4()).collect();

        let benched = failing.iter().filter(|address| families_served.contains(&address.is_ipv4()));
        let removal = now + grace + source.health.hold_for;
        self.removals = benched.map(|it| (*it, self.removals.get(it).copied().unwrap_or(removal))).collect();
        self.deadline = self.removals.values().copied().filter(|removal| now < *removal).min();
        if self.removals.is_empty() && failing == source.health.failing {
            return Arc::clone(source);
        }

        let mut balancer = Balancer::clone(source);
        balancer.health.failing = failing;
        for backend in std::mem::take(&mut balancer.backends) {
            match self.removals.get(&backend.address).filter(|_| is_serving(&backend)) {
                None => balancer.backends.push(backend),
                Some(removal) if now < *removal => {
                    balancer.backends.push(Backend { state: BackendState::Lingering, ..backend });
                }
                Some(_) => balancer.health.removed.push(backend),
            }
        }
        Arc::new(balancer)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

/// Only these are probed. The others get no new clients anyway, and their address may be another's.
pub fn is_serving(backend: &Backend) -> bool {
    matches!(backend.state, BackendState::Ready | BackendState::Draining)
}
