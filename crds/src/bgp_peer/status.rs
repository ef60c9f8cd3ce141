//! What the operator says about a `BgpPeer`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits;

/// What the operator last saw. Only it writes here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BgpPeerStatus {
    /// `Accepted`, and `Ready` for whether every session is established and sends its routes. While a new spec
    /// or password is refused, the last accepted one stays in use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Counts of the sessions of the selected nodes that are Ready and should run an agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_counts: Option<SessionCounts>,
    /// Those sessions. The ones that are down come first, since a large cluster's don't all fit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::LISTED_SESSIONS))]
    pub sessions: Vec<BgpSession>,
    /// The columns of `kubectl get`. They are for people: programs should read the other fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<BgpPeerSummary>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SessionCounts {
    /// The sessions that are established.
    #[schemars(with = "i32")]
    pub established: u32,
    /// The sessions in any state.
    #[schemars(with = "i32")]
    pub total: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BgpSession {
    /// The node's name.
    pub node: String,
    /// The router's address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// It is `Unknown` while the node's agent has not reported the session, or the node answers no other.
    pub state: BgpSessionState,
    /// When the session came up or went down, or when it was first tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// The state of BFD: `AdminDown`, `Down`, `Init` or `Up`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd: Option<String>,
    /// How many addresses the node announces to the router.
    #[schemars(with = "i32")]
    pub routes: u32,
    /// The first few of those addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_routes: Vec<String>,
    /// Why the session is down or holds routes back, with the remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum BgpSessionState {
    Down,
    Unknown,
    Established,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BgpPeerSummary {
    /// The router's address, or the word `gateway`.
    pub address: String,
    /// Established sessions, of all.
    pub sessions: String,
}
