//! The fields that say who may create associations, how many, and how long they last.

use ipnet::IpNet;
use kube::core::Duration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{limits, schema};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Affinity {
    /// What identifies a client. With `Address`, all the ports of one address share a backend. With `None`, a
    /// backend is picked for each packet, and no association is kept.
    #[serde(default)]
    pub by: AffinityBy,
    /// How long a silent client keeps its backend, from `1s` to `8760h`. If unset, it keeps it until the
    /// table is full.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::idle_timeout)]
    pub idle_timeout: Option<Duration>,
    /// How long the clients of a pod that is gone wait for a pod with the same server id, up to `24h`. Their
    /// packets are dropped meanwhile. If unset or `0s`, they get a new backend at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::hold_for)]
    pub hold_for: Option<Duration>,
    /// Moves clients, the longest idle first, whenever a backend is over 10% off its share of the associations. A
    /// move ends a client's session, so this is for clients that don't mind. If unset, nobody is moved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebalance: Option<Rebalance>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rebalance {
    /// The most clients to move in a second, over all nodes and both families.
    #[schemars(with = "i32", range(min = 1, max = limits::MOVES_PER_SECOND))]
    pub clients_per_second: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AffinityBy {
    #[default]
    AddressAndPort,
    Address,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerInitiated {
    /// The clients to which a backend may speak first, as CIDR ranges. Pods and nodes never count. The
    /// packet must come from a balanced port, and leaves from the first address of its family.
    #[schemars(with = "Vec<String>", transform = schema::target_ranges)]
    pub to: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    /// Limits that apply on each node, to IPv4 and IPv6 separately.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_node: Option<NodeLimits>,
    /// Limits for each source: an IPv4 address, or an IPv6 /64. Each ingress node applies them by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_client: Option<ClientLimits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClientLimits {
    /// Above this rate, a source's packets are dropped. One second's worth may come at once.
    #[schemars(with = "i32", range(min = 1, max = limits::CLIENT_PACKETS_PER_SECOND))]
    pub packets_per_second: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NodeLimits {
    /// The most associations that the balancer may have. Other balancers can't evict them. If unset, it gets
    /// an equal share of the table, and may also use free room.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = limits::ASSOCIATIONS))]
    pub associations: Option<u32>,
    /// Above this rate, new clients' packets are dropped. If unset, there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = limits::NEW_CLIENTS_PER_SECOND))]
    pub new_clients_per_second: Option<u32>,
}
