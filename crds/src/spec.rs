//! The `UdpBalancer` resource. Field docs here are what `kubectl explain` and the manual show.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

mod announce;
mod associations;
mod connection_id;
mod health_check;
mod selector;
mod snat;

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::announce::{Announce, AnnounceMode, BgpOptions, Community, NotACommunity};
pub use self::associations::{
    Affinity, AffinityBy, ClientLimits, Limits, NodeLimits, Rebalance, ServerInitiated,
};
pub use self::connection_id::{ConnectionId, Dtls, Quic, QuicLb, WireGuard};
pub use self::health_check::{HealthCheck, Payload, ProbeProtocol};
pub use self::selector::{NodeSelector, Operator, Requirement};
pub use self::snat::Snat;
use crate::{UdpBalancerStatus, limits, schema};

/// The addresses and ports to serve, and the backends that get their packets.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "ulb.dev",
    version = "v1alpha1",
    kind = "UdpBalancer",
    namespaced,
    shortname = "ulb",
    status = "UdpBalancerStatus",
    derive = "PartialEq",
    doc = "Balances UDP over backends, keeps each client on its backend, and shows it the client's address.",
    printcolumn(name = "Addresses", type_ = "string", json_path = ".status.summary.addresses"),
    printcolumn(name = "Ports", type_ = "string", json_path = ".status.summary.ports"),
    printcolumn(name = "Backends", type_ = "string", json_path = ".status.summary.backends"),
    printcolumn(name = "Nodes", type_ = "string", json_path = ".status.summary.nodes"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Announcer", type_ = "string", json_path = ".status.announcingNode", priority = "1"),
    printcolumn(name = "Routing", type_ = "integer", json_path = ".status.routingNodes", priority = "1"),
    printcolumn(name = "Algorithm", type_ = "string", json_path = ".spec.algorithm", priority = "1"),
    printcolumn(name = "Affinity", type_ = "string", json_path = ".spec.affinity.by", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::spec_rules)]
