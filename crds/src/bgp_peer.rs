//! The `BgpPeer` resource. Field docs here are what `kubectl explain` and the manual show.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

mod status;

use std::net::IpAddr;
use std::time::Duration;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::status::{BgpPeerStatus, BgpPeerSummary, BgpSession, BgpSessionState, SessionCounts};
use crate::config::{BfdConfig, BgpPeerConfig, PeerAddress};
use crate::{NodeSelector, limits, schema};

/// The router, and how the nodes talk to it.
#[derive(CustomResource, Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "ulb.dev",
    version = "v1alpha1",
    kind = "BgpPeer",
    shortname = "ulbpeer",
    status = "BgpPeerStatus",
    doc = "A router to which the nodes announce addresses.",
    printcolumn(name = "Address", type_ = "string", json_path = ".status.summary.address"),
    printcolumn(name = "ASN", type_ = "integer", json_path = ".spec.asn"),
    printcolumn(name = "Local-ASN", type_ = "integer", json_path = ".spec.localAsn"),
    printcolumn(name = "Sessions", type_ = "string", json_path = ".status.summary.sessions"),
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
    printcolumn(name = "BFD", type_ = "string", json_path = ".spec.bfd.interval", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::bgp_peer_rules)]
pub struct BgpPeerSpec {
    /// The router's address. Give this or `gateway`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", transform = schema::address)]
    pub address: Option<IpAddr>,
    /// Each node talks to its own default gateway, or to each of them if its default route has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<DefaultGateway>,
    /// The router's AS number.
    #[schemars(with = "i64", transform = schema::asn)]
    pub asn: u32,
    /// The nodes' AS number. If it is the same as `asn`, the sessions are iBGP.
    #[schemars(with = "i64", transform = schema::asn)]
    pub local_asn: u32,
    /// The nodes that talk to this router. If unset, every node that runs an agent does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<NodeSelector>,
    /// A Secret in ulb's namespace, whose key `password` holds the TCP MD5 password, of 1 to 80 bytes. A newline at
    /// its end is dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_secret: Option<SecretRef>,
    /// How long either side waits for a message before it ends the session, from `3s` to `1h`. The router may
    /// ask for less.
    #[serde(default = "default_hold_time")]
    #[schemars(transform = schema::hold_time)]
    pub hold_time: kube::core::Duration,
    /// How long the router keeps a node's routes while its agent restarts, up to `1h`. `0s` turns graceful
    /// restart off.
    #[serde(default = "default_restart_time")]
    #[schemars(transform = schema::restart_time)]
    pub restart_time: kube::core::Duration,
    /// How many hops away a router in another AS may be. If unset, it must be on the node's own link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = u8::MAX))]
    pub ebgp_multihop: Option<u8>,
    /// Runs BFD beside each session, so that the router notices a dead node in a fraction of a second.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd: Option<Bfd>,
}

fn default_hold_time() -> kube::core::Duration {
    Duration::from_secs(9).into()
}

fn default_restart_time() -> kube::core::Duration {
    Duration::from_secs(30).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DefaultGateway {
    /// Which default route to follow. If unset, the IPv4 one, or on a node without any the IPv6 one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<GatewayFamily>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GatewayFamily {
    IPv4,
    IPv6,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(transform = schema::secret_name)]
    pub name: String,
}

impl SecretRef {
    /// The Secret's key that holds the password.
    pub const KEY: &str = "password";

    /// The password in that key's value, or what is wrong with it. The line ending that an editor or `echo` leaves
    /// in a file is dropped, since no router's command line could give it.
    pub fn password(value: &[u8]) -> Result<&[u8], String> {
        let password = value.strip_suffix(b"\r\n").or(value.strip_suffix(b"\n")).unwrap_or(value);
        match password.len() {
            0 => Err("is empty".into()),
            1..=limits::PASSWORD_LENGTH => Ok(password),
            _ => Err(format!("is longer than the {} bytes that TCP MD5 allows", limits::PASSWORD_LENGTH)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bfd {
    /// The time between packets, from `50ms` to `10s`. The router may ask for more.
    #[serde(default = "default_interval")]
    #[schemars(transform = schema::bfd_interval)]
    pub interval: kube::core::Duration,
    /// How many packets in a row the router may miss.
    #[serde(default = "default_multiplier")]
    #[schemars(with = "i32", range(min = 1, max = u8::MAX))]
    pub multiplier: u8,
}

fn default_interval() -> kube::core::Duration {
    Duration::from_millis(100).into()
}

const fn default_multiplier() -> u8 {
    3
}

impl BgpPeerSpec {
    /// All that a valid spec says by itself. The operator fills in the nodes.
    pub fn config(&self) -> BgpPeerConfig {
        let gateway = PeerAddress::Gateway { family: self.gateway.and_then(|gateway| gateway.family) };
        BgpPeerConfig {
            address: self.address.map_or(gateway, PeerAddress::Fixed),
            asn: self.asn,
            local_asn: self.local_asn,
            nodes: None,
            has_password: self.password_secret.is_some(),
            hold_time: self.hold_time.into(),
            restart_time: self.restart_time.into(),
            ebgp_multihop: self.ebgp_multihop,
            bfd: self.bfd.map(|bfd| BfdConfig { interval: bfd.interval.into(), multiplier: bfd.multiplier }),
        }
    }
}
