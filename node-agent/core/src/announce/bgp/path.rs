//! This host's end of a connection, and the router id and next hops that follow from it.

use std::hash::Hasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use siphasher::sip::SipHasher13;

use super::targets::{Endpoint, is_link_local};
use crate::family::Family;
use crate::network::Network;

/// What tells this host from others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub name: String,
    /// The node's IPv4 address, if it is a node and has one.
    pub address: Option<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The connection's own address.
    pub local: IpAddr,
    pub router_id: Ipv4Addr,
    /// `local`, or else an address of the same interface.
    pub ipv4: Option<Ipv4Addr>,
    /// Likewise. It is not link-local.
    pub ipv6: Option<Ipv6Addr>,
    /// Only if the router is on the same link (RFC 2545, section 3).
    pub link_local: Option<Ipv6Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextHop {
    V4(Ipv4Addr),
    V6 { global: Ipv6Addr, link_local: Option<Ipv6Addr> },
}

impl Path {
    pub fn new(local: IpAddr, router: Endpoint, identity: &Identity, network: &Network) -> Self {
        let link = router.link(network);
        let ifindex = link.or_else(|| network.addresses.get(&local).copied());
        let own = network.addresses.iter().filter(|(_, interface)| Some(**interface) == ifindex);
        let mut own: Vec<_> = own.map(|(address, _)| *address).filter(|it| is_routable(*it)).collect();
        // An address without a subnet may be another program's VIP, which the router can't reach.
        own.sort_by_key(|address| {
            let subnet = network.route(*address).filter(|(prefix, _)| *prefix != (*address).into());
            subnet.is_none_or(|(_, route)| route.gateway.is_some())
        });
        let candidates = || Some(local).filter(|it| !is_link_local(*it)).into_iter().chain(own.clone());
        let ipv4 = candidates().find_map(|it| if let IpAddr::V4(it) = it { Some(it) } else { None });
        let ipv6 = candidates().find_map(|it| if let IpAddr::V6(it) = it { Some(it) } else { None });
        let link_local = match local {
            IpAddr::V6(local) if local.is_unicast_link_local() => Some(local),
            _ => link.and_then(|ifindex| network.link_local(ifindex)),
        };
        let router_id = identity.address.or(ipv4).unwrap_or_else(|| hashed_id(&identity.name, local));
        Self { local, router_id, ipv4, ipv6, link_local }
    }

    /// `extended` says whether the router takes IPv6 next hops for IPv4 routes (RFC 8950).
    pub(super) fn next_hop(&self, family: Family, extended: bool) -> Option<NextHop> {
        if family == Family::V4 && !(extended && self.local.is_ipv6()) {
            return self.ipv4.map(NextHop::V4);
        }
        // The global field can't be left out. On a link that has no global address, routers take this.
        let global = self.ipv6.or(self.link_local.filter(|_| is_link_local(self.local)))?;
        Some(NextHop::V6 { global, link_local: self.link_local })
    }
}

fn is_routable(address: IpAddr) -> bool {
    let is_autoconfigured = matches!(address, IpAddr::V4(address) if address.is_link_local());
    !(address.is_loopback() || address.is_multicast() || is_link_local(address) || is_autoconfigured)
}

/// Some routers refuse an id that is no unicast address, so it lies between 1.0.0.0 and 127.0.0.0.
fn hashed_id(name: &str, local: IpAddr) -> Ipv4Addr {
    let mut hasher = SipHasher13::new();
    hasher.write(format!("{name} {local}").as_bytes());
    Ipv4Addr::from_bits((1 << 24) + (hasher.finish() % (126 << 24)) as u32)
}
