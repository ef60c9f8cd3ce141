//! The parts of the configs that say where routes go.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{BgpOptions, GatewayFamily};

/// The Secret into which the operator copies the peers' passwords, each under its peer's name. Agents may
/// read no Secret of a user's.
pub const PASSWORD_SECRET: &str = "ulb-bgp";

/// How each ingress node announces a host route for each of a balancer's addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Routing {
    Bgp(BgpOptions),
    Route,
}

/// An accepted `BgpPeer`, with its defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BgpPeerConfig {
    pub address: PeerAddress,
    pub asn: u32,
    pub local_asn: u32,
    /// `None` is every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<BTreeSet<String>>,
    /// Whether the sessions need a password from [`PASSWORD_SECRET`].
    #[serde(default)]
    pub has_password: bool,
    pub hold_time: Duration,
    /// Zero turns graceful restart off.
    pub restart_time: Duration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ebgp_multihop: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd: Option<BfdConfig>,
}

impl BgpPeerConfig {
    pub fn selects(&self, node: &str) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PeerAddress {
    Fixed(IpAddr),
    Gateway { family: Option<GatewayFamily> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BfdConfig {
    pub interval: Duration,
    pub multiplier: u8,
}
