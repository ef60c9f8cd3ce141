//! After a power cut, backends return one by one, and their clients must not go to whichever is first. So for a while,
//! unlisted pods stay as absent backends, and those that fail their health check keep their clients.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::desired::{Backend, BackendState, Balancer, Config, Place};

const AWAIT_BACKENDS: Duration = Duration::from_secs(120);

pub struct AwaitedBackends {
    /// By the balancer's UID.
    waits: BTreeMap<String, Vec<Backend>>,
    /// The wait begins with the first config.
    until: Option<Instant>,
    /// By UID: a balancer, and the same with its absent backends.
    extended: BTreeMap<String, (Arc<Balancer>, Arc<Balancer>)>,
}

impl AwaitedBackends {
    /// Each backend comes after its balancer's UID.
    pub fn new(saved: impl IntoIterator<Item = (String, Backend)>) -> Self {
        let mut waits = BTreeMap::<_, Vec<_>>::new();
        for (uid, saved) in saved {
            waits.entry(uid).or_default().push(saved);
        }
        Self { waits, until: None, extended: BTreeMap::new() }
    }

    /// When [`Self::apply`] gives another result for the same config.
    pub fn deadline(&self) -> Option<Instant> {
        self.until.filter(|_| !self.waits.is_empty())
    }

    pub fn apply(&mut self, config: &Config, now: Instant) -> Config {
        if now >= *self.until.get_or_insert(now + AWAIT_BACKENDS) {
            self.waits.clear();
        }
        let (mut config, before) = (config.clone(), std::mem::take(&mut self.extended));
        for (uid, waits) in &mut self.waits {
            let Some(balancer) = config.balancers.get_mut(uid) else { continue };
            let extended = match before.get(uid) {
                Some((plain, extended)) if Arc::ptr_eq(plain, balancer) => Arc::clone(extended),
                _ => extend(balancer, waits),
            };
            self.extended.insert(uid.clone(), (std::mem::replace(balancer, Arc::clone(&extended)), extended));
        }
        config
    }
}

/// Also ends the waits for pods that have shown themselves alive. To be listed as ready does not show that, since
/// EndpointSlices go on doing so for a while.
fn extend(balancer: &Balancer, saved: &mut Vec<Backend>) -> Arc<Balancer> {
    fn key(backend: &Backend) -> (&str, bool) {
        (&backend.identity, backend.address.is_ipv6())
    }
    let listed = BTreeMap::from_iter(balancer.backends.iter().map(|backend| (key(backend), backend)));
    saved.retain(|saved| {
        let is_alive = |it: &&Backend| {
            it.state == BackendState::Draining || it.is_serving() && it.address != saved.address
        };
        // An outside server that is no longer listed was removed on purpose.
        saved.place != Place::Outside && !listed.get(&key(saved)).is_some_and(is_alive)
    });
    let missing = saved.iter().filter(|saved| !listed.contains_key(&key(saved)));
    let ports = vec![None; balancer.ports.len()];
    let mut extended = balancer.clone();
    extended.backends.extend(
        missing
            .map(|it| Arc::new(Backend { state: BackendState::Absent, ports: ports.clone(), ..it.clone() })),
    );
    extended.health.hold_for = balancer.health.hold_for.max(AWAIT_BACKENDS);
    Arc::new(extended)
}

#[cfg(test)]
mod tests {
    use BackendState::{Absent, Draining, Lingering, Ready};

    use super::*;
    use crate::desired::ServiceSet;

    fn pod(host: u8, state: BackendState) -> Backend {
        Backend {
            identity: "pod".into(),
            name: "pod".into(),
            address: [10, 0, 0, host].into(),
            place: Place::Node("node".into()),
            state,
            ports: Vec::new(),
            weight: 0,
            services: ServiceSet::EMPTY,
            server_id: None,
            holder: None,
        }
    }

    /// The saved pod has host 1. Each step is a second, and how the source lists the pod then.
    fn states(steps: &[(u64, Option<(u8, BackendState)>)]) -> Vec<Option<BackendState>> {
        let (mut awaited, start) = (AwaitedBackends::new([("uid".into(), pod(1, Ready))]), Instant::now());
        let step = |(second, listed): &(u64, Option<(u8, BackendState)>)| {
            let backends = listed.map(|(host, state)| pod(host, state)).into_iter().collect();
            let balancers = [("uid".into(), Arc::new(Balancer { backends, ..Balancer::default() }))].into();
            let config = awaited
                .apply(&Config { balancers, ..Config::default() }, start + Duration::from_secs(*second));
            config.balancers["uid"].backends.first().map(|backend| backend.state)
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_pod_is_awaited_in_spite_of_stale_listings_but_not_for_ever() {
        let steps = [(0, Some((1, Ready))), (50, Some((1, Lingering))), (60, None), (119, None), (120, None)];
        assert_eq!(states(&steps), [Some(Ready), Some(Lingering), Some(Absent), Some(Absent), None]);
    }

    #[test]
    fn a_pod_that_has_shown_itself_alive_is_not_awaited_again() {
        for alive in [(2, Ready), (1, Draining)] {
            assert_eq!(
                states(&[(0, None), (1, Some(alive)), (2, None)]),
                [Some(Absent), Some(alive.1), None]
            );
        }
    }
}
