//! Where a balancer's routes go, and the routers that this host talks to.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::family::Family;

/// How each ingress node announces a host route for each of a balancer's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Routing {
    Bgp {
        /// `None` is all peers.
        peers: Option<BTreeSet<String>>,
        attributes: PathAttributes,
    },
    /// In a kernel table, for the host's own routing daemon.
    Kernel,
}

/// The addresses for which this host may draw packets by a route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routable {
    pub addresses: BTreeSet<IpAddr>,
    /// Whether every routed balancer has been tried, and has caught up. Once true, it stays true.
    pub is_complete: bool,
}

/// The attributes of a BGP route that a user can set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathAttributes {
    pub communities: BTreeSet<(u16, u16)>,
    pub large_communities: BTreeSet<(u32, u32, u32)>,
    pub local_preference: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BgpPeer {
    pub address: PeerAddress,
    pub asn: u32,
    pub local_asn: u32,
    pub password: Option<Password>,
    pub hold_time: Duration,
    /// Zero turns graceful restart off.
    pub restart_time: Duration,
    pub ebgp_multihop: Option<u8>,
    pub bfd: Option<BfdTimers>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAddress {
    Fixed(IpAddr),
    /// Each gateway of this family's default route. `None` is IPv4, or IPv6 on a host without an IPv4 one.
    Gateway(Option<Family>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BfdTimers {
    pub interval: Duration,
    pub multiplier: u8,
}

/// A TCP MD5 key.
#[derive(Clone, PartialEq, Eq)]
pub struct Password(pub Vec<u8>);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}
