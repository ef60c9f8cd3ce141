//! From what the watches have seen, and the time, to the config. No I/O, and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::desired::{Cluster, Config, HandOffKeys};
use ulb_core::presence::Presence;
use ulb_crds::config::{BalancerConfig, ClusterConfig};
use ulb_crds::endpoints::ServiceKey;

use super::backends::{Backends, Evidence};
use super::bgp_peers::{self, Passwords};
use super::change::{Change, ConfigObject, ObjectKey, Update};
use super::holds::Holds;
use super::listings::{Endpoints, Listings};
use super::scope::Scope;
use super::slices::Slices;

#[derive(Default)]
pub struct State {
    node: String,
    not_serving_grace: Duration,
    configs_listed: bool,

    /// These four are the last good ones, which outlast their objects.
    cluster: Option<ClusterConfig>,
    keys: Option<HandOffKeys>,
    passwords: Passwords,
    configs: BTreeMap<String, Box<BalancerConfig>>,
    /// The UID in each balancer's ConfigMap that exists now.
    config_maps: BTreeMap<ObjectKey, String>,
    /// By UID, the configs that wait for the list of their Services' slices.
    waiting: BTreeMap<String, Box<BalancerConfig>>,
    slices: Slices,
    presence: Arc<Presence>,
    /// The UIDs of the running balancers that use each Service.
    users: BTreeMap<ServiceKey, Vec<String>>,
    /// By UID, for the running balancers that have a Service.
    tracked: BTreeMap<String, Tracked>,

    stale: Stale,
    output: Config,
}

#[derive(Default)]
struct Tracked {
    backends: Backends,
    holds: Holds,
}

impl Tracked {
    fn deadline(&self) -> Option<Instant> {
        self.backends.deadline().into_iter().chain(self.holds.deadline()).min()
    }
}

/// What `output` does not reflect yet.
#[derive(Default)]
struct Stale {
    /// The cluster, or which balancers run on which Services.
    structure: bool,
    services: BTreeSet<ServiceKey>,
    balancers: BTreeSet<String>,
}

