//! The host's interfaces, routes and neighbours, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
pub use ulb_layout::Mac;
use ulb_layout::{Address, mix};

use crate::collections::diff;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// By interface index.
    pub links: BTreeMap<u32, Link>,
    /// The host's own addresses, and the interface of each.
    pub addresses: BTreeMap<IpAddr, u32>,
    /// The Services' addresses that kube-proxy's IPVS mode puts on every node. They are not the host's own.
    pub parked: BTreeSet<IpAddr>,
    /// The main table's best route for each prefix, by its first usable hop. `None` is a blackhole or the like.
    pub routes: BTreeMap<IpNet, Option<Route>>,
    /// All usable hops of those `routes` that have several.
    pub multipath: BTreeMap<IpNet, Vec<Route>>,
    /// The interface and gateway of all default routes, the best or not: packets may arrive from each.
    pub outward: BTreeSet<(u32, Option<IpAddr>)>,
    /// The segments that are out of reach because their interface has no carrier.
    pub linkless: BTreeMap<IpNet, u32>,
    /// The neighbours whose MAC address is known.
    pub neighbours: BTreeMap<(u32, IpAddr), Mac>,
    /// The host's end of the veth behind which each address lies. Only the planner's copy has these.
    pub veths: BTreeMap<IpAddr, u32>,
    /// Only the planner's copy has these, and only for the pods of balancers that redirect.
    pub claims: BTreeMap<crate::presence::PodHash, VethClaim>,
}

/// What has become of the veth that a pod had when it was first seen ready. See [`crate::pod_veths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VethClaim {
    Own(Peer),
    /// The pod has probably ended, so its packets are dropped.
    Lost,
    /// The pod is still listed as ready, behind another veth.
    Replaced,
    NoVeth,
}

/// The pod's end of a veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The index of the host's end.
    pub veth: u32,
    pub mac: Mac,
    pub mtu: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// As `ip -d link` names it: `veth`, `bridge`, `bond`. `None` for hardware.
    pub kind: Option<String>,
    /// `None` if it is not Ethernet.
    pub mac: Option<Mac>,
    pub mtu: u32,
    /// Up, with a carrier.
    pub up: bool,
    /// The bridge or bond that it is a port of.
    pub master: Option<u32>,
    /// The interface that it is a VLAN of.
    pub vlan_of: Option<u32>,
    /// The id of the XDP program on it, whoever's.
    pub xdp_program: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub ifindex: u32,
    pub gateway: Option<IpAddr>,
    pub mtu: Option<u32>,
}

/// How a packet for some address leaves this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub ifindex: u32,
    /// The gateway, or else the address itself.
    pub neighbour: IpAddr,
    pub mtu: u32,
    /// The neighbour's and our own, once both are known.
    pub macs: Option<(Mac, Mac)>,
}

impl NextHop {
    /// One of a route's hops, by a rendezvous hash of `key`, so that the loss of a hop moves only its own
    /// keys. A hop whose neighbour does not answer is chosen last.
    pub(crate) fn choose(hops: impl Iterator<Item = Self>, key: IpAddr) -> Option<Self> {
        let fold = |seed, address| Address::from(address).0.iter().fold(seed, |hash, word| mix(hash ^ word));
        hops.max_by_key(|hop| (hop.macs.is_some(), fold(fold(hop.ifindex.into(), hop.neighbour), key)))
    }
}

pub(crate) fn is_routable(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => !v4.is_loopback() && !v4.is_link_local(),
        IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local() && !v6.is_multicast(),
    }
}

impl Network {
    /// Whether the host's addresses differ in one that is routable or `is_used`. Each pod's veth brings a link-local one.
    pub fn has_other_addresses_than(&self, old: &Self, is_used: impl Fn(IpAddr) -> bool) -> bool {
        diff(&old.addresses, &self.addresses, PartialEq::eq).any(|it| is_routable(it.key) || is_used(*it.key))
    }

