//! The `UdpBalancer` resource. Field docs here are what `kubectl explain` and the manual show.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{UdpBalancerStatus, schema};

/// What to answer on, and where to send it.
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
    printcolumn(name = "Algorithm", type_ = "string", json_path = ".spec.algorithm", priority = "1"),
    printcolumn(name = "Affinity", type_ = "string", json_path = ".spec.affinity.by", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::spec_rules)]
pub struct UdpBalancerSpec {
    /// The IPv4 and IPv6 addresses (VIPs) to answer on. Clients need a route to them through a node.
    /// Set either this or `addressesFrom`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::addresses)]
    pub addresses: Option<Vec<IpAddr>>,
    /// Takes the addresses from elsewhere, and follows them as they change. Set exactly one field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses_from: Option<AddressesFrom>,
    /// The UDP ports to answer on. TCP and other ports pass untouched.
    #[schemars(transform = schema::ports)]
    pub ports: Vec<Port>,
    /// Where packets go. Set exactly one field.
    pub backends: Backends,
    /// Picks a backend for a new client. `Maglev` hashes the client, so that every node picks alike.
    /// `RoundRobin` takes the backends in turn.
    #[serde(default)]
    pub algorithm: Algorithm,
    /// How clients stay on their backends.
    #[serde(default)]
    pub affinity: Affinity,
    /// The clients to admit, as CIDR ranges. Others' packets are dropped. Unset admits everyone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<String>>", transform = schema::source_ranges)]
    pub source_ranges: Option<Vec<IpNet>>,
    /// The nodes that take clients' packets. Unset is every node that runs an agent. Backends may
    /// run on any node with an agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress_node_selector: Option<NodeSelector>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::addresses_from_rules)]
pub struct AddressesFrom {
    /// Each ingress node answers on its own addresses: the first of each family, internal before
    /// external.
    /// Write `nodes: {}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<FromNodes>,
    /// Answers on the addresses that MetalLB, kube-vip or a cloud gave to this Service of type
    /// `LoadBalancer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FromNodes {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServiceRef {
    /// The name of a Service in the balancer's namespace.
    #[schemars(transform = schema::dns_label)]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Port {
    /// A name for people to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::dns_label)]
    pub name: Option<String>,
    /// The port that clients send to.
    #[schemars(transform = schema::port)]
    pub port: u16,
    /// The Service's port, by name or number (not its `targetPort`), or the static backends' port.
    /// Unset is the same number as `port`.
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
    /// Servers outside the cluster. Their route to the clients must lead through the ingress node.
    #[serde(default, rename = "static", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::static_backends)]
    pub statics: Option<Vec<StaticBackend>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StaticBackend {
    /// The server's IPv4 or IPv6 address. It serves the clients of its own family.
    #[schemars(transform = schema::address)]
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Algorithm {
    #[default]
    Maglev,
    RoundRobin,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Affinity {
    /// What tells clients apart. With `Address`, all the ports of one address share a backend.
    #[serde(default)]
    pub by: AffinityBy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AffinityBy {
    #[default]
    AddressAndPort,
    Address,
}

/// A Kubernetes label selector. It is a type of our own so that a misspelt field is refused, where
/// it would otherwise select every node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct NodeSelector {
    /// Labels that a node must all have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that a node must all meet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = crate::limits::SELECTOR_EXPRESSIONS))]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = schema::requirement_rules)]
pub struct Requirement {
    /// The label's key.
    pub key: String,
    /// How the label relates to `values`.
    pub operator: Operator,
    /// Needed by `In` and `NotIn`, and refused with the others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl NodeSelector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| requirement.matches(labels))
    }
}

impl Requirement {
    fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&self.key);
        let listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}