impl State {
    pub fn new(node: String, not_serving_grace: Duration) -> Self {
        Self { node, not_serving_grace, ..Self::default() }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Configs(update) => {
                self.configs_listed |= matches!(update, Update::All(_));
                for (key, config) in update.split(self.config_maps.keys()) {
                    self.set_config(key, config);
                }
                self.stale.structure = true;
            }
            Change::Keys(update) => {
                self.keys = update.into_only().or(self.keys);
                self.stale.structure = true;
            }
            Change::Passwords(update) => {
                self.passwords = update.into_only().unwrap_or(take(&mut self.passwords));
                self.stale.structure = true;
            }
            Change::Slices(update) => {
                let is_list = matches!(update, Update::All(_));
                self.stale.services.extend(self.slices.apply(update));
                if is_list {
                    take(&mut self.waiting).into_values().for_each(|config| self.admit(config));
                }
            }
            Change::Presence(presence) => self.set_presence(presence),
        }
    }

    fn set_presence(&mut self, presence: Arc<Presence>) {
        let before = std::mem::replace(&mut self.presence, presence);
        let nodes = before.keys().chain(self.presence.keys());
        let changed = nodes.filter(|node| before.get(*node) != self.presence.get(*node)).cloned().collect();
        let affected =
            self.tracked.iter().filter(|(_, it)| it.backends.is_affected(&changed, &self.presence));
        self.stale.balancers.extend(affected.map(|(uid, _)| uid.clone()));
    }

    fn set_config(&mut self, key: ObjectKey, config: Option<ConfigObject>) {
        match config {
            Some(ConfigObject::Cluster(cluster)) => {
                let same_nodes = |old: &ClusterConfig| {
                    (&old.nodes, &old.without_agent, &old.leaving)
                        == (&cluster.nodes, &cluster.without_agent, &cluster.leaving)
                        && old.bgp_peers == cluster.bgp_peers
                };
                if !self.cluster.as_ref().is_some_and(same_nodes) {
                    self.stale.balancers.extend(self.configs.keys().cloned());
                }
                self.cluster = Some(cluster);
            }
            Some(ConfigObject::Balancer(config)) => {
                self.config_maps.insert(key, config.uid.clone());
                self.admit(config);
            }
            None => drop(self.config_maps.remove(&key)),
        }
    }

    /// A config waits while one of its Services is new to the balancer, and has not been listed. It would otherwise
    /// run without backends for a moment.
    fn admit(&mut self, config: Box<BalancerConfig>) {
        let uid = config.uid.clone();
        if config.services().difference(&self.services_of(&uid)).all(|new| self.slices.knows(new)) {
            self.waiting.remove(&uid);
            self.stale.balancers.insert(uid.clone());
            self.stale.structure = true;
            self.configs.insert(uid, config);
        } else {
            self.waiting.insert(uid, config);
        }
    }

    fn services_of(&self, uid: &str) -> BTreeSet<ServiceKey> {
        self.configs.get(uid).map(|config| config.services()).unwrap_or_default()
    }

    /// The slices to watch from now on, if the present ones won't do. The caller must end the old watch. A
    /// list is never cut short, so balancers that come meanwhile share the next one.
    pub fn next_scope(&mut self) -> Option<Scope> {
        let is_due = !self.slices.was_listed() || !self.waiting.is_empty();
        if !is_due || !self.configs_listed || self.slices.is_listing() {
            return None;
        }
        let configs = self.configs.values().chain(self.waiting.values());
        let scope = Scope::of(configs.flat_map(|config| config.services()));
        self.slices.rewatch(scope.clone());
        Some(scope)
    }

    /// What is missing for a first config. Once empty, it stays so.
    pub fn awaited(&self) -> Vec<&'static str> {
        let needs = [
            (self.configs_listed, "the list of ConfigMaps"),
            (self.slices.was_listed(), "the list of EndpointSlices"),
            (self.cluster.is_some(), "the operator's cluster config"),
            (self.keys.is_some(), "the operator's hand-off key"),
        ];
        needs.into_iter().filter(|(met, _)| !met).map(|(_, need)| need).collect()
    }

    /// When `advance` has work even without a change.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.tracked.values().filter_map(Tracked::deadline).min()
    }

    /// The config, if it is known and differs from the last one.
    pub fn advance(&mut self, now: Instant) -> Option<Config> {
        if !self.awaited().is_empty() {
            return None;
        }
        let mut changed = take(&mut self.stale.structure) && self.restructure()?;
        let of_services = take(&mut self.stale.services).into_iter().filter_map(|name| self.users.get(&name));
        self.stale.balancers.extend(of_services.flatten().cloned());
        let due = self.tracked.iter().filter(|(_, tracked)| tracked.deadline().is_some_and(|at| at <= now));
        self.stale.balancers.extend(due.map(|(uid, _)| uid.clone()));

        let mut by_services = BTreeMap::<_, Vec<_>>::new();
        for uid in take(&mut self.stale.balancers) {
            by_services.entry(self.services_of(&uid)).or_default().push(uid);
        }
        for (services, uids) in by_services {
            let listed = services.iter().map(|key| (key.clone(), self.slices.endpoints(key))).collect();
            uids.into_iter().for_each(|uid| changed |= self.rebuild(uid, &listed, now));
        }
        changed.then(|| self.output.clone())
    }

    /// Settles which balancers run and which Services they use. Says whether `output` changed.
    fn restructure(&mut self) -> Option<bool> {
        let (config, keys) = (self.cluster.as_ref()?, self.keys?);
        let present: BTreeSet<_> = self.config_maps.values().collect();
        for configs in [&mut self.configs, &mut self.waiting] {
            configs.retain(|uid, _| config.balancers.contains(uid) || present.contains(uid));
        }

        let mut unconfigured = BTreeSet::new();
        self.users.clear();
        for uid in &config.balancers {
            let Some(balancer) = self.configs.get(uid) else {
                unconfigured.insert(uid.clone());
                continue;
            };
            if !self.output.balancers.contains_key(uid) {
                self.stale.balancers.insert(uid.clone());
            }
            for name in balancer.services() {
                self.users.entry(name).or_default().push(uid.clone());
            }
        }
        self.tracked.retain(|uid, _| {
            config.balancers.contains(uid) && self.configs.get(uid).is_some_and(|it| !it.backends.is_static())
        });

        let running = self.output.balancers.len();
        self.output.balancers.retain(|uid, _| config.balancers.contains(uid));
        let mut changed = self.output.balancers.len() != running || self.output.unconfigured != unconfigured;
        self.output.unconfigured = unconfigured;
        let cluster = Cluster {
            this_node: self.node.clone(),
            nodes: config.nodes.clone(),
            keys,
            inside: config.inside.clone(),
            leaving: config.leaving.clone(),
            without_agent: config.without_agent.clone(),
            has_pods: true,
        };
        if self.output.cluster.as_deref() != Some(&cluster) {
            self.output.cluster = Some(Arc::new(cluster));
            changed = true;
        }
        let peers = bgp_peers::of_node(&self.node, config, &self.passwords, &self.output.bgp_peers);
        if *self.output.bgp_peers != peers {
            self.output.bgp_peers = Arc::new(peers);
            changed = true;
        }
        Some(changed)
    }

    /// Says whether the balancer changed. If not, it keeps its `Arc`.
    fn rebuild(&mut self, uid: String, listed: &BTreeMap<ServiceKey, Endpoints>, now: Instant) -> bool {
        let cluster = self.cluster.as_ref().filter(|cluster| cluster.balancers.contains(&uid));
        let Some((cluster, config)) = cluster.zip(self.configs.get(&uid)) else { return false };
        let mut balancer = crate::source::config::balancer(config, Some(&self.node));
        balancer.bgp_nodes = bgp_peers::nodes_of(&balancer, cluster);
        if !config.backends.is_static() {
            let Tracked { backends, holds } = self.tracked.entry(uid.clone()).or_default();
            let found = backends.update(&Evidence {
                listings: &Listings::new(&config.weighted_services(), &config.ports, listed),
                ports: &config.ports,
                outside_ranges: config.backends.outside_ranges(),
                cluster,
                presence: &self.presence,
                grace: self.not_serving_grace,
                now,
            });
            balancer.backends = holds.apply(found, config, now);
            balancer.awaits_backends = backends.awaits_unknown();
        }
        let changed = self.output.balancers.get(&uid).is_none_or(|old| **old != balancer);
        if changed {
            self.output.balancers.insert(uid, Arc::new(balancer));
        }
        changed
    }
}
