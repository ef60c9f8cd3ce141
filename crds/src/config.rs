//! What the operator tells the agents: one ConfigMap for each balancer, and one for the cluster.
//!
//! Readers ignore fields that they don't know, so that a release can add one without raising
//! [`VERSION`].

mod routing;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::routing::{BfdConfig, BgpPeerConfig, PASSWORD_SECRET, PeerAddress, Routing};
use crate::endpoints::ServiceKey;
use crate::health::HealthResults;
use crate::pods::Pods;
use crate::{
    AffinityBy, Algorithm, Announce, AnnounceMode, ClientLimits, ConnectionId, Delivery, NodeLimits,
    ProbeProtocol, ProxyProtocol, Rebalance, ReplyPath,
};

/// The format of both kinds of config.
pub const VERSION: u32 = 1;
/// The ConfigMap key that holds the JSON.
pub const DATA_KEY: &str = "config.json";
/// Marks the ConfigMaps that agents watch, with [`KIND_BALANCER`] or [`KIND_CLUSTER`].
pub const KIND_LABEL: &str = "ulb.dev/config";
pub const KIND_BALANCER: &str = "balancer";
pub const KIND_CLUSTER: &str = "cluster";
/// The ConfigMap that holds the [`ClusterConfig`].
pub const CLUSTER_NAME: &str = "ulb-cluster";

/// The Secret with the hand-off keys, 16 bytes each.
pub const KEY_SECRET: &str = "ulb-hand-off";
/// The key that signs hand-offs.
pub const KEY_CURRENT: &str = "current";
/// A second key that is only accepted, during a rotation.
pub const KEY_OTHER: &str = "other";

/// The name of the ConfigMap that holds the [`BalancerConfig`] of the balancer with this UID.
pub fn config_map_name(uid: &str) -> String {
    format!("ulb-balancer-{uid}")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterConfig {
    pub version: u32,
    /// Each node's own addresses, the preferred one of each family first.
    pub nodes: BTreeMap<String, Vec<IpAddr>>,
    /// Those of `nodes` that should run no agent.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub without_agent: BTreeSet<String>,
    /// Those of `nodes` that are cordoned, tainted for removal, being deleted, not Ready, or without an agent.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub leaving: BTreeSet<String>,
    /// The ranges of pods and Services.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inside: Vec<IpNet>,
    /// The UIDs of the balancers that should run. An agent drops a balancer only once it is not
    /// listed here, so a ConfigMap deleted by mistake costs no association.
    pub balancers: BTreeSet<String>,
    /// By name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub bgp_peers: BTreeMap<String, BgpPeerConfig>,
}

impl ClusterConfig {
    /// Whether a pod on this node can be a backend. A hand-off to any other node would be lost.
    pub fn has_agent(&self, node: &str) -> bool {
        self.nodes.contains_key(node) && !self.without_agent.contains(node)
    }
}

/// An accepted balancer, with its defaults filled in and its references resolved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BalancerConfig {
    pub version: u32,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// The generation of the spec that this came from.
    pub generation: i64,
    /// A short digest of the other fields but `health` and `pods`. Agents quote it in their reports.
    pub revision: String,
    /// Names the balancer in hand-offs, for as long as it exists. 24 bits, never 0.
    pub vni: u32,
    pub addresses: Vec<IpAddr>,
    /// Those of `addresses` that are a node's own, and that node. Only it takes clients' packets
    /// for the address; the others just deliver its hand-offs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub address_owners: BTreeMap<IpAddr, String>,
    /// The Service that `addresses` came from, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address_service: Option<String>,
    /// The UID of that Service's own balancer, if it has one. The two configs may list the same ports. This
    /// balancer then serves them, and clients keep their backends when a port passes from one to the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub takes_over: Option<String>,
    /// Without any, the addresses are only announced, as for a Service that has no UDP port.
    pub ports: Vec<PortConfig>,
    pub backends: BackendsConfig,
    pub algorithm: Algorithm,
    pub affinity_by: AffinityBy,
    /// The generation that last changed `affinity_by`, if any did. Associations from before it are void.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity_generation: Option<i64>,
    /// `None` admits everyone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_ranges: Option<Vec<IpNet>>,
    /// The nodes that take clients' packets. `None` is every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress_nodes: Option<BTreeSet<String>>,
    /// Whether a node answers ARP and NDP for the addresses.
    #[serde(default)]
    pub announce: bool,
    /// Whether an address is announced even if another host answers for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force_announce: bool,
    /// Never set together with `announce`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routing: Option<Routing>,
    /// Under `routing`: whether a Service has endpoints for its TCP or SCTP ports, which agents don't watch. Its
    /// routes then stay, even without a UDP backend.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_other_backends: bool,
    /// The clients to which a backend may speak first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub server_initiated: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Duration>,
    /// How long a lost pod's clients wait for a pod with the same server id. It is never zero.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_for: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebalance: Option<Rebalance>,
    #[serde(default)]
    pub limits: NodeLimits,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_limits: Option<ClientLimits>,
    #[serde(default)]
    pub reply_path: ReplyPath,
    #[serde(default, skip_serializing_if = "Delivery::is_stack")]
    pub delivery: Delivery,
    /// The addresses from which servers see the clients. They are announced as `addresses` are.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub snat_addresses: BTreeSet<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_protocol: Option<ProxyProtocol>,
    #[serde(default)]
    pub connection_id: ConnectionId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheckConfig>,
    /// The results of `health_check`. Only the operator sets them, so standalone mode has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<HealthResults>,
    /// This changes with the Service's pods, so `revision` leaves it out and no status waits for it.
    #[serde(default)]
    pub pods: Pods,
}

