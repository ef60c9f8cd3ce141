//! Ejects failing backends: they get no new clients at once, and lose their old ones after a grace.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::desired::{BackendHealth, Balancer};

#[derive(Default)]
pub struct Ejections {
    /// When each failing backend's grace began.
    since: BTreeMap<IpAddr, Instant>,
    deadline: Option<Instant>,
}

impl Ejections {
    /// If all backends of a family fail, the probe is the likelier fault, so none of them is ejected.
    /// Their graces start when the first one passes again, which gives the others time to recover too.
    pub fn update(
        &mut self,
        balancer: &Balancer,
        verdict: &BTreeSet<IpAddr>,
        now: Instant,
        grace: Duration,
    ) -> BackendHealth {
        let serving = || balancer.backends.iter().filter(|backend| backend.is_serving());
        let failing: BTreeSet<_> =
            serving().map(|backend| backend.address).filter(|it| verdict.contains(it)).collect();
        let usable = serving()
            .filter(|backend| balancer.gives_weight_to(backend) && !failing.contains(&backend.address));
        let families_served: BTreeSet<_> = usable.map(|backend| backend.address.is_ipv4()).collect();

        let to_eject = failing.iter().filter(|address| families_served.contains(&address.is_ipv4()));
        self.since = to_eject.map(|it| (*it, self.since.get(it).copied().unwrap_or(now))).collect();
        let grace = grace + balancer.health.hold_for;
        let due = BTreeMap::from_iter(self.since.iter().map(|(address, since)| (*address, *since + grace)));
        let in_grace = || due.iter().filter(|(_, due)| now < **due);
        self.deadline = in_grace().map(|(_, due)| *due).min();

        let ejected = serving().filter(|backend| due.get(&backend.address).is_some_and(|due| *due <= now));
        BackendHealth {
            failing,
            ejecting: in_grace().map(|(address, _)| *address).collect(),
            ejected: ejected.cloned().collect(),
        }
    }

    /// When the next grace ends.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}
