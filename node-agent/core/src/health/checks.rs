//! One balancer's probes, and their results so far.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ejection::Ejections;
use crate::desired::{Backend, BackendHealth, Balancer, HealthCheck, Place};

/// What this host's probes say, by VNI.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProbeFindings {
    pub failing_pods: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// An empty set withdraws the operator's verdict. With no entry, the verdict stays.
    pub failing_servers: BTreeMap<u32, BTreeSet<IpAddr>>,
}

pub struct BalancerChecks {
    source: Arc<Balancer>,
    is_single_host: bool,
    histories: BTreeMap<SocketAddr, ProbeHistory>,
    ejections: Ejections,
    /// The last result of [`Self::health`], unless the verdict has changed since.
    cached: Option<Arc<BackendHealth>>,
}

#[derive(Clone, Copy)]
struct ProbeHistory {
    is_pod: bool,
    /// How many probes in a row have failed.
    misses: u8,
    failing: bool,
}

impl BalancerChecks {
    /// `node` is `None` on a single host. A new target starts in the verdict's state, so that neither
    /// an agent's restart nor a change of prober lets a failing backend back in.
    pub fn new(source: &Arc<Balancer>, node: Option<&str>, before: Option<Self>) -> Self {
        let (verdict, known, ejections) = match before {
            Some(before) if node.is_none() => (before.verdict(), before.histories, before.ejections),
            Some(before) => (source.health.declared_failing.clone(), before.histories, before.ejections),
            None => (source.health.declared_failing.clone(), BTreeMap::new(), Ejections::default()),
        };
        let histories = source.backends.iter().filter_map(|backend| {
            let target = target(source, backend, node)?;
            let (is_pod, failing) = (backend.place != Place::Outside, verdict.contains(&backend.address));
            Some((target, known.get(&target).copied().unwrap_or(ProbeHistory { is_pod, misses: 0, failing })))
        });
        let histories = histories.collect();
        Self {
            source: Arc::clone(source),
            is_single_host: node.is_none(),
            histories,
            ejections,
            cached: None,
        }
    }

    pub fn targets(&self) -> impl Iterator<Item = (SocketAddr, &HealthCheck)> {
        self.histories.keys().filter_map(|target| Some((*target, self.source.health_check.as_ref()?)))
    }

    pub fn note(&mut self, target: SocketAddr, passed: bool) -> bool {
        let Some((history, check)) = self.histories.get_mut(&target).zip(self.source.health_check.as_ref())
        else {
            return false;
        };
        let was_failing = history.failing;
        history.misses = if passed { 0 } else { history.misses.saturating_add(1) };
        history.failing = !passed && (was_failing || history.misses >= check.failure_threshold);
        if history.failing != was_failing && self.is_single_host {
            self.cached = None;
        }
        history.failing != was_failing
    }

    pub fn add_to(&self, findings: &mut ProbeFindings) {
        let (pods, servers) =
            (self.failing(|history| history.is_pod), self.failing(|history| !history.is_pod));
        let health = &self.source.health;
        if !pods.is_empty() {
            findings.failing_pods.insert(self.source.vni, pods);
        }
        if health.probes_servers && !(servers.is_empty() && health.declared_failing.is_empty()) {
            findings.failing_servers.insert(self.source.vni, servers);
        }
    }

    pub fn health(&mut self, now: Instant, grace: Duration) -> Arc<BackendHealth> {
        let cached = self.cached.take().filter(|_| self.deadline().is_none_or(|deadline| now < deadline));
        let health = cached.unwrap_or_else(|| {
            let verdict = self.verdict();
            Arc::new(self.ejections.update(&self.source, &verdict, now, grace))
        });
        Arc::clone(self.cached.insert(health))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.ejections.deadline()
    }

    fn verdict(&self) -> BTreeSet<IpAddr> {
        if self.is_single_host { self.failing(|_| true) } else { self.source.health.declared_failing.clone() }
    }

    fn failing(&self, among: impl Fn(&ProbeHistory) -> bool) -> BTreeSet<IpAddr> {
        let failing = self.histories.iter().filter(|(_, history)| history.failing && among(history));
        failing.map(|(target, _)| target.ip()).collect()
    }
}

/// Where this host probes the backend, if it is the one to do so.
fn target(balancer: &Balancer, backend: &Backend, node: Option<&str>) -> Option<SocketAddr> {
    let is_ours = match &backend.place {
        Place::Node(name) => Some(name.as_str()) == node,
        Place::Outside => balancer.health.probes_servers,
    };
    let has_vip = balancer.vips.iter().any(|vip| vip.address.is_ipv4() == backend.address.is_ipv4());
    let mut ports = (balancer.ports.iter().zip(&backend.ports))
        .filter_map(|(range, port)| port.map(|port| if range.is_single() { port } else { range.first }));
    let port = balancer.health_check.as_ref()?.port.or_else(|| ports.next())?;
    (is_ours && has_vip && backend.is_serving()).then_some(SocketAddr::new(backend.address, port))
}
