//! From what the watches have seen, and the time, to the config. No I/O, and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::collections::{Sign, Tally};
use ulb_core::desired::{Cluster, Config, HandOffKeys};
use ulb_core::presence::Presence;
use ulb_crds::config::{BalancerConfig, ClusterConfig};
use ulb_crds::endpoints::{EndpointId, ServiceKey};

use super::backends::{Backends, Evidence};
use super::bgp_peers::{self, Passwords};
use super::change::{Change, ConfigObject, ObjectKey, Update};
use super::holds::Holds;
use super::listings::Listings;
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
    /// Those UIDs.
    present: Tally<String>,
    /// By UID, the configs that wait for the list of their Services' slices.
    waiting: BTreeMap<String, Box<BalancerConfig>>,
    slices: Slices,
    presence: Arc<Presence>,
    /// The UIDs of the running balancers that use each Service.
    users: BTreeMap<ServiceKey, Vec<String>>,
    /// By UID, for the running balancers that have a Service.
    tracked: BTreeMap<String, Tracked>,
    /// By UID, for those of them that change by themselves: when.
    deadlines: BTreeMap<String, Instant>,

    stale: Stale,
    output: Config,
}

#[derive(Default)]
struct Tracked {
    /// Those under which it is in `users`.
    services: Vec<ServiceKey>,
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
    /// The cluster's config, the keys or the passwords.
    cluster: bool,
    /// The UIDs of the balancers that may have begun or ceased to run, or use other Services.
    structure: BTreeSet<String>,
    /// The UIDs of those that must be made anew.
    balancers: BTreeSet<String>,
    /// By UID, the endpoints whose listings have changed.
    endpoints: BTreeMap<String, BTreeSet<EndpointId>>,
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
            }
            Change::Keys(update) => {
                self.keys = update.into_only().or(self.keys);
                self.stale.cluster = true;
            }
            Change::Passwords(update) => {
                self.passwords = update.into_only().unwrap_or(take(&mut self.passwords));
                self.stale.cluster = true;
            }
            Change::Slices(update) => {
                let is_list = matches!(update, Update::All(_));
                self.slices.apply(update, |service, endpoint| {
                    for uid in self.users.get(service).into_iter().flatten() {
                        self.stale.endpoints.entry(uid.clone()).or_default().insert(endpoint.identity());
                    }
                });
                if is_list {
                    take(&mut self.waiting).into_values().for_each(|config| self.admit(config));
                }
            }
            Change::Presence(presence) => self.set_presence(presence),
        }
    }

    /// Whether the balancer runs, and this config leaves its addresses and ports, and who serves them, as they are.
    pub fn runs_with_outline_of(&self, new: &BalancerConfig) -> bool {
        let running = self.configs.get(&new.uid).filter(|_| self.output.balancers.contains_key(&new.uid));
        running.is_some_and(|old| {
            let [old, new] = [old, new].map(|it| crate::source::config::balancer(it, Some(&self.node)));
            // A new port may be one that a held change frees.
            old.outline() == new.outline()
                && (&old.ports, &old.takes_over, &old.routing) == (&new.ports, &new.takes_over, &new.routing)
        })
    }

    /// Whether the cluster's config differs from this one at most in its list of balancers.
    pub fn has_nodes_of(&self, new: &ClusterConfig) -> bool {
        let ClusterConfig { version: _, balancers: _, nodes, without_agent, leaving, inside, bgp_peers } =
            new;
        self.cluster.as_ref().is_some_and(|old| {
            (&old.nodes, &old.without_agent, &old.leaving, &old.inside, &old.bgp_peers)
                == (nodes, without_agent, leaving, inside, bgp_peers)
        })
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
                if !self.has_nodes_of(&cluster) {
                    self.stale.balancers.extend(self.configs.keys().cloned());
                }
                let none = BTreeSet::new();
                let before = self.cluster.as_ref().map_or(&none, |old| &old.balancers);
                self.stale.structure.extend(before.symmetric_difference(&cluster.balancers).cloned());
                (self.cluster, self.stale.cluster) = (Some(cluster), true);
            }
            Some(ConfigObject::Balancer(config)) => {
                self.forget_config_map(&key);
                self.present.count(Sign::Add, config.uid.clone());
                self.config_maps.insert(key, config.uid.clone());
                self.admit(config);
            }
            None => self.forget_config_map(&key),
        }
    }

    fn forget_config_map(&mut self, key: &ObjectKey) {
        if let Some(uid) = self.config_maps.remove(key) {
            self.stale.structure.insert(uid.clone());
            self.present.count(Sign::Remove, uid);
        }
    }

    /// A config waits while one of its Services is new to the balancer, and has not been listed. It would otherwise
    /// run without backends for a moment.
    fn admit(&mut self, config: Box<BalancerConfig>) {
        let uid = config.uid.clone();
        if config.services().difference(&self.services_of(&uid)).all(|new| self.slices.knows(new)) {
            self.waiting.remove(&uid);
            self.stale.structure.insert(uid.clone());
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
        self.deadlines.values().copied().min()
    }

    /// The config, if it is known and differs from the last one.
    pub fn advance(&mut self, now: Instant) -> Option<Config> {
        if !self.awaited().is_empty() {
            return None;
        }
        let mut changed = take(&mut self.stale.cluster) && self.rebuild_cluster()?;
        for uid in take(&mut self.stale.structure) {
            changed |= self.restructure(uid);
        }
        for (uid, _) in self.deadlines.iter().filter(|(_, at)| **at <= now) {
            self.stale.endpoints.entry(uid.clone()).or_default();
        }
        for uid in take(&mut self.stale.balancers) {
            self.stale.endpoints.remove(&uid);
            changed |= self.rebuild(uid, None, now);
        }
        for (uid, endpoints) in take(&mut self.stale.endpoints) {
            changed |= self.rebuild(uid, Some(&endpoints), now);
        }
        changed.then(|| self.output.clone())
    }

    /// Settles whether a balancer runs, and which Services it uses. Says whether `output` changed.
    fn restructure(&mut self, uid: String) -> bool {
        let is_listed = self.cluster.as_ref().is_some_and(|cluster| cluster.balancers.contains(&uid));
        if !is_listed && !self.present.contains(&uid) {
            self.configs.remove(&uid);
            self.waiting.remove(&uid);
        }
        let running = self.configs.get(&uid).filter(|_| is_listed);

        let mut tracked = self.tracked.remove(&uid).unwrap_or_default();
        for service in take(&mut tracked.services) {
            let users = self.users.entry(service.clone()).or_default();
            users.retain(|user| *user != uid);
            if users.is_empty() {
                self.users.remove(&service);
            }
        }
        if let Some(config) = running.filter(|config| !config.backends.is_static()) {
            tracked.services = config.services().into_iter().collect();
            tracked.services.shrink_to_fit();
            tracked
                .services
                .iter()
                .for_each(|it| self.users.entry(it.clone()).or_default().push(uid.clone()));
            self.tracked.insert(uid.clone(), tracked);
        } else {
            self.deadlines.remove(&uid);
        }

        if running.is_some() {
            self.stale.balancers.insert(uid.clone());
        }
        let has_ended = !is_listed && self.output.balancers.remove(&uid).is_some();
        let unconfigured = &mut self.output.unconfigured;
        has_ended
            | if is_listed && running.is_none() {
                unconfigured.insert(uid)
            } else {
                unconfigured.remove(&uid)
            }
    }

    /// Says whether `output` changed.
    fn rebuild_cluster(&mut self) -> Option<bool> {
        let (config, keys, mut changed) = (self.cluster.as_ref()?, self.keys?, false);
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

    /// Says whether the balancer changed. If not, it keeps its `Arc`. `endpoints` is set if nothing else has changed.
    fn rebuild(&mut self, uid: String, endpoints: Option<&BTreeSet<EndpointId>>, now: Instant) -> bool {
        let cluster = self.cluster.as_ref().filter(|cluster| cluster.balancers.contains(&uid));
        let Some((cluster, config)) = cluster.zip(self.configs.get(&uid)) else { return false };
        let mut balancer = crate::source::config::balancer(config, Some(&self.node));
        balancer.bgp_nodes = bgp_peers::nodes_of(&balancer, cluster);
        if let Some(tracked) = self.tracked.get_mut(&uid) {
            let Tracked { backends, holds, .. } = tracked;
            let only = endpoints.map(|changed| backends.due(changed));
            let found = backends.update(&Evidence {
                listings: &Listings::new(
                    &config.weighted_services(),
                    &config.ports,
                    &self.slices,
                    only.as_ref(),
                ),
                only: only.as_ref(),
                ports: &config.ports,
                outside_ranges: config.backends.outside_ranges(),
                cluster,
                presence: &self.presence,
                grace: self.not_serving_grace,
                now,
            });
            balancer.backends = holds.apply(found, config, now);
            balancer.awaits_backends = backends.awaits_unknown();
            match tracked.deadline() {
                Some(deadline) => self.deadlines.insert(uid.clone(), deadline),
                None => self.deadlines.remove(&uid),
            };
        }
        let changed = self.output.balancers.get(&uid).is_none_or(|old| **old != balancer);
        if changed {
            self.output.balancers.insert(uid, Arc::new(balancer));
        }
        changed
    }
}