pub struct UdpBalancerSpec {
    /// The IPv4 and IPv6 addresses (VIPs) to answer on. Set either this or `addressesFrom`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::addresses)]
    pub addresses: Option<Vec<IpAddr>>,
    /// Takes the addresses from elsewhere, and follows them as they change. Set exactly one field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses_from: Option<AddressesFrom>,
    /// The UDP ports to answer on. Other traffic goes to the node, and is dropped if nothing there takes it.
    #[schemars(transform = schema::ports)]
    pub ports: Vec<Port>,
    /// The servers that get the packets. Set exactly one field.
    pub backends: Backends,
    /// Picks a backend for a new client. `Maglev` hashes the client, so that every node picks alike.
    /// `RoundRobin` takes the backends in turn. `LeastAssociations` takes the one with the fewest associations for
    /// its weight. With `affinity.by: None`, packets always go in turn.
    #[serde(default)]
    pub algorithm: Algorithm,
    /// How clients stay on their backends.
    #[serde(default)]
    pub affinity: Affinity,
    /// The clients to admit, as CIDR ranges. Other packets are dropped. If unset, every client is admitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<String>>", transform = schema::source_ranges)]
    pub source_ranges: Option<Vec<IpNet>>,
    /// The ingress nodes, which accept clients' packets. If unset, every node that runs an agent is one, or
    /// those that the addresses' pool selects. Backends need not be on an ingress node. Where another balancer
    /// announces the addresses of `addressesFrom.service`, the other nodes pass clients' packets on to these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress_node_selector: Option<NodeSelector>,
    /// How the network learns where the addresses are. The default is `Layer2` with `addresses`, the pool's
    /// own with addresses from a pool, and otherwise `None`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announce: Option<Announce>,
    /// Lets a backend send first, to a client that has no association yet. If unset, a backend can send only
    /// to its own clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_initiated: Option<ServerInitiated>,
    /// Limits this balancer's use of the association table, and each source's packets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// Where a pod's replies leave the cluster. With `Direct`, they leave from the pod's own node (direct
    /// server return). With `ViaIngress`, they leave from the ingress node, for networks that check source
    /// addresses.
    #[serde(default)]
    pub reply_path: ReplyPath,
    /// How a client's packet enters its pod. With `Stack`, the node's kernel routes it. `Redirect` puts it straight
    /// into the pod's network namespace, which is faster and takes no conntrack entry, but skips the node's firewall
    /// and ingress NetworkPolicy. A tenant needs the grant `redirectDelivery` for it.
    #[serde(default)]
    pub delivery: Delivery,
    /// Shows the servers each client as a port on one of these addresses, so that they need no route to the clients
    /// through ulb. A client keeps its port for as long as its association. It needs `addresses` and `static`
    /// backends, and the default `affinity.by`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snat: Option<Snat>,
    /// Starts each datagram to a backend with a PROXY protocol header, which names the client's address and port
    /// and those that it sent to. Health checks get a header too, and replies have none. The backends must
    /// expect it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_protocol: Option<ProxyProtocol>,
    /// Sends a packet that carries a connection id to the backend that issued it, so that a session
    /// outlasts a change of the client's address. Set at most one field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection_id: Option<ConnectionId>,
    /// Probes each backend over UDP. A backend that fails gets no new clients, unless all fail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheck>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::addresses_from_rules)]
pub struct AddressesFrom {
    /// Each ingress node answers on its own addresses: the first of each family. Write `nodes: {}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<FromNodes>,
    /// Answers on the addresses that ulb, MetalLB, kube-vip or a cloud gave to this Service of type
    /// `LoadBalancer`. If ulb serves the Service, the balancer takes over the UDP ports that it lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceRef>,
    /// Gets one address of each family that both the backends and an `AddressPool` have, and keeps them.
    /// Write `pool: {}` for any pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<FromPool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FromPool {
    /// The name of an `AddressPool` that is open to the balancer's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FromNodes {
    /// Takes only addresses of this type. Unset, an internal address goes before an external one.
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<NodeAddressType>,
}

/// As in a Node's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NodeAddressType {
    #[serde(rename = "InternalIP")]
    Internal,
    #[serde(rename = "ExternalIP")]
    External,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServiceRef {
    /// The name of a Service in the balancer's namespace.
    #[schemars(transform = schema::dns_label)]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::port_rules)]
pub struct Port {
    /// A name for people to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::dns_label)]
    pub name: Option<String>,
    /// The port that clients send to.
    #[schemars(transform = schema::port)]
    pub port: u16,
    /// Makes this a range, from `port` to this port. A packet keeps its port number on the way to a backend.
    /// A Service need not list the range, but must have some UDP port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::port)]
    pub end_port: Option<u16>,
    /// Divides the range into blocks of this many ports, and gives the backend with server id n the n-th, counted
    /// from 0. A packet to such a port goes to its owner, whoever sent it, and makes no association.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::port)]
    pub ports_per_backend: Option<u16>,
    /// The Service's port, by name or number (not its `targetPort`), or the static backends' port. The
    /// default is `port`. Don't set it for a range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::backend_port")]
    pub backend_port: Option<BackendPort>,
}

impl Port {
    pub fn backend_port_or_default(&self) -> BackendPort {
        self.backend_port.clone().unwrap_or(BackendPort::Number(self.port))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a port's number, from 1 to 65535, or its name")]
pub enum BackendPort {
    Number(u16),
    Name(String),
}

impl fmt::Display for BackendPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Name(name) => write!(f, "{name:?}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = schema::backends_rules)]
pub struct Backends {
    /// The endpoints of a Service, which may be headless or have no selector.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceRef>,
    /// Several Services, which split the new clients by weight, however many pods each has. A Service with no
    /// ready backend leaves its share to the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::services)]
    pub services: Option<Vec<WeightedServiceRef>>,
    /// Servers outside the cluster. Their route to the clients must lead through the ingress node.
    #[serde(default, rename = "static", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::static_backends)]
    pub statics: Option<Vec<StaticBackend>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WeightedServiceRef {
    /// The name of a Service in the balancer's namespace.
    #[schemars(transform = schema::dns_label)]
    pub name: String,
    /// The Service's share of new clients, relative to the other weights. With 0 it keeps its clients and gets
    /// no new ones.
    #[serde(default = "default_service_weight")]
    #[schemars(with = "i32", range(min = 0, max = limits::SERVICE_WEIGHT))]
    pub weight: u32,
}

const fn default_service_weight() -> u32 {
    1
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StaticBackend {
    /// The server's IPv4 or IPv6 address. It serves the clients of its own family.
    #[schemars(transform = schema::address)]
    pub address: IpAddr,
    /// The server's share of new clients, relative to the other weights. With 0 it keeps its clients and gets
    /// no new ones. Pods use the annotation `ulb.dev/weight`.
    #[serde(default = "default_weight")]
    #[schemars(with = "i32", range(min = 0, max = limits::WEIGHT))]
    pub weight: u16,
    /// The server's id in connection ids, and for `portsPerBackend`. Its IPv4 and IPv6 address may share one. Pods
    /// use the annotation `ulb.dev/server-id`, or else their StatefulSet ordinal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>", range(min = 0, max = limits::SERVER_ID))]
    pub server_id: Option<u64>,
}

impl From<IpAddr> for StaticBackend {
    fn from(address: IpAddr) -> Self {
        Self { address, weight: default_weight(), server_id: None }
    }
}

pub(crate) const fn default_weight() -> u16 {
    1
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Algorithm {
    #[default]
    Maglev,
    RoundRobin,
    LeastAssociations,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReplyPath {
    #[default]
    Direct,
    ViaIngress,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Delivery {
    #[default]
    Stack,
    Redirect,
}

impl Delivery {
    pub fn is_stack(&self) -> bool {
        *self == Self::Stack
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ProxyProtocol {
    V2,
}

impl UdpBalancerSpec {
    pub fn announces(&self) -> bool {
        self.announce.as_ref().map_or(self.addresses.is_some(), |given| given.mode == AnnounceMode::Layer2)
    }
}
