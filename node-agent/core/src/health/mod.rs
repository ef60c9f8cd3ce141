//! Health checks: what to probe, what the answers amount to, and what becomes of a backend that fails.
//!
//! On a cluster an agent acts only on the operator's verdict, which gathers every agent's findings,
//! so that all nodes agree. On a single host its own findings are the verdict.

mod bench;
mod checked;
mod probe;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::checked::Checked;
pub use self::probe::{Nonce, passes, request};
use crate::desired::{Backend, Desired, HealthCheck};

/// What is known of a balancer's backends beyond what their source says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Whether this host is the one that probes the outside servers.
    pub probes_servers: bool,
    /// How much longer than usual a failing backend keeps its clients.
    pub hold_for: Duration,
    pub failing: BTreeSet<IpAddr>,
    /// Failing backends that have lost their clients, and are no longer among the balancer's.
    pub removed: Vec<Backend>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    /// The balancer's.
    pub uid: String,
    pub address: SocketAddr,
}

/// What this host's probes say, by VNI.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub failing_pods: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// An empty set withdraws a verdict. With no entry, the verdict stands.
    pub failing_servers: BTreeMap<u32, BTreeSet<IpAddr>>,
}

pub struct Monitor {
    /// How long a failing backend keeps its clients.
    grace: Duration,
    source: Arc<Desired>,
    /// By UID.
    checked: BTreeMap<String, Checked>,
}

impl Monitor {
    pub fn new(grace: Duration) -> Self {
        Self { grace, source: Arc::default(), checked: BTreeMap::new() }
    }

    pub fn follow(&mut self, source: Arc<Desired>) {
        let node = source.cluster.as_ref().map(|cluster| cluster.this_node.as_str());
        let mut before = std::mem::take(&mut self.checked);
        for (uid, balancer) in source.balancers.iter().filter(|(_, it)| it.health_check.is_some()) {
            self.checked.insert(uid.clone(), Checked::new(balancer, node, before.remove(uid)));
        }
        self.source = source;
    }

    /// What this host must probe, and how.
    pub fn targets(&self) -> impl Iterator<Item = (Target, &HealthCheck)> {
        self.checked.iter().flat_map(|(uid, checked)| {
            checked.targets().map(|(address, check)| (Target { uid: uid.clone(), address }, check))
        })
    }

    /// Takes a probe's result. Says whether the target has just begun, or ceased, to fail.
    pub fn note(&mut self, target: &Target, passed: bool) -> bool {
        self.checked.get_mut(&target.uid).is_some_and(|checked| checked.note(target.address, passed))
    }

    pub fn findings(&self) -> Findings {
        let mut findings = Findings::default();
        self.checked.values().for_each(|checked| checked.add_to(&mut findings));
        findings
    }

    /// The source's desired state, with the verdict applied.
    pub fn desired(&mut self, now: Instant) -> Arc<Desired> {
        let mut desired = Arc::clone(&self.source);
        for (uid, checked) in &mut self.checked {
            let balancer = checked.balancer(now, self.grace);
            if !Arc::ptr_eq(&balancer, &self.source.balancers[uid]) {
                Arc::make_mut(&mut desired).balancers.insert(uid.clone(), balancer);
            }
        }
        desired
    }

    /// When [`Self::desired`] changes by itself.
    pub fn deadline(&self) -> Option<Instant> {
        self.checked.values().filter_map(Checked::deadline).min()
    }
}
