//! Joins the stages' outputs into the planner's input.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::balancer::{BackendState, Balancer};
use super::cluster::Cluster;
use super::stages::{BackendHealth, Balancers, CheckedConfig, Config, Roles};

/// All that the planner needs to know, besides the host's network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Desired {
    /// Without their ejected backends. The planner skips a balancer whose `Arc` it has seen.
    pub balancers: Balancers,
    /// See [`Config::unconfigured`].
    pub unconfigured: BTreeSet<String>,
    /// `None` on a single host.
    pub cluster: Option<Arc<Cluster>>,
    /// See [`CheckedConfig::health`].
    pub health: BTreeMap<String, Arc<BackendHealth>>,
    /// By UID: each balancer that has an entry in `health`, as it was before ejection.
    pub before_ejection: BTreeMap<String, Arc<Balancer>>,
    pub roles: Arc<Roles>,
    /// Whether some BGP peer has BFD, which needs its ports on this host's own addresses.
    pub runs_bfd: bool,
}

impl Desired {
    pub fn has_pods(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.has_pods)
    }

    /// A balancer keeps the `Arc` that it has in `previous` unless its config or its health has changed.
    pub fn join(checked: &CheckedConfig, roles: &Arc<Roles>, previous: &Self) -> Self {
        let Config { mut balancers, unconfigured, cluster, bgp_peers } = Config::clone(&checked.config);
        let mut before_ejection = BTreeMap::new();
        for (uid, health) in &checked.health {
            let Some(balancer) = balancers.get_mut(uid) else { continue };
            // Equal `Arc`s are compared by their pointers first.
            let is_unchanged = previous.health.get(uid) == Some(health)
                && previous.before_ejection.get(uid) == Some(balancer);
            let unchanged = previous.balancers.get(uid).filter(|_| is_unchanged).cloned();
            let ejected = unchanged.unwrap_or_else(|| Arc::new(eject(balancer, health)));
            before_ejection.insert(uid.clone(), std::mem::replace(balancer, ejected));
        }
        let (health, roles) = (checked.health.clone(), Arc::clone(roles));
        let runs_bfd = bgp_peers.values().any(|peer| peer.bfd.is_some());
        Self { balancers, unconfigured, cluster, health, before_ejection, roles, runs_bfd }
    }
}

/// Treats failing backends as pods that are not serving.
fn eject(balancer: &Balancer, health: &BackendHealth) -> Balancer {
    let ejected: BTreeSet<_> = health.ejected.iter().map(|backend| backend.address).collect();
    let mut balancer = balancer.clone();
    balancer.backends.retain(|backend| !(backend.is_serving() && ejected.contains(&backend.address)));
    for index in 0..balancer.backends.len() {
        let backend = &balancer.backends[index];
        if backend.is_serving() && health.ejecting.contains(&backend.address) {
            balancer.backends[index].state = BackendState::Lingering;
        }
    }
    balancer
}
