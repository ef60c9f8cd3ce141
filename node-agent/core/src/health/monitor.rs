//! The health checks of all balancers: a config and probe results in, a checked config out.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::checks::{BalancerChecks, ProbeFindings};
use crate::desired::{CheckedConfig, Config, HealthCheck};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProbeTarget {
    /// The balancer's UID.
    pub uid: String,
    pub address: SocketAddr,
}

pub struct Monitor {
    /// How long a failing backend keeps its clients.
    grace: Duration,
    config: Arc<Config>,
    /// By UID.
    checks: BTreeMap<String, BalancerChecks>,
}

impl Monitor {
    pub fn new(grace: Duration) -> Self {
        Self { grace, config: Arc::default(), checks: BTreeMap::new() }
    }

    /// Returns whether the targets may have changed.
    pub fn follow(&mut self, config: Arc<Config>) -> bool {
        // The hosts of a pair have no operator to give a verdict, so each goes by its own probes.
        let node = config.cluster.as_ref().filter(|it| it.has_pods).map(|it| it.this_node.as_str());
        let mut has_changed = false;
        for change in config.balancers.changes_since(&self.config.balancers) {
            let (before, checked) =
                (self.checks.remove(change.key), change.new.filter(|it| it.health_check.is_some()));
            has_changed |= before.is_some() || checked.is_some();
            self.checks.extend(checked.map(|it| (change.key.clone(), BalancerChecks::new(it, node, before))));
        }
        self.config = config;
        has_changed
    }

    /// What this host must probe, and how.
    pub fn targets(&self) -> impl Iterator<Item = (ProbeTarget, &HealthCheck)> {
        self.checks.iter().flat_map(|(uid, checks)| {
            checks.targets().map(|(address, check)| (ProbeTarget { uid: uid.clone(), address }, check))
        })
    }

    /// Takes a probe's result. Says whether the target has just begun, or ceased, to fail.
    pub fn note(&mut self, target: &ProbeTarget, passed: bool) -> bool {
        self.checks.get_mut(&target.uid).is_some_and(|checks| checks.note(target.address, passed))
    }

    pub fn findings(&self) -> ProbeFindings {
        let mut findings = ProbeFindings::default();
        self.checks.values().for_each(|checks| checks.add_to(&mut findings));
        findings
    }

    pub fn checked_config(&mut self, now: Instant) -> CheckedConfig {
        let all = self.checks.iter_mut().map(|(uid, checks)| (uid, checks.health(now, self.grace)));
        let failing = all.filter(|(_, health)| !health.failing.is_empty());
        let health = failing.map(|(uid, health)| (uid.clone(), health)).collect();
        CheckedConfig { config: Arc::clone(&self.config), health }
    }

    /// When [`Self::checked_config`] changes without a new config or probe result.
    pub fn deadline(&self) -> Option<Instant> {
        self.checks.values().filter_map(BalancerChecks::deadline).min()
    }
}
