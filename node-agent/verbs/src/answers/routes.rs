//! BGP sessions and host routes.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The host routes that one node announces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct NodeRoutes {
    pub sessions: Vec<BgpSession>,
    /// The table in which the node's own routing daemon finds the routes of mode `Route`.
    pub kernel_table: u32,
    pub kernel_routes: Vec<IpAddr>,
    /// Why the last change of that table failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel_problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct BgpSession {
    /// The `BgpPeer`'s name.
    pub peer: String,
    /// The router's. It is absent if the node has no default gateway to talk to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The interface of a link-local address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// `Established` or `Down`.
    pub state: String,
    /// When it entered that state, in milliseconds since 1970.
    pub since_unix_millis: u64,
    /// How long ago that was, by the node's clock.
    pub age_seconds: u32,
    /// Since the agent started.
    pub times_established: u64,
    /// `AdminDown`, `Down`, `Init` or `Up`, where the peer has BFD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd: Option<String>,
    /// What is wrong, with the remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The addresses whose routes have been sent.
    pub routes: Vec<IpAddr>,
}

/// A VIP for which an ingress node has no route out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct MissingRoute {
    pub address: IpAddr,
    pub why: String,
}
