//! What an agent tells the operator: an annotation on a Lease of its own, written on change only.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

pub const VERSION: u32 = 1;
/// Marks the Leases that are reports, with the value `true`.
pub const LABEL: &str = "ulb.dev/report";
/// Holds the JSON of a [`NodeReport`].
pub const ANNOTATION: &str = "ulb.dev/report";

pub fn lease_name(node: &str) -> String {
    format!("ulb-agent-{node}")
}

/// A digest that identifies a pair of hand-off keys without revealing either.
pub fn keys_digest(current: [u8; 16], other: Option<[u8; 16]>) -> String {
    let name = |key| format!("{:016x}", SipHasher13::new_with_key(&key).hash(ANNOTATION.as_bytes()));
    std::iter::once(current).chain(other).map(name).collect::<Vec<_>>().join("+")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub version: u32,
    pub node: String,
    pub uplinks: Vec<UplinkReport>,
    /// The names of the [`Feature`](crate::config::Feature)s that the agent supports.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub features: BTreeSet<String>,
    /// Why the node as a whole does not forward, if so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The [`keys_digest`] of the hand-off keys in the maps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<String>,
    /// The revision in the maps, by VNI, which keeps thousands of balancers within an annotation.
    pub programmed: BTreeMap<u32, String>,
    /// Why a balancer is not programmed, by VNI.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failed: BTreeMap<u32, String>,
    /// What may lose packets on their way to this node's pods, by the name of `doctor`'s check.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub obstacles: BTreeMap<String, String>,
    /// What may lose the packets of only some balancers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub balancer_obstacles: Vec<BalancerObstacle>,
    /// The Ethernet segments that the node is on, each with whether its default route leads elsewhere. `None`
    /// if they are not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segments: Option<BTreeMap<IpNet, bool>>,
    /// The VNIs of the balancers whose addresses the node announces.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub announcing: BTreeSet<u32>,
    /// The VNIs of the balancers for whose addresses the node has routes out, by BGP or in its kernel table. An
    /// address whose family has no backend needs none.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub routed: BTreeSet<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bgp_sessions: Vec<BgpSessionReport>,
    /// By VNI, an address that this node announces or holds back, and that another host answers for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub conflicts: BTreeMap<u32, AddressConflict>,
    /// By VNI, this node's pods that fail their health check.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failing_pods: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// By VNI, the outside servers that fail this node's probes. With no entry, the last result holds.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failing_servers: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// By VNI, this node's pods that have said "port unreachable" since they stopped being ready.
    #[serde(default, rename = "refusing", skip_serializing_if = "BTreeMap::is_empty")]
    pub port_unreachable: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// By VNI, this node's pods whose replies have lately left from no VIP.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub untranslated: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// By VNI, the one backend that the connection ids of this node's clients name, whichever they began with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sole_named: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// The UIDs of this node's pods that serve, although the control plane has marked them unready.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub vouched_pods: BTreeSet<String>,
    /// The nodes that answer no other. `None` if this node can't tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub silent_nodes: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BalancerObstacle {
    /// The name of `doctor`'s check.
    pub check: String,
    /// The cause and the remedy.
    pub message: String,
    pub vnis: BTreeSet<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressConflict {
    pub address: IpAddr,
    /// The other host's.
    pub mac: String,
    /// False if the node waits for the other host to let go.
    pub announced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BgpSessionReport {
    /// The `BgpPeer`'s name.
    pub peer: String,
    /// `None` if the node has no default gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    pub established: bool,
    /// When `established` last changed.
    pub since: Time,
    /// Why the session is down or holds routes back, with the remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// How many routes have been sent.
    pub routes: u32,
    /// The first few of their addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_routes: Vec<IpAddr>,
    /// `AdminDown`, `Down`, `Init` or `Up`. `None` without BFD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UplinkReport {
    pub name: String,
    /// `native`, `generic` or `off`.
    pub xdp_mode: String,
    /// Why the mode is not native.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}
