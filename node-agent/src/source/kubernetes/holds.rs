//! Gives a balancer's pods the weights and server ids in its config, and under `holdFor`, keeps the
//! place of a server id that has no pod.
//!
//! The config says which ids are waited for, so a restart forgets none, and all nodes stop waiting
//! together. The times here matter only while the operator is away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::desired::{Backend, BackendList, BackendState, Place, ServiceSet};
use ulb_crds::config::BalancerConfig;
use ulb_crds::pods::HeldServerId;

/// How long the operator gets to name a new pod. After that the pod is a last resort: its clients
/// may move once it has a name, but that is better than serving none.
pub const NAMING_PATIENCE: Duration = Duration::from_secs(10);

/// An identity, and whether the family is IPv6.
type BackendKey = (String, bool);

#[derive(Default)]
pub struct Holds {
    /// When the wait ends, or ended, for each absent server id and each pod with no name.
    waits: BTreeMap<BackendKey, Instant>,
    deadline: Option<Instant>,
}

impl Holds {
    /// `backends` have their pods' UIDs as identities.
    pub fn apply(
        &mut self,
        mut backends: Vec<Arc<Backend>>,
        config: &BalancerConfig,
        now: Instant,
    ) -> BackendList {
        let named = &config.pods.named;
        backends.retain_mut(|backend| {
            let pod = named.get(&backend.identity).copied().unwrap_or_default();
            if (backend.weight, backend.server_id) != (pod.weight, pod.server_id) {
                let backend = Arc::make_mut(backend);
                (backend.weight, backend.server_id) = (pod.weight, pod.server_id);
            }
            !pod.drained
        });
        let before = std::mem::take(self).waits;
        let Some(hold_for) = config.hold_for else { return backends.into() };
        let mut is_waiting = |key: &BackendKey, patience: Duration| {
            let end = before.get(key).copied().unwrap_or(now + patience);
            self.waits.insert(key.clone(), end);
            now < end
        };

        let mut best = BTreeMap::<BackendKey, Backend>::new();
        for mut backend in backends.into_iter().map(Arc::unwrap_or_clone) {
            if let Some(id) = backend.server_id {
                backend.holder = Some(backend.pod());
                backend.identity = identity(id);
            } else if backend.place != Place::Outside && !named.contains_key(&backend.identity) {
                // The pod may yet get a server id, and a change of identity would move its clients.
                if is_waiting(&key(&backend), NAMING_PATIENCE) {
                    continue;
                }
                backend.state = backend.state.max(BackendState::Draining);
            }
            if best.get(&key(&backend)).is_none_or(|rival| backend.state < rival.state) {
                best.insert(key(&backend), backend);
            }
        }
        for backend in config.pods.held.iter().map(|held| absent(held, config)) {
            let key = key(&backend);
            if !best.contains_key(&key) && is_waiting(&key, hold_for) {
                best.insert(key, backend);
            }
        }
        self.deadline = self.waits.values().copied().filter(|end| now < *end).min();
        best.into_values().collect()
    }

    /// When the next wait ends, which calls for another `apply`.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

/// No UID or address looks like this.
fn identity(server_id: u64) -> String {
    format!("server-id/{server_id}")
}

fn key(backend: &Backend) -> BackendKey {
    (backend.identity.clone(), backend.address.is_ipv6())
}

fn absent(held: &HeldServerId, config: &BalancerConfig) -> Backend {
    Backend {
        identity: identity(held.server_id),
        name: held.name.clone(),
        address: held.address,
        place: Place::Node(held.node.clone()),
        state: BackendState::Absent,
        ports: vec![None; config.ports.len()],
        weight: 0,
        services: ServiceSet::EMPTY,
        server_id: Some(held.server_id),
        holder: None,
    }
}
