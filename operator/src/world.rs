//! The operator's cache of the cluster. Each update also marks what it makes stale.

mod address_pool;
mod bgp_peer;
mod cache;
mod cluster;
mod gateway_api;
mod kind;
mod ledger;
mod own_namespace;
mod pod_metadata;
mod presence;
mod service;
mod slice;
mod stale;
mod startup;
mod udp_balancer;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ulb_crds::endpoints::{self, Endpoint, ServiceKey, Slice};
use ulb_crds::gateway::{Gateway, GatewayClass, ReferenceGrant, UdpRoute};
use ulb_crds::report::NodeReport;
use ulb_crds::startup::Warning;

pub use self::address_pool::{CachedPool, Namespace};
pub use self::bgp_peer::{AgentPasswords, CachedPeer, Password, PasswordSecret, RawBgpPeer};
pub use self::cache::{Cache, Cached, Delta, Key, version};
pub use self::cluster::{Node, ServiceRanges};
pub use self::gateway_api::{GatewayApi, GatewayObject};
pub use self::kind::{BalancerId, Kind};
pub use self::ledger::{Ledger, LedgerPool, StoredLedger};
pub use self::own_namespace::{
    AgentConfigMap, Component, DaemonSetMetadata, KeySecret, Owner, Phase, Pod, Report,
};
pub use self::pod_metadata::PodMetadata;
pub use self::presence::Presence;
pub use self::service::{LoadBalancer, Service, ServiceStatus, annotation};
pub use self::slice::CachedSlice;
pub use self::stale::{Stale, StaleBalancers};
pub use self::startup::AgentStartup;
pub use self::udp_balancer::CachedUdpBalancer;

#[derive(Default)]
pub struct World {
    pub udp_balancers: Cache<CachedUdpBalancer>,
    pub services: Cache<Service>,
    pub gateway_api: GatewayApi,
    pub pools: Cache<CachedPool>,
    pub ledger: Cache<StoredLedger>,
    pub bgp_peers: Cache<CachedPeer>,
    pub password_secrets: Cache<PasswordSecret>,
    pub agent_passwords: Cache<AgentPasswords>,
    pub namespaces: Cache<Namespace>,
    pub service_ranges: Cache<ServiceRanges>,
    pub nodes: Cache<Node>,
    pub owner: Cache<Owner>,
    pub daemon_set: Cache<DaemonSetMetadata>,
    pub config_maps: Cache<AgentConfigMap>,
    pub key_secret: Cache<KeySecret>,
    pub reports: Cache<Report>,
    pub pods: Cache<Pod>,
    /// No pass waits for these two to be listed, because they only add to messages.
    pub agent_startups: Cache<AgentStartup>,
    pub warnings: Cache<Warning>,
    pub pod_metadata: Cache<PodMetadata>,
    /// Derived from `reports`.
    pub presence: Presence,
    slices: Cache<CachedSlice>,
    slices_by_service: HashMap<ServiceKey, BTreeSet<Key>>,
}

pub enum Update {
    UdpBalancers(Delta<CachedUdpBalancer>),
    Services(Delta<Service>),
    ServiceRanges(Delta<ServiceRanges>),
    GatewayClasses(Delta<GatewayObject<GatewayClass>>),
    Gateways(Delta<GatewayObject<Gateway>>),
    UdpRoutes(Delta<GatewayObject<UdpRoute>>),
    ReferenceGrants(Delta<GatewayObject<ReferenceGrant>>),
    Pools(Delta<CachedPool>),
    Ledger(Delta<StoredLedger>),
    BgpPeers(Delta<CachedPeer>),
    PasswordSecrets(Delta<PasswordSecret>),
    AgentPasswords(Delta<AgentPasswords>),
    Namespaces(Delta<Namespace>),
    Slices(Delta<CachedSlice>),
    Nodes(Delta<Node>),
    Owner(Delta<Owner>),
    DaemonSet(Delta<DaemonSetMetadata>),
    ConfigMaps(Delta<AgentConfigMap>),
    KeySecret(Delta<KeySecret>),
    Reports(Delta<Report>),
    Pods(Delta<Pod>),
    AgentStartups(Delta<AgentStartup>),
    Warnings(Delta<Warning>),
    PodMetadata(Delta<PodMetadata>),
}

