//! One description of a router, for all daemons.

use std::net::IpAddr;

use ipnet::IpNet;

/// A router that waits for its neighbours to connect, takes all their routes, and originates none.
#[derive(Clone, Debug)]
pub struct RouterConfig {
    pub asn: u32,
    pub neighbors: Vec<Neighbor>,
}

impl RouterConfig {
    pub(super) const ROUTER_ID: &str = "203.0.113.254";

    pub fn new(asn: u32, neighbors: impl IntoIterator<Item = Neighbor>) -> Self {
        Self { asn, neighbors: neighbors.into_iter().collect() }
    }
}

#[derive(Clone, Debug)]
pub struct Neighbor {
    /// One address, or a range from which any host may connect.
    pub addresses: IpNet,
    pub asn: u32,
    /// For TCP MD5.
    pub password: Option<String>,
    /// How many hops away it may be.
    pub multihop: Option<u8>,
    /// The router's own address, which multihop BFD needs.
    pub local_address: Option<IpAddr>,
    /// The hold time that the router offers.
    pub hold_seconds: u16,
    /// At 100 ms, with a multiplier of 3.
    pub bfd: bool,
    pub graceful_restart: bool,
    pub families: Families,
    /// Takes IPv4 routes with IPv6 next hops (RFC 8950). GoBGP always does over IPv6.
    pub extended_next_hop: bool,
}

impl Neighbor {
    /// With both families and graceful restart.
    pub fn at(address: IpAddr, asn: u32) -> Self {
        Self::within(address.into(), asn)
    }

    pub fn within(addresses: IpNet, asn: u32) -> Self {
        Self {
            addresses,
            asn,
            password: None,
            multihop: None,
            local_address: None,
            hold_seconds: 90,
            bfd: false,
            graceful_restart: true,
            families: Families::Both,
            extended_next_hop: false,
        }
    }

    /// `None` for a range.
    pub(super) fn address(&self) -> Option<IpAddr> {
        (self.addresses.prefix_len() == self.addresses.max_prefix_len()).then(|| self.addresses.addr())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Families {
    Ipv4,
    Ipv6,
    Both,
}

impl Families {
    /// As all three daemons spell them.
    pub(super) fn names(self) -> &'static [&'static str] {
        match self {
            Self::Ipv4 => &["ipv4"],
            Self::Ipv6 => &["ipv6"],
            Self::Both => &["ipv4", "ipv6"],
        }
    }
}
