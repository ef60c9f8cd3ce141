//! After a power cut, pods return one by one, and are unlisted until they do. Meanwhile they stay as absent backends,
//! or their clients would go to whichever pod is first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::desired::{Backend, BackendState, Balancer, Config};

pub const AWAIT_BACKENDS: Duration = Duration::from_secs(120);
/// EndpointSlices may call a pod ready for this long after it has lost its power.
const STALE_READINESS: Duration = Duration::from_secs(30);

pub struct AwaitedBackends {
    /// By the balancer's UID.
    waits: BTreeMap<String, Vec<Wait>>,
    /// The wait begins with the first config.
    until: Option<Instant>,
    /// By UID: a balancer, and the same with its absent backends.
    extended: BTreeMap<String, (Arc<Balancer>, Arc<Balancer>)>,
}

struct Wait {
    saved: Backend,
    ready_since: Option<Instant>,
}

impl AwaitedBackends {
    /// Each backend comes after its balancer's UID.
    pub fn new(saved: impl IntoIterator<Item = (String, Backend)>) -> Self {
        let mut waits = BTreeMap::<_, Vec<_>>::new();
        for (uid, saved) in saved {
            waits.entry(uid).or_default().push(Wait { saved, ready_since: None });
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
                _ => extend(balancer, waits, now),
            };
            self.extended.insert(uid.clone(), (std::mem::replace(balancer, Arc::clone(&extended)), extended));
        }
        config
    }
}

/// Also ends the waits for backends that have shown themselves alive. The usual rules then apply to those.
fn extend(balancer: &Arc<Balancer>, waits: &mut Vec<Wait>, now: Instant) -> Arc<Balancer> {
    fn key(backend: &Backend) -> (&str, bool) {
        (&backend.identity, backend.address.is_ipv6())
    }
    let listed = BTreeMap::from_iter(balancer.backends.iter().map(|backend| (key(backend), backend)));
    waits.retain_mut(|wait| {
        let has_stayed_ready = wait.ready_since.is_some_and(|since| now - since >= STALE_READINESS);
        let serving = listed.get(&key(&wait.saved)).filter(|backend| backend.is_serving());
        wait.ready_since = serving.and(wait.ready_since.or(Some(now)));
        let is_news = |it: &&Backend| it.address != wait.saved.address || it.state == BackendState::Draining;
        !has_stayed_ready && !serving.is_some_and(is_news)
    });
    let missing = waits.iter().filter(|wait| !listed.contains_key(&key(&wait.saved)));
    let absent = Vec::from_iter(missing.map(|wait| Backend {
        state: BackendState::Absent,
        ports: vec![None; balancer.ports.len()],
        ..wait.saved.clone()
    }));
    if absent.is_empty() {
        return Arc::clone(balancer);
    }
    Arc::new(Balancer { backends: [&balancer.backends[..], &absent].concat(), ..Balancer::clone(balancer) })
}

#[cfg(test)]
mod tests {
    use BackendState::{Absent, Draining, Lingering, Ready};

    use super::*;
    use crate::desired::{Place, ServiceSet};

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
        }
    }

    /// The saved pod has host 1. Each step is a second, and how the source lists the pod then.
    fn states(steps: &[(u64, Option<(u8, BackendState)>)]) -> Vec<Option<BackendState>> {
        let (mut awaited, start) = (AwaitedBackends::new([("uid".into(), pod(1, Ready))]), Instant::now());
        let step = |(second, listed): &(u64, Option<(u8, BackendState)>)| {
            let backends = Vec::from_iter(listed.map(|(host, state)| pod(host, state)));
            let balancers = [("uid".into(), Arc::new(Balancer { backends, ..Balancer::default() }))].into();
            let config = awaited
                .apply(&Config { balancers, ..Config::default() }, start + Duration::from_secs(*second));
            config.balancers["uid"].backends.first().map(|backend| backend.state)
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_pod_is_awaited_in_spite_of_stale_listings_but_not_for_ever() {
        let steps = [(0, Some((1, Ready))), (20, Some((1, Lingering))), (30, None), (119, None), (120, None)];
        assert_eq!(states(&steps), [Some(Ready), Some(Lingering), Some(Absent), Some(Absent), None]);
    }

    #[test]
    fn a_pod_that_has_shown_itself_alive_is_not_awaited_again() {
        for (alive, gone_at) in [((2, Ready), 2), ((1, Draining), 2), ((1, Ready), 31)] {
            assert_eq!(
                states(&[(0, None), (1, Some(alive)), (gone_at, None)]),
                [Some(Absent), Some(alive.1), None]
            );
        }
    }
}