impl World {
    /// The kinds that have not been listed yet.
    pub fn awaited(&self) -> Vec<&'static str> {
        let balancers = Kind::ALL.iter().map(|kind| match kind {
            Kind::UdpBalancer => ("udpbalancers", self.udp_balancers.is_listed()),
            Kind::Service => ("services", self.services.is_listed()),
            Kind::Gateway => ("gateways", self.gateway_api.gateways.is_listed()),
            Kind::UdpRoute => ("udproutes", self.gateway_api.routes.is_listed()),
        });
        let kinds = [
            ("addresspools", self.pools.is_listed()),
            ("bgppeers", self.bgp_peers.is_listed()),
            ("gatewayclasses", self.gateway_api.classes.is_listed()),
            ("referencegrants", self.gateway_api.grants.is_listed()),
            ("namespaces", self.namespaces.is_listed()),
            ("servicecidrs", self.service_ranges.is_listed()),
            ("endpointslices", self.slices.is_listed()),
            ("nodes", self.nodes.is_listed()),
            ("the ServiceAccount ulb-agent", self.owner.only().is_some()),
            ("daemonsets", self.daemon_set.is_listed()),
            ("configmaps", self.config_maps.is_listed() && self.ledger.is_listed()),
            (
                "secrets",
                self.key_secret.is_listed()
                    && self.password_secrets.is_listed()
                    && self.agent_passwords.is_listed(),
            ),
            ("leases", self.reports.is_listed()),
            ("pods", self.pods.is_listed() && self.pod_metadata.is_listed()),
        ];
        balancers.chain(kinds).filter(|(_, listed)| !listed).map(|(kind, _)| kind).collect()
    }

    /// A Service's endpoints, each once.
    pub fn endpoints_of(&self, service: &ServiceKey) -> Vec<Endpoint> {
        let merged = endpoints::merge(self.slices_of(service).filter_map(|slice| slice.udp.as_ref()));
        merged.into_values().map(|endpoint| self.presence.correct(endpoint)).collect()
    }

    pub fn slices_of(&self, service: &ServiceKey) -> impl Iterator<Item = &CachedSlice> {
        self.slices_by_service.get(service).into_iter().flatten().filter_map(|key| self.slices.get(key))
    }

    pub fn service(&self, key: &ServiceKey) -> Option<&Service> {
        self.services.get(&Key::new(&key.namespace, &key.name))
    }

    pub fn stored_ledger(&self) -> &Ledger {
        static EMPTY: Ledger = Ledger { pools: BTreeMap::new(), waiting: Vec::new(), freed: Vec::new() };
        self.ledger.only().map_or(&EMPTY, |stored| &stored.ledger)
    }

    /// `None` while the watch lags. No selector may match then, not even one that asks for a label's absence.
    pub fn namespace_labels(&self, name: &str) -> Option<&BTreeMap<String, String>> {
        self.namespaces.get(&Key::new("", name)).map(|namespace| &namespace.labels)
    }

    /// Marks all that a failed write may have left undone. That includes resources which have no balancer.
    pub fn mark_for_retry(&self, stale: &mut Stale) {
        stale.mark_everything();
        stale.balancers.is_retry = true;
        let services = self.services.iter().filter(|(_, service)| service.status.is_some());
        let services = services.map(|(key, _)| (Kind::Service, key));
        let gateways = self.gateway_api.gateways.iter().map(|(key, _)| (Kind::Gateway, key));
        let routes = self.gateway_api.routes.iter().map(|(key, _)| (Kind::UdpRoute, key));
        let all = services.chain(gateways).chain(routes);
        stale.balancers.statuses.extend(all.map(|(kind, key)| BalancerId::new(kind, key.clone())));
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
            Update::UdpBalancers(delta) => {
                udp_balancer::update(&mut self.udp_balancers, delta, &mut stale.balancers)
            }
            Update::Slices(delta) => self.update_slices(delta, stale),
            Update::PodMetadata(delta) => self.update_pod_metadata(delta, stale),
            Update::Reports(delta) => self.update_reports(delta, stale),
            Update::Services(delta) => service::update(&mut self.services, delta, &mut stale.balancers),
            Update::GatewayClasses(delta) => self.gateway_api.update_classes(delta, &mut stale.balancers),
            Update::Gateways(delta) => self.gateway_api.update_gateways(delta, &mut stale.balancers),
            Update::UdpRoutes(delta) => self.gateway_api.update_routes(delta, &mut stale.balancers),
            Update::ReferenceGrants(delta) => self.gateway_api.update_grants(delta, &mut stale.balancers),
            Update::Pools(delta) => address_pool::update(&mut self.pools, delta, &mut stale.balancers),
            Update::Ledger(delta) => stale.balancers.plan |= changes(&mut self.ledger, delta),
            Update::BgpPeers(delta) => bgp_peer::update(&mut self.bgp_peers, delta, &mut stale.balancers),
            Update::PasswordSecrets(delta) => {
                stale.balancers.plan |= changes(&mut self.password_secrets, delta)
            }
            Update::AgentPasswords(delta) => {
                stale.balancers.config_maps |= changes(&mut self.agent_passwords, delta)
            }
            Update::Namespaces(delta) => stale.balancers.plan |= changes(&mut self.namespaces, delta),
            Update::ServiceRanges(delta) => stale.balancers.plan |= changes(&mut self.service_ranges, delta),
            Update::DaemonSet(delta) => stale.install |= changes(&mut self.daemon_set, delta),
            Update::KeySecret(delta) => stale.install |= changes(&mut self.key_secret, delta),
            Update::ConfigMaps(delta) => stale.balancers.config_maps |= changes(&mut self.config_maps, delta),
            Update::AgentStartups(delta) => {
                stale.balancers.every_status |= changes(&mut self.agent_startups, delta)
            }
            Update::Warnings(delta) => stale.balancers.every_status |= changes(&mut self.warnings, delta),
            Update::Pods(delta) => {
                let changed = changes(&mut self.pods, delta);
                stale.agent_nodes |= changed;
                // Only a ready agent is given outside servers to probe.
                stale.balancers.plan |= changed;
                // An agent that is not ready may have lost its sessions.
                stale.balancers.sessions |= changed;
            }
            Update::Nodes(delta) => {
                let changed = changes(&mut self.nodes, delta);
                stale.agent_nodes |= changed;
                stale.balancers.plan |= changed;
                // `NodesFit` may name a node that has no agent.
                stale.balancers.every_status |= changed;
            }
            Update::Owner(delta) => {
                let changed = changes(&mut self.owner, delta);
                stale.install |= changed;
                stale.balancers.config_maps |= changed;
            }
        }
    }

    fn update_slices(&mut self, delta: Delta<CachedSlice>, stale: &mut Stale) {
        for (key, old) in self.slices.apply(delta) {
            let new = self.slices.get(&key);
            // Where none is listed as serving, a node's agent may vouch for one.
            let nodes_differ = old.as_ref().map(|it| &it.nodes) != new.map(|it| &it.nodes)
                || new.is_none_or(|it| it.nodes.is_empty());
            let [served, serves] =
                [old.as_ref(), new].map(|slice| slice.is_some_and(|it| it.serves_other_ports));
            for slice in old.iter().chain(new) {
                let balancer = self.service(&slice.service).and_then(|it| it.load_balancer.as_ref());
                stale.balancers.plan |= nodes_differ && balancer.is_some_and(|balancer| balancer.is_local);
                stale.balancers.plan |= served != serves && balancer.is_some();
                stale.balancers.services.extend(slice.udp.as_ref().map(|udp| udp.service.clone()));
            }
            if let Some(CachedSlice { service, .. }) = old {
                let keys = self.slices_by_service.entry(service.clone()).or_default();
                keys.remove(&key);
                if keys.is_empty() {
                    self.slices_by_service.remove(&service);
                }
            }
            if let Some(CachedSlice { service, .. }) = new {
                self.slices_by_service.entry(service.clone()).or_default().insert(key);
            }
        }
    }

    fn update_pod_metadata(&mut self, delta: Delta<PodMetadata>, stale: &mut Stale) {
        let mut changed = HashMap::<_, BTreeSet<_>>::new();
        for (Key { namespace, name }, _) in self.pod_metadata.apply(delta) {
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
            let slices =
                self.slices.in_namespace(&namespace).filter_map(|it| it.udp.as_ref()).filter(lists_one);
            stale.balancers.services.extend(slices.map(|slice| slice.service.clone()));
        }
    }

    fn update_reports(&mut self, delta: Delta<Report>, stale: &mut Stale) {
        for (key, old) in self.reports.apply(delta) {
            let new = self.reports.get(&key);
            stale.agent_nodes |= old.is_some() != new.is_some();
            let old = old.and_then(|old| old.body);
            stale.mark_report_changed(old.as_ref(), new.and_then(|new| new.body.as_ref()));
        }
        let presence = Presence::new(self.reports.values());
        if presence != self.presence {
            self.presence = presence;
            // The plan says who probes outside servers, which a silent node can't.
            (stale.balancers.plan, stale.balancers.every_status) = (true, true);
        }
    }
}

/// Applies a delta, and returns whether that changed anything.
fn changes<T: PartialEq>(cache: &mut Cache<T>, delta: Delta<T>) -> bool {
    !cache.apply(delta).is_empty()
}