    /// The longest prefix that holds `address`, and its route.
    pub fn route(&self, address: IpAddr) -> Option<(IpNet, Route)> {
        let mut longest = IpNet::from(address);
        loop {
            let (prefix, route) = self.routes.range(..=longest).next_back()?;
            if prefix.contains(&address) {
                return Some((*prefix, (*route)?));
            }
            // A prefix that sorts before this one and holds the address holds this one too.
            let common = match (prefix.addr(), address) {
                (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                _ => return None,
            };
            longest =
                IpNet::new(address, longest.prefix_len().checked_sub(1)?.min(common as u8)).ok()?.trunc();
        }
    }

    /// The interface on whose link `address` lies, with no gateway between. To the kernel, a gateway that
    /// is the host's own address is none. Cilium routes to its pods in that way.
    pub fn on_link(&self, address: IpAddr) -> Option<u32> {
        let (_, route) = self.route(address)?;
        route.gateway.is_none_or(|gateway| self.addresses.contains_key(&gateway)).then_some(route.ifindex)
    }

    /// Whether the interface that has this address of the host's is down.
    pub fn is_cut_off(&self, own: IpAddr) -> bool {
        self.addresses.get(&own).and_then(|ifindex| self.links.get(ifindex)).is_some_and(|link| !link.up)
    }

    pub fn link_local(&self, ifindex: u32) -> Option<Ipv6Addr> {
        self.addresses.iter().find_map(|(address, interface)| match address {
            IpAddr::V6(v6) if *interface == ifindex && v6.is_unicast_link_local() => Some(*v6),
            _ => None,
        })
    }

    pub fn is_bridge(&self, ifindex: u32) -> bool {
        self.links.get(&ifindex).is_some_and(|link| link.kind.as_deref() == Some("bridge"))
    }

    /// Each usable hop of the route for exactly this prefix.
    pub fn paths(&self, prefix: IpNet) -> &[Route] {
        let only = || self.routes.get(&prefix).map_or(&[][..], Option::as_slice);
        self.multipath.get(&prefix).map_or_else(only, Vec::as_slice)
    }

    /// Each usable hop of the route to `address`.
    pub fn paths_to(&self, address: IpAddr) -> &[Route] {
        self.route(address).map_or(&[], |(prefix, _)| self.paths(prefix))
    }

    pub fn next_hops(&self, address: IpAddr) -> impl Iterator<Item = NextHop> {
        self.paths_to(address).iter().filter_map(move |path| self.hop_by(*path, address))
    }

    pub fn next_hop(&self, address: IpAddr) -> Option<NextHop> {
        NextHop::choose(self.next_hops(address), address)
    }

    /// Each with its interface. One that several routes use comes several times.
    pub fn gateways(&self) -> impl Iterator<Item = (u32, IpAddr)> {
        let paths = self.routes.values().flatten().chain(self.multipath.values().flatten());
        paths.filter_map(|route| Some((route.ifindex, route.gateway?)))
    }

    pub fn is_gateway(&self, address: IpAddr) -> bool {
        self.gateways().any(|(_, gateway)| gateway == address)
            || self.outward.iter().any(|(_, gateway)| *gateway == Some(address))
    }

    pub(crate) fn hop_by(&self, route: Route, destination: IpAddr) -> Option<NextHop> {
        let (link, neighbour) = (self.links.get(&route.ifindex)?, route.gateway.unwrap_or(destination));
        Some(NextHop {
            ifindex: route.ifindex,
            neighbour,
            mtu: route.mtu.map_or(link.mtu, |mtu| mtu.min(link.mtu)),
            macs: self.neighbours.get(&(route.ifindex, neighbour)).copied().zip(link.mac),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_is_that_of_the_longest_prefix_among_nested_and_unrelated_ones() {
        let address = |seed: u64| match (mix(seed) as u8, seed % 2) {
            (high, 0) => IpAddr::from([high, 0, 0, 1]),
            (high, _) => IpAddr::from([u16::from(high) << 8, 0, 0, 0, 0, 0, 0, 1]),
        };
        let prefix = |seed| IpNet::new(address(seed), (mix(seed + 1000) % 9) as u8).unwrap().trunc();
        for count in [0, 3, 10, 60] {
            let route = Some(Route { ifindex: 2, gateway: None, mtu: None });
            let routes = (0..count).map(|seed| (prefix(seed), route)).chain([(address(100).into(), route)]);
            let network = Network { routes: routes.collect(), ..Network::default() };
            for wanted in (0..200).map(address) {
                let longest =
                    network.routes.keys().filter(|it| it.contains(&wanted)).max_by_key(|it| it.prefix_len());
                assert_eq!(network.route(wanted).map(|(prefix, _)| prefix).as_ref(), longest);
            }
        }
    }
}
