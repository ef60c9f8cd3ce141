//! One balancer's probes, and their results so far.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Findings;
use super::bench::{Bench, is_serving};
use crate::desired::{Backend, Balancer, HealthCheck, Place};

pub struct Checked {
    source: Arc<Balancer>,
    is_single_host: bool,
    records: BTreeMap<SocketAddr, Record>,
    bench: Bench,
    /// `source` with the verdict applied, unless that is out of date.
    judged: Option<Arc<Balancer>>,
}

#[derive(Clone, Copy)]
struct Record {
    is_pod: bool,
    /// In a row.
    misses: u8,
    failing: bool,
}

impl Checked {
    /// `node` is `None` on a single host. A new target starts as the verdict has it, so that neither
    /// an agent's restart nor a change of prober lets a failing backend back in.
    pub fn new(source: &Arc<Balancer>, node: Option<&str>, before: Option<Self>) -> Self {
        let (verdict, known, bench) = match before {
            Some(before) if Arc::ptr_eq(&before.source, source) => return before,
            Some(before) if node.is_none() => (before.verdict(), before.records, before.bench),
            Some(before) => (source.health.failing.clone(), before.records, before.bench),
            None => (source.health.failing.clone(), BTreeMap::new(), Bench::default()),
        };
        let records = source.backends.iter().filter_map(|backend| {
            let target = target(source, backend, node)?;
            let (is_pod, failing) = (backend.place != Place::Outside, verdict.contains(&backend.address));
            Some((target, known.get(&target).copied().unwrap_or(Record { is_pod, misses: 0, failing })))
        });
        let records = records.collect();
        Self { source: Arc::clone(source), is_single_host: node.is_none(), records, bench, judged: None }
    }

    pub fn targets(&self) -> impl Iterator<Item = (SocketAddr, &HealthCheck)> {
        self.records.keys().filter_map(|target| Some((*target, self.source.health_check.as_ref()?)))
    }

    pub fn note(&mut self, target: SocketAddr, passed: bool) -> bool {
        let Some((record, check)) = self.records.get_mut(&target).zip(self.source.health_check.as_ref())
        else {
            return false;
        };
        let was_failing = record.failing;
        record.misses = if passed { 0 } else { record.misses.saturating_add(1) };
        record.failing = !passed && (was_failing || record.misses >= check.failure_threshold);
        if record.failing != was_failing && self.is_single_host {
            self.judged = None;
        }
        record.failing != was_failing
    }

    pub fn add_to(&self, findings: &mut Findings) {
        let (pods, servers) = (self.failing(|record| record.is_pod), self.failing(|record| !record.is_pod));
        let health = &self.source.health;
        if !pods.is_empty() {
            findings.failing_pods.insert(self.source.vni, pods);
        }
        if health.probes_servers && !(servers.is_empty() && health.failing.is_empty()) {
            findings.failing_servers.insert(self.source.vni, servers);
        }
    }

    pub fn balancer(&mut self, now: Instant, grace: Duration) -> Arc<Balancer> {
        let current = self.judged.take().filter(|_| self.deadline().is_none_or(|deadline| now < deadline));
        let judged = current.unwrap_or_else(|| self.bench.apply(&self.source, self.verdict(), now, grace));
        Arc::clone(self.judged.insert(judged))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.bench.deadline()
    }

    fn verdict(&self) -> BTreeSet<IpAddr> {
        if self.is_single_host { self.failing(|_| true) } else { self.source.health.failing.clone() }
    }

    fn failing(&self, among: impl Fn(&Record) -> bool) -> BTreeSet<IpAddr> {
        let failing = self.records.iter().filter(|(_, record)| record.failing && among(record));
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
    (is_ours && has_vip && is_serving(backend)).then_some(SocketAddr::new(backend.address, port))
}