impl BalancerConfig {
    /// Whether some node must answer ARP or NDP for the balancer's addresses.
    pub fn needs_announcer(&self) -> bool {
        self.announce && self.address_owners.len() < self.addresses.len()
    }

    /// The `announce` that gives this config.
    pub fn announcement(&self) -> Announce {
        let (mode, bgp) = match &self.routing {
            Some(Routing::Bgp(options)) => (AnnounceMode::Bgp, Some(options.clone())),
            Some(Routing::Route) => (AnnounceMode::Route, None),
            None if self.announce => (AnnounceMode::Layer2, None),
            None => (AnnounceMode::None, None),
        };
        Announce { mode, force: self.force_announce, bgp }
    }

    /// The Services whose endpoints are the backends, each once.
    pub fn services(&self) -> BTreeSet<ServiceKey> {
        self.weighted_services().iter().map(WeightedService::key).collect()
    }

    /// The Services in their order, where a sole Service counts as a list of one.
    pub fn weighted_services(&self) -> Cow<'_, [WeightedService]> {
        match &self.backends {
            BackendsConfig::Service { name, .. } => Cow::Owned(vec![WeightedService {
                namespace: self.namespace.clone(),
                name: name.clone(),
                weight: 1,
                targets: self.ports.iter().map(|port| port.target.clone()).collect(),
            }]),
            BackendsConfig::Services { services, .. } => Cow::Borrowed(services),
            BackendsConfig::Static(_) => Cow::Borrowed(&[]),
        }
    }

    pub fn has_own_ports(&self) -> bool {
        self.ports.iter().any(|port| port.ports_per_backend.is_some())
    }

    /// What an agent must support to run this config.
    pub fn features(&self) -> impl Iterator<Item = Feature> {
        let used = [
            (self.client_limits.is_some(), Feature::ClientLimits),
            (self.algorithm == Algorithm::LeastAssociations, Feature::LeastAssociations),
            (self.connection_id.is_learned(), Feature::LearnedIds),
            (self.ports.is_empty(), Feature::NoPorts),
            (self.has_own_ports(), Feature::PortsPerBackend),
            (self.proxy_protocol.is_some(), Feature::ProxyProtocol),
            (self.rebalance.is_some(), Feature::Rebalance),
            (self.delivery == Delivery::Redirect, Feature::RedirectDelivery),
            (self.routing.is_some(), Feature::Routing),
            (matches!(self.backends, BackendsConfig::Services { .. }), Feature::Services),
            (!self.snat_addresses.is_empty(), Feature::Snat),
            (self.takes_over.is_some(), Feature::TakeOver),
        ];
        used.into_iter().filter_map(|(is_used, feature)| is_used.then_some(feature))
    }
}

