//! All that the operator knows of the cluster, and what each change to it calls for.

mod cache;
mod cluster;
mod own;
mod pod_marks;

use std::collections::{BTreeSet, HashMap};

use ulb_crds::endpoints::{ServiceRef, Slice};
use ulb_crds::report::NodeReport;

pub use self::cache::{Cache, Cached, Delta, Key, version};
pub use self::cluster::{Balancer, Node, RawBalancer, Service, ServiceRanges};
pub use self::own::{Component, ConfigFile, DaemonSetMark, KeySecret, Owner, Phase, Pod, Report};
pub use self::pod_marks::PodMarks;

#[derive(Default)]
pub struct World {
    pub balancers: Cache<Balancer>,
    pub services: Cache<Service>,
    pub service_ranges: Cache<ServiceRanges>,
    pub nodes: Cache<Node>,
    pub owner: Cache<Owner>,
    pub daemon_set: Cache<DaemonSetMark>,
    pub config_files: Cache<ConfigFile>,
    pub key_secret: Cache<KeySecret>,
    pub reports: Cache<Report>,
    pub pods: Cache<Pod>,
    pub pod_marks: Cache<PodMarks>,
    slices: Cache<Slice>,
    slices_by_service: HashMap<ServiceRef, BTreeSet<Key>>,
}

pub enum Update {
    Balancers(Delta<Balancer>),
    Services(Delta<Service>),
    ServiceRanges(Delta<ServiceRanges>),
    Slices(Delta<Slice>),
    Nodes(Delta<Node>),
    Owner(Delta<Owner>),
    DaemonSet(Delta<DaemonSetMark>),
    ConfigFiles(Delta<ConfigFile>),
    KeySecret(Delta<KeySecret>),
    Reports(Delta<Report>),
    Pods(Delta<Pod>),
    PodMarks(Delta<PodMarks>),
}

/// What must be looked at again. The frequent changes, to endpoints and reports, reach only the
/// statuses that they bear on.
#[derive(Debug, Default, PartialEq)]
pub struct Stale {
    /// The DaemonSet and the hand-off key.
    pub install: bool,
    /// Which nodes run an agent, and which need cleaning.
    pub fleet: bool,
    pub plan: bool,
    pub config_files: bool,
    pub every_status: bool,
    pub statuses: BTreeSet<Key>,
    /// The statuses of the balancers that use these Services.
    pub services: BTreeSet<ServiceRef>,
    /// The statuses of the balancers with these VNIs.
    pub vnis: BTreeSet<u32>,
}

impl Stale {
    pub fn mark_everything(&mut self) {
        for flag in [&mut self.install, &mut self.fleet, &mut self.plan, &mut self.every_status] {
            *flag = true;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty() && self.is_only_endpoints()
    }

    pub fn is_only_endpoints(&self) -> bool {
        let Self { install, fleet, plan, config_files, every_status, statuses, services: _, vnis } = self;
        !(*install || *fleet || *plan || *config_files || *every_status)
            && statuses.is_empty()
            && vnis.is_empty()
    }
}

impl World {
    /// The kinds that have not been listed yet.
    pub fn awaited(&self) -> Vec<&'static str> {
        let kinds = [
            ("udpbalancers", self.balancers.is_listed()),
            ("services", self.services.is_listed()),
            ("servicecidrs", self.service_ranges.is_listed()),
            ("endpointslices", self.slices.is_listed()),
            ("nodes", self.nodes.is_listed()),
            ("the ServiceAccount ulb-agent", self.owner.only().is_some()),
            ("daemonsets", self.daemon_set.is_listed()),
            ("configmaps", self.config_files.is_listed()),
            ("secrets", self.key_secret.is_listed()),
            ("leases", self.reports.is_listed()),
            ("pods", self.pods.is_listed() && self.pod_marks.is_listed()),
        ];
        kinds.into_iter().filter(|(_, listed)| !listed).map(|(kind, _)| kind).collect()
    }

