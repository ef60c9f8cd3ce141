//! What the operator says about a balancer.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the operator last saw. Only it writes here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UdpBalancerStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Accepted`, `BackendsAvailable`, `Programmed` and `Ready`, and with a health check `BackendsHealthy`.
    /// `NodesFit` appears while a node's settings may lose packets.
    /// `RepliesTranslated` appears while a pod's replies leave from no VIP.
    /// `ConnectionIdsSpread` appears while all clients' connection ids name one backend.
    /// `AddressesUnique` appears while another host answers for an announced address.
    /// `AddressesAssigned` appears once a pool has given it an address, and `AddressesInPool` while no pool has that.
    /// `PortsAssigned` appears while a backend gets no block of a range with `portsPerBackend`.
    /// `TcpServed` appears while nothing serves its Service's TCP port of the same number.
    /// `PeersFound` appears while `announce.bgp.peers` names a `BgpPeer` that does not run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The addresses that the balancer answers on. While a new spec is refused, they are those of
    /// the last accepted one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// Counts of backends. A pod with two addresses counts once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backends: Option<BackendCounts>,
    /// Counts of the Ready nodes that should run an agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<NodeCounts>,
    /// The node that answers ARP and NDP for the addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announcing_node: Option<String>,
    /// Under `Bgp` and `Route`, how many nodes have a route out for the addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>")]
    pub routing_nodes: Option<u32>,
    /// The number that names the balancer in hand-offs between nodes: their VXLAN network identifier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>")]
    pub vni: Option<u32>,
    /// The generation that last changed `affinity.by`, and so ended all earlier associations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity_generation: Option<i64>,
    /// The columns of `kubectl get`. They are for people: programs should read the other fields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackendCounts {
    /// The backends that take new clients.
    #[schemars(with = "i32")]
    pub ready: u32,
    /// The backends in any state.
    #[schemars(with = "i32")]
    pub total: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeCounts {
    /// The nodes that have programmed the current config.
    #[schemars(with = "i32")]
    pub programmed: u32,
    /// All such nodes.
    #[schemars(with = "i32")]
    pub total: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// The first few addresses.
    pub addresses: String,
    /// The first few ports.
    pub ports: String,
    /// Ready backends, of all.
    pub backends: String,
    /// Programmed nodes, of all.
    pub nodes: String,
}

/// The types of a balancer's conditions.
pub mod condition {
    /// The spec is valid, allowed, and in conflict with no other.
    pub const ACCEPTED: &str = "Accepted";
    /// The balancer has an address of each family that it asks a pool for. It has this only once it holds one.
    pub const ADDRESSES_ASSIGNED: &str = "AddressesAssigned";
    /// A pool still offers the addresses that the balancer holds. It has this only while it is false.
    pub const ADDRESSES_IN_POOL: &str = "AddressesInPool";
    /// No other host answers for an announced address. A balancer has this only while it is false.
    pub const ADDRESSES_UNIQUE: &str = "AddressesUnique";
    /// Every port, and every family that has an address, has a backend.
    pub const BACKENDS_AVAILABLE: &str = "BackendsAvailable";
    /// No backend fails its health check. Only a balancer with one has this.
    pub const BACKENDS_HEALTHY: &str = "BackendsHealthy";
    /// Clients' connection ids name more than one backend. A balancer has this only while it is false.
    pub const CONNECTION_IDS_SPREAD: &str = "ConnectionIdsSpread";
    /// No node's settings may lose packets for pods. A balancer has this only while it is false.
    pub const NODES_FIT: &str = "NodesFit";
    /// Every `BgpPeer` that the balancer names runs. A balancer has this only while it is false.
    pub const PEERS_FOUND: &str = "PeersFound";
    /// Every backend has its block of each range with `portsPerBackend`. A balancer has this only while it is false.
    pub const PORTS_ASSIGNED: &str = "PortsAssigned";
    /// No pod's replies leave from another address than the VIP. A balancer has this only while it is false.
    pub const REPLIES_TRANSLATED: &str = "RepliesTranslated";
    /// Every Ready node that should run an agent has programmed this generation.
    pub const PROGRAMMED: &str = "Programmed";
    /// Clients are served by this generation.
    pub const READY: &str = "Ready";
    /// The Service's TCP port that has the number of a balanced one is served too. A balancer has this only while
    /// it is false.
    pub const TCP_SERVED: &str = "TcpServed";

    pub const ALL: [&str; 14] = [
        ACCEPTED,
        ADDRESSES_ASSIGNED,
        ADDRESSES_IN_POOL,
        ADDRESSES_UNIQUE,
        BACKENDS_AVAILABLE,
        BACKENDS_HEALTHY,
        CONNECTION_IDS_SPREAD,
        NODES_FIT,
        PEERS_FOUND,
        PORTS_ASSIGNED,
        PROGRAMMED,
        READY,
        REPLIES_TRANSLATED,
        TCP_SERVED,
    ];
}