/// A part of a config that an earlier release's agent would ignore, or could not read. Agents list by name
/// those that they support, and the operator holds a config back until all do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
pub enum Feature {
    #[strum(serialize = "clientLimits")]
    ClientLimits,
    #[strum(serialize = "leastAssociations")]
    LeastAssociations,
    #[strum(serialize = "learnedIds")]
    LearnedIds,
    #[strum(serialize = "noPorts")]
    NoPorts,
    /// An earlier agent would announce a pool's address while MetalLB still does.
    #[strum(serialize = "pools")]
    Pools,
    #[strum(serialize = "portsPerBackend")]
    PortsPerBackend,
    #[strum(serialize = "proxyProtocol")]
    ProxyProtocol,
    #[strum(serialize = "rebalance")]
    Rebalance,
    #[strum(serialize = "redirectDelivery")]
    RedirectDelivery,
    #[strum(serialize = "routing")]
    Routing,
    #[strum(serialize = "services")]
    Services,
    #[strum(serialize = "snat")]
    Snat,
    #[strum(serialize = "takeOver")]
    TakeOver,
}

impl Feature {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortConfig {
    pub port: u16,
    /// The last port of a range. It is above `port`, but in a draft a range may have just one port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ports_per_backend: Option<u16>,
    pub target: PortTarget,
}

impl PortConfig {
    /// How many backends can have their own ports in this range. `None` if it is not divided.
    pub fn blocks(&self) -> Option<u64> {
        (u64::from(self.end_port?.checked_sub(self.port)?) + 1).checked_div(self.ports_per_backend?.into())
    }

    pub fn range(&self) -> RangeInclusive<u16> {
        self.port..=self.end_port.unwrap_or(self.port)
    }
}

impl fmt::Display for PortConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.port)?;
        self.end_port.map_or(Ok(()), |last| write!(f, "-{last}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PortTarget {
    /// The name of a port in the Service's EndpointSlices: empty for a Service's unnamed port.
    SlicePort(String),
    /// A static backend's port, or the start of a range. Every backend has it.
    Number(u16),
}

impl PortTarget {
    /// For a port that the Service lacks: a name that no EndpointSlice can have.
    pub fn missing() -> Self {
        Self::SlicePort("<missing>".into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackendsConfig {
    #[serde(rename_all = "camelCase")]
    Service {
        /// The name of a Service in the balancer's namespace.
        name: String,
        /// Where an endpoint that is no pod may lie. `None` is anywhere.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outside_ranges: Option<Vec<IpNet>>,
    },
    /// New clients are split between the Services by weight. The `target` of the balancer's ports is unused.
    #[serde(rename_all = "camelCase")]
    Services {
        services: Vec<WeightedService>,
        /// The weight of the new clients that are dropped, as a route's invalid references demand.
        #[serde(default)]
        dropped_weight: u32,
        /// Whether the share of a Service with no usable backend is dropped too, as the Gateway API demands of
        /// a route. Otherwise the other Services get it.
        #[serde(default)]
        drops_unserved: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outside_ranges: Option<Vec<IpNet>>,
    },
    Static(Vec<StaticConfig>),
}

impl BackendsConfig {
    pub fn is_static(&self) -> bool {
        matches!(self, Self::Static(_))
    }

    /// Where an endpoint that is no pod may lie. `None` is anywhere.
    pub fn outside_ranges(&self) -> Option<&[IpNet]> {
        match self {
            Self::Service { outside_ranges, .. } | Self::Services { outside_ranges, .. } => {
                outside_ranges.as_deref()
            }
            Self::Static(_) => None,
        }
    }

    pub fn set_outside_ranges(&mut self, ranges: Option<Vec<IpNet>>) {
        if let Self::Service { outside_ranges, .. } | Self::Services { outside_ranges, .. } = self {
            *outside_ranges = ranges;
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WeightedService {
    pub namespace: String,
    pub name: String,
    /// With 0 the Service keeps its clients, and gets no new ones.
    pub weight: u32,
    /// One for each of the balancer's ports. In a draft these are the Service's own ports, by number or name.
    pub targets: Vec<PortTarget>,
}

impl WeightedService {
    pub fn key(&self) -> ServiceKey {
        ServiceKey { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StaticConfig {
    pub address: IpAddr,
    pub weight: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_id: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HealthCheckConfig {
    pub protocol: ProbeProtocol,
    /// With `None`, the probe goes to the backend's port for the balancer's first port.
    pub port: Option<u16>,
    pub interval: Duration,
    pub timeout: Duration,
    pub failure_threshold: u8,
    /// `send` and `expect` are empty unless the protocol is `Custom`.
    pub send: Vec<u8>,
    pub expect: Vec<u8>,
}