    pub fn slices_of(&self, service: &ServiceRef) -> impl Iterator<Item = &Slice> {
        self.slices_by_service.get(service).into_iter().flatten().filter_map(|key| self.slices.get(key))
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&Key::new("", name))
    }

    /// What each node's agent last said.
    pub fn reports_by_node(&self) -> HashMap<&str, &NodeReport> {
        self.reports.values().filter_map(|report| Some((&*report.node, report.body.as_ref()?))).collect()
    }

    pub fn update(&mut self, update: Update, stale: &mut Stale) {
        match update {
            Update::Balancers(delta) => self.update_balancers(delta, stale),
            Update::Slices(delta) => self.update_slices(delta, stale),
            Update::PodMarks(delta) => self.update_pod_marks(delta, stale),
            Update::Reports(delta) => self.update_reports(delta, stale),
            Update::Services(delta) => stale.plan |= changes(&mut self.services, delta),
            Update::ServiceRanges(delta) => stale.plan |= changes(&mut self.service_ranges, delta),
            Update::DaemonSet(delta) => stale.install |= changes(&mut self.daemon_set, delta),
            Update::KeySecret(delta) => stale.install |= changes(&mut self.key_secret, delta),
            Update::ConfigFiles(delta) => stale.config_files |= changes(&mut self.config_files, delta),
            Update::Pods(delta) => {
                let changed = changes(&mut self.pods, delta);
                stale.fleet |= changed;
                // Only a ready agent is given outside servers to probe.
                stale.plan |= changed;
            }
            Update::Nodes(delta) => {
                let changed = changes(&mut self.nodes, delta);
                stale.fleet |= changed;
                stale.plan |= changed;
            }
            Update::Owner(delta) => {
                let changed = changes(&mut self.owner, delta);
                stale.install |= changed;
                stale.config_files |= changed;
            }
        }
    }

    fn update_balancers(&mut self, delta: Delta<Balancer>, stale: &mut Stale) {
        for (key, old) in self.balancers.apply(delta) {
            let spec = |balancer: &Balancer| (balancer.uid.clone(), balancer.generation);
            stale.plan |= old.as_ref().map(spec) != self.balancers.get(&key).map(spec);
            stale.statuses.insert(key);
        }
    }

    fn update_slices(&mut self, delta: Delta<Slice>, stale: &mut Stale) {
        for (key, old) in self.slices.apply(delta) {
            if let Some(Slice { service, .. }) = old {
                let keys = self.slices_by_service.entry(service.clone()).or_default();
                keys.remove(&key);
                if keys.is_empty() {
                    self.slices_by_service.remove(&service);
                }
                stale.services.insert(service);
            }
            if let Some(Slice { service, .. }) = self.slices.get(&key) {
                self.slices_by_service.entry(service.clone()).or_default().insert(key);
                stale.services.insert(service.clone());
            }
        }
    }

    fn update_pod_marks(&mut self, delta: Delta<PodMarks>, stale: &mut Stale) {
        let mut changed = HashMap::<_, BTreeSet<_>>::new();
        for (Key { namespace, name }, _) in self.pod_marks.apply(delta) {
            changed.entry(namespace).or_default().insert(name);
        }
        for (namespace, names) in changed {
            let lists_one = |slice: &&Slice| {
                slice
                    .endpoints
                    .iter()
                    .filter_map(|endpoint| endpoint.pod.as_ref())
                    .any(|pod| names.contains(&pod.name))
            };
            let slices = self.slices.in_namespace(&namespace).filter(lists_one);
            stale.services.extend(slices.map(|slice| slice.service.clone()));
        }
    }

    fn update_reports(&mut self, delta: Delta<Report>, stale: &mut Stale) {
        for (key, old) in self.reports.apply(delta) {
            let new = self.reports.get(&key);
            stale.fleet |= old.is_some() != new.is_some();
            let (old, new) = (old.and_then(|old| old.body), new.and_then(|new| new.body.as_ref()));
            stale.plan |= findings(old.as_ref()) != findings(new);
            stale.install |= old.as_ref().map(|old| &old.keys) != new.map(|new| &new.keys);
            match (old, new) {
                (Some(old), Some(new))
                    if (&old.problem, &old.obstacles) == (&new.problem, &new.obstacles) =>
                {
                    stale.vnis.extend(differences(&old, new));
                    stale.vnis.extend(old.announcing.symmetric_difference(&new.announcing));
                    stale.vnis.extend(old.refusing.keys().chain(new.refusing.keys()));
                }
                _ => stale.every_status = true,
            }
        }
    }
}

fn changes<T: PartialEq>(cache: &mut Cache<T>, delta: Delta<T>) -> bool {
    !cache.apply(delta).is_empty()
}

/// What a report says of health checks, if anything.
fn findings(report: Option<&NodeReport>) -> Option<impl PartialEq> {
    let findings = report.map(|report| [&report.failing_pods, &report.failing_servers]);
    findings.filter(|findings| findings.iter().any(|failing| !failing.is_empty()))
}

/// The VNIs of which two reports say different things.
fn differences<'a>(a: &'a NodeReport, b: &'a NodeReport) -> impl Iterator<Item = u32> + 'a {
    let vnis = [a, b].into_iter().flat_map(|report| report.programmed.keys().chain(report.failed.keys()));
    vnis.filter(|vni| {
        a.programmed.get(vni) != b.programmed.get(vni) || a.failed.get(vni) != b.failed.get(vni)
    })
    .copied()
}
