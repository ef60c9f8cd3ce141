//! How the network learns where a balancer's addresses are.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::Routing;
use crate::schema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = schema::announce_rules)]
pub struct Announce {
    /// With `Layer2`, one node answers ARP and NDP for each address that is no node's own. With `Bgp`, every
    /// ingress node announces a host route to its `BgpPeer`s. With `Route`, it puts that route into a kernel table,
    /// for its own routing daemon to export. With `None`, something else must bring the packets to an ingress node.
    pub mode: AnnounceMode,
    /// Under `Layer2`, announces a new address even if another host answers for it. Otherwise the address
    /// waits until that host lets go.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// Under `Bgp`, which peers get the routes, and with which attributes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bgp: Option<BgpOptions>,
}

impl Announce {
    pub const LAYER_2: Self = Self { mode: AnnounceMode::Layer2, force: false, bgp: None };

    pub fn routing(&self) -> Option<Routing> {
        match self.mode {
            AnnounceMode::Bgp => Some(Routing::Bgp(self.bgp.clone().unwrap_or_default())),
            AnnounceMode::Route => Some(Routing::Route),
            AnnounceMode::Layer2 | AnnounceMode::None => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AnnounceMode {
    Layer2,
    Bgp,
    Route,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BgpOptions {
    /// The names of the `BgpPeer`s that get the routes. If unset, all do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::peer_names)]
    pub peers: Option<Vec<String>>,
    /// Communities, as in `64512:100`, and large communities, as in `64512:1:2`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::communities)]
    pub communities: Vec<String>,
    /// Sent only to peers in the node's own AS. The default is 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>", range(min = 0, max = u32::MAX))]
    pub local_preference: Option<u32>,
}

/// An entry of [`BgpOptions::communities`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Community {
    /// RFC 1997.
    Standard(u16, u16),
    /// RFC 8092.
    Large(u32, u32, u32),
}

#[derive(Debug, PartialEq, Eq)]
pub struct NotACommunity;

impl fmt::Display for NotACommunity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "must be two numbers up to 65535, as in 64512:100, or three up to 4294967295, as in 64512:1:2",
        )
    }
}

impl FromStr for Community {
    type Err = NotACommunity;

    fn from_str(text: &str) -> Result<Self, NotACommunity> {
        fn number<T: FromStr>(digits: &str) -> Result<T, NotACommunity> {
            digits
                .parse()
                .ok()
                .filter(|_| digits.len() <= 10 && !digits.starts_with('+'))
                .ok_or(NotACommunity)
        }
        match text.split(':').collect::<Vec<_>>()[..] {
            [asn, value] => Ok(Self::Standard(number(asn)?, number(value)?)),
            [asn, first, second] => Ok(Self::Large(number(asn)?, number(first)?, number(second)?)),
            _ => Err(NotACommunity),
        }
    }
}
