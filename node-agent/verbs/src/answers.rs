//! What agents answer. It is also what `-o json` prints, so fields are only ever added, and states
//! and decisions are text, which an older client can still show.

mod rebalance;
mod routes;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::rebalance::{LevelledBackend, Rebalanced};
pub use self::routes::{BgpSession, MissingRoute, NodeRoutes};
use crate::HeldId;

/// One node's view of a balancer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// The balancer, as `namespace/name`.
    pub balancer: String,
    pub addresses: Vec<IpAddr>,
    /// Ports and ranges, such as `53` or `10000-20000`.
    pub ports: Vec<String>,
    pub settings: Settings,
    /// Only a single host has these. On a cluster they are the operator's.
    pub conditions: Vec<Condition>,
    pub host: HostStatus,
    pub backends: Vec<BackendStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// The value of the resource's `affinity.by`.
    pub affinity: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout_seconds: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebalance_clients_per_second: Option<u32>,
    /// The limits are for each node and family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub association_limit: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub new_clients_per_second_limit: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_packets_per_second_limit: Option<u32>,
    /// The Services between which new clients are split, if the balancer has such a list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<ServiceWeight>,
    /// The weight of a route's invalid references, whose new clients are dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped_weight: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ServiceWeight {
    /// `NAME`, or `NAMESPACE/NAME` outside the balancer's namespace.
    pub name: String,
    pub weight: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct HostStatus {
    pub programmed: bool,
    /// Why it is not programmed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Whether it takes clients' packets.
    pub ingress: bool,
    /// `home` if it makes associations, `standby` if it has copies of them, else `none`.
    pub role: String,
    /// The addresses for which it answers ARP and NDP.
    pub announces: Vec<IpAddr>,
    /// The addresses for which it has a route out, by BGP or in its kernel table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_routes: Vec<MissingRoute>,
    pub uplinks: Vec<UplinkStatus>,
    pub associations: u64,
    pub evicted: u64,
    /// Dropped packets by reason, without the reasons that have none.
    pub drops: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct UplinkStatus {
    pub name: String,
    pub xdp_mode: String,
    /// Why the mode is not native.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct BackendStatus {
    pub name: String,
    pub address: IpAddr,
    /// An outside server has no node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub state: String,
    /// `passing` or `failing`, where the balancer has a health check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<String>,
    pub weight: u16,
    /// Those of [`Settings::services`] that list it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_id: Option<u64>,
    /// The backend's part of its family's new clients, from 0 to 1.
    pub share: f64,
    pub associations: u64,
    pub packets_to: u64,
    pub packets_from: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Association {
    /// The port is 0 where affinity is by address.
    pub client: SocketAddr,
    pub backend: String,
    /// The VIP and port last used, unless the balancer no longer has them.
    pub vip: Option<SocketAddr>,
    pub idle_seconds: u32,
    pub established: bool,
    /// The address and port from which the backend sees the client, under `snat`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snat: Option<SocketAddr>,
    /// The connection ids that ulb has learned from the client, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub learned_ids: Vec<HeldId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub client: SocketAddr,
    pub to: SocketAddr,
    #[serde(flatten)]
    pub outcome: PacketVerdict,
    /// The backend's address and port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<SocketAddr>,
    /// The source that the backend sees under `snat`, if the client has one yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snat: Option<SocketAddr>,
    /// What chose the backend: `connection_id`, `learned_id`, `association` or `pick`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<String>,
    /// The server id in the packet's connection id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_id: Option<u64>,
    /// The node that the packet is passed on to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<String>,
    /// A sentence for each step.
    pub why: Vec<String>,
    /// Present if the question gave no port. `client` then has a port without an association, as an example.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub associations: Option<AddressAssociations>,
}

/// The associations of one address, on any port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct AddressAssociations {
    pub total: u64,
    /// Those that were used last, the latest first.
    pub latest: Vec<Association>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Event {
    /// When the agent read it, in milliseconds since 1970.
    pub unix_millis: u64,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    #[serde(flatten)]
    pub outcome: PacketVerdict,
}

/// What becomes of a packet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct PacketVerdict {
    /// Such as `forwarded`, `delivered`, `handed_off`, `passed_on`, `replied`, `untouched` or `dropped`.
    pub decision: String,
    /// Why it is dropped, as in the metrics.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Forgotten {
    pub forgotten: u64,
}

/// What became of a file's entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Imported {
    /// This includes the associations that were there already.
    pub imported: u64,
    pub has_another_backend: u64,
    pub unknown_backend: u64,
    pub no_room: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Finding {
    /// The name of a [`Check`].
    pub check: String,
    pub level: Level,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Level {
    #[serde(rename = "ok")]
    Ok,
    /// Some traffic may be lost or slow.
    #[serde(rename = "warning")]
    Warning,
    /// Traffic is lost, or ulb can't run.
    #[serde(rename = "fault")]
    Fault,
}

/// What `doctor` examines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
pub enum Check {
    #[strum(serialize = "kernel")]
    Kernel,
    #[strum(serialize = "bpffs")]
    Bpffs,
    #[strum(serialize = "agent")]
    Agent,
    #[strum(serialize = "next-hops")]
    NextHops,
    #[strum(serialize = "driver")]
    Driver,
    #[strum(serialize = "foreign-xdp")]
    ForeignXdp,
    #[strum(serialize = "foreign-tc")]
    ForeignTc,
    #[strum(serialize = "mtu")]
    Mtu,
    #[strum(serialize = "rp-filter")]
    RpFilter,
    #[strum(serialize = "ip-forwarding")]
    IpForwarding,
    #[strum(serialize = "forward-policy")]
    ForwardPolicy,
    #[strum(serialize = "masquerade")]
    Masquerade,
    #[strum(serialize = "conntrack")]
    Conntrack,
    #[strum(serialize = "table")]
    Table,
    #[strum(serialize = "connection-ids")]
    ConnectionIds,
    #[strum(serialize = "source-check")]
    SourceCheck,
    #[strum(serialize = "reply-source")]
    ReplySource,
    #[strum(serialize = "reply-route")]
    ReplyRoute,
    #[strum(serialize = "redirect")]
    Redirect,
    #[strum(serialize = "strict-arp")]
    StrictArp,
    #[strum(serialize = "bgp")]
    Bgp,
    #[strum(serialize = "bfd")]
    Bfd,
    #[strum(serialize = "routes")]
    Routes,
    #[strum(serialize = "peers")]
    Peers,
}

impl Check {
    pub fn ok(self, message: impl Into<String>) -> Finding {
        Finding { check: self.to_string(), level: Level::Ok, message: message.into(), remedy: None }
    }

    pub fn warning(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { level: Level::Warning, remedy: Some(remedy.into()), ..self.ok(message) }
    }

    pub fn fault(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { level: Level::Fault, ..self.warning(message, remedy) }
    }
}
