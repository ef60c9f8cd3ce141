//! The result of the stages up to config: which balancers run, and with what config.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use ulb_crds::config::{BalancerConfig, ClusterConfig, Routing};
use ulb_crds::endpoints::ServiceKey;

use super::attach::Attachments;
use super::fault::Fault;
use super::peers::{PeerConfigs, PeerPlan};
use crate::world::{BalancerId, Ledger, StaleBalancers, World};

pub struct Plan {
    pub balancers: BTreeMap<BalancerId, PlannedBalancer>,
    pub cluster: ClusterConfig,
    pub pools: PoolPlan,
    pub(super) peers: PeerPlan,
    pub(super) attachments: Attachments,
    /// The faults of each balancer's pods that already have an Event.
    pub(super) pod_faults: BTreeMap<BalancerId, Vec<Fault>>,
    by_vni: HashMap<u32, BalancerId>,
    by_service: HashMap<ServiceKey, Vec<BalancerId>>,
}

#[derive(Debug, PartialEq)]
pub struct PlannedBalancer {
    pub vni: u32,
    pub assignment: Option<Assignment>,
    /// Why the current spec does not run.
    pub refusal: Option<Fault>,
    /// When the current spec is refused, this comes from the last accepted one.
    pub running: Option<RunningBalancer>,
}

/// A balancer runs even while it lacks addresses or its Service, so that its associations last.
#[derive(Debug, PartialEq)]
pub struct RunningBalancer {
    pub config: BalancerConfig,
    pub address_fault: Option<Fault>,
    pub service_fault: Option<Fault>,
    pub tcp_fault: Option<Fault>,
}

/// What a balancer holds of the pools.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// Never empty.
    pub addresses: Vec<IpAddr>,
    /// Why it has no address of another family that it asks for.
    pub shortage: Option<Fault>,
    /// Why it would not get these addresses today.
    pub outside: Option<Fault>,
}

pub struct PoolPlan {
    /// What the stored ledger should become.
    pub ledger: Ledger,
    pub pools: BTreeMap<String, PlannedPool>,
    /// The UIDs that this operator has seen, or knows to be gone. It frees no other's address.
    pub(super) known: HashSet<String>,
}

#[derive(Default)]
pub struct PlannedPool {
    pub refusal: Option<Fault>,
    pub used: i64,
    pub free: i64,
}

/// The configs that ran before this plan, by their balancer's UID.
pub type PreviousConfigs<'a> = HashMap<&'a str, &'a BalancerConfig>;

/// A new leader has no `last` plan, and learns from the agents' ConfigMaps what runs.
pub fn previous_configs<'a>(last: Option<&'a Plan>, world: &'a World) -> PreviousConfigs<'a> {
    let by_uid = |config: &'a BalancerConfig| (config.uid.as_str(), config);
    match last {
        Some(plan) => plan.configs().map(by_uid).collect(),
        None => world.config_maps.values().filter_map(|map| map.balancer.as_ref()).map(by_uid).collect(),
    }
}

impl Plan {
    pub(super) fn new(
        balancers: BTreeMap<BalancerId, PlannedBalancer>,
        cluster: ClusterConfig,
        pools: PoolPlan,
    ) -> Self {
        let (mut by_vni, mut by_service) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (id, balancer) in &balancers {
            let Some(config) = balancer.config() else { continue };
            by_vni.insert(config.vni, id.clone());
            for service in config.services() {
                by_service.entry(service).or_default().push(id.clone());
            }
        }
        Self {
            balancers,
            cluster,
            pools,
            peers: PeerPlan::default(),
            attachments: Attachments::default(),
            pod_faults: BTreeMap::new(),
            by_vni,
            by_service,
        }
    }

    pub(super) fn with_attachments(self, attachments: Attachments) -> Self {
        Self { attachments, ..self }
    }

    pub(super) fn with_peers(self, bgp_peers: PeerConfigs, peers: PeerPlan) -> Self {
        Self { cluster: ClusterConfig { bgp_peers, ..self.cluster }, peers, ..self }
    }

    pub(super) fn has_other_peers_than(&self, last: &Self) -> bool {
        self.cluster.bgp_peers != last.cluster.bgp_peers || self.peers.refusals != last.peers.refusals
    }

    pub fn configs(&self) -> impl Iterator<Item = &BalancerConfig> {
        self.balancers.values().filter_map(PlannedBalancer::config)
    }

    /// The balancers that are new, or differ from those of the `last` plan.
    pub(super) fn changed_since(&self, last: Option<&Self>) -> BTreeSet<BalancerId> {
        let changed = |(id, balancer): &(&BalancerId, &PlannedBalancer)| {
            last.and_then(|last| last.balancers.get(id)) != Some(balancer)
        };
        self.balancers.iter().filter(changed).map(|(id, _)| id.clone()).collect()
    }

    /// The Gateways and routes whose attachment has changed, and the balancers that are gone. Neither need have
    /// changed itself, since both depend on other objects.
    pub(super) fn only_statuses_changed_since(&self, last: Option<&Self>) -> Vec<BalancerId> {
        let none = Attachments::default();
        let attached = self.attachments.changed_since(last.map_or(&none, |last| &last.attachments));
        let before = last.into_iter().flat_map(|last| last.balancers.keys());
        attached.chain(before.filter(|id| !self.balancers.contains_key(id)).cloned()).collect()
    }

    /// Keeps a new plan from repeating the Events of the `last` one.
    pub(super) fn inherit_pod_faults(&mut self, last: Option<Self>) {
        self.pod_faults = last.map(|last| last.pod_faults).unwrap_or_default();
        self.pod_faults.retain(|id, _| self.balancers.contains_key(id));
    }

    /// The balancers that the changes to endpoints, reports and nodes bear on.
    pub(super) fn affected_by<'a>(
        &'a self,
        stale: &'a StaleBalancers,
    ) -> impl Iterator<Item = &'a BalancerId> {
        let every = stale.every_status.then(|| self.balancers.keys());
        let of_vnis = stale.vnis.iter().filter_map(|vni| self.by_vni.get(vni));
        let of_services = stale.services.iter().filter_map(|service| self.by_service.get(service)).flatten();
        let by_bgp = stale
            .sessions
            .then_some(&self.balancers)
            .into_iter()
            .flatten()
            .filter_map(|(id, it)| matches!(it.config()?.routing, Some(Routing::Bgp(_))).then_some(id));
        every.into_iter().flatten().chain(by_bgp).chain(of_vnis).chain(of_services)
    }
}

impl PlannedBalancer {
    pub fn config(&self) -> Option<&BalancerConfig> {
        self.running.as_ref().map(|running| &running.config)
    }
}
