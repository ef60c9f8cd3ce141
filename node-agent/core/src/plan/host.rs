//! The entries that describe the host and its cluster rather than a balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use ulb_layout::{Address, HandOffSettings, HomeFlags, HomeSet, Hop, NodeRoute, Port, Prefix, Vip, VipFlags};

use crate::desired::{self, Cluster};
use crate::family::Family;
use crate::network::{Mac, Network, NextHop, Route};
use crate::portable::seed_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HandOffDevice {
    pub ifindex: u32,
    pub port: u16,
}

pub(super) fn prefix(scope: u32, range: IpNet) -> Prefix {
    Prefix::new(scope, range.network().into(), range.addr().is_ipv4(), range.prefix_len())
}

pub(super) fn hop(next: Option<NextHop>, network: &Network) -> Hop {
    let Some(next) = next else { return Hop::NO_ROUTE };
    let mtu = u16::try_from(next.mtu).unwrap_or(u16::MAX);
    match next.macs {
        Some((neighbour, own)) => Hop::resolved(next.ifindex, mtu, own, neighbour),
        None => Hop::unresolved(next.ifindex, mtu, own_mac(next.ifindex, network)),
    }
}

pub(super) fn own_mac(ifindex: u32, network: &Network) -> Mac {
    network.links.get(&ifindex).and_then(|link| link.mac).unwrap_or_default()
}

/// `None` where this node is the only home.
pub(super) fn homes(homes: &desired::Homes, cluster: &Cluster) -> Option<Box<HomeSet>> {
    let address = |node: &String| match *node == cluster.this_node {
        true => Some(Address::default()),
        false => hand_off_address(cluster, node).map(Address::from),
    };
    let mut entry = Box::<HomeSet>::default();
    let known = homes.nodes.iter().filter_map(|node| Some((address(node)?, seed_of(node))));
    for ((node, seed), home) in entry.nodes.iter_mut().zip(&mut entry.seeds).zip(known) {
        (*node, *seed) = home;
    }
    entry.flags =
        flags([(homes.has_copies, HomeFlags::HAS_COPIES), (homes.announcing, HomeFlags::ANNOUNCING)]);
    (entry.seeds[0] != 0).then_some(entry)
}

/// The union of the flags whose condition holds.
pub(super) fn flags<T: FromIterator<T>, const N: usize>(flags: [(bool, T); N]) -> T {
    flags.into_iter().filter(|(set, _)| *set).map(|(_, flag)| flag).collect()
}

/// One of the host's own addresses gets no flags, because the kernel answers for it.
pub(super) fn vip(address: IpAddr, roles: VipFlags, network: &Network) -> Vip {
    if network.addresses.contains_key(&address) {
        return Vip::default();
    }
    let on_link = network.on_link(address);
    let announced = roles.intersects(VipFlags::ANNOUNCED | VipFlags::ROUTED);
    let flags = roles | flags([(would_loop(address, announced, network), VipFlags::WOULD_LOOP)]);
    Vip { ifindex: on_link.unwrap_or(0), flags, yielded_at: 0 }
}

/// Whether a packet for the address would come back if this host routed it on. A default gateway would
/// send it back. If this host announces the address, every next hop would, unless a host route leads
/// to a machine that shares the address.
fn would_loop(address: IpAddr, announced: bool, network: &Network) -> bool {
    let Some((prefix, Route { gateway: Some(_), .. })) = network.route(address) else { return announced };
    let is_default = |next| network.outward.iter().any(|(_, gateway)| *gateway == Some(next));
    network.paths(prefix).iter().filter_map(|path| path.gateway).any(is_default)
        || announced && prefix != address.into()
}

pub(super) fn cluster_ranges(cluster: Option<&Cluster>) -> BTreeSet<Prefix> {
    cluster
        .iter()
        .flat_map(|cluster| &cluster.inside)
        .map(|range| prefix(Prefix::CLUSTER_SCOPE, *range))
        .collect()
}

fn preferred_address(cluster: &Cluster, node: &str, family: Family) -> Option<IpAddr> {
    cluster.nodes.get(node)?.iter().copied().find(|address| Family::of(*address) == family)
}

/// IPv4 if both nodes have it: its header is smaller, and any hop can fragment it.
pub fn hand_off_address(cluster: &Cluster, node: &str) -> Option<IpAddr> {
    Family::BOTH.into_iter().find_map(|family| {
        preferred_address(cluster, &cluster.this_node, family).and(preferred_address(cluster, node, family))
    })
}

/// By node: where its hand-offs go, and the next hops on the way there. Many backends share each.
#[derive(Default, PartialEq)]
pub(super) struct NodeHops(BTreeMap<String, (IpAddr, Vec<(NextHop, Hop)>)>);

impl NodeHops {
    pub fn new(cluster: Option<&Cluster>, network: &Network) -> Self {
        let of_node = |node: &String| {
            let address = hand_off_address(cluster?, node)?;
            let hops = network.next_hops(address).map(|next| (next, hop(Some(next), network)));
            Some((node.clone(), (address, hops.collect())))
        };
        Self(cluster.iter().flat_map(|cluster| cluster.nodes.keys()).filter_map(of_node).collect())
    }

    pub fn toward(&self, node: &str, backend: IpAddr) -> Option<(Address, Hop)> {
        let (address, hops) = self.0.get(node)?;
        let chosen = NextHop::choose(hops.iter().map(|(next, _)| *next), backend);
        let hop = hops.iter().find(|(next, _)| Some(*next) == chosen).map_or(Hop::NO_ROUTE, |(_, hop)| *hop);
        Some(((*address).into(), hop))
    }
}

pub(super) fn hand_off_settings(cluster: &Cluster, device: HandOffDevice) -> HandOffSettings {
    let own = |family| {
        preferred_address(cluster, &cluster.this_node, family).map_or(Address::default(), Into::into)
    };
    let keys = cluster.keys;
    HandOffSettings {
        keys: [keys.current, keys.other.unwrap_or(keys.current)].map(bytemuck::cast),
        address_v4: own(Family::V4),
        address_v6: own(Family::V6),
        ifindex: device.ifindex,
        port: Port::new(device.port),
        reserved: 0,
    }
}

/// The nodes' addresses, and all of the host's own.
pub(super) fn nodes(cluster: Option<&Cluster>, network: &Network) -> BTreeMap<Address, NodeRoute> {
    let own = network.addresses.iter().map(|(&address, &ifindex)| (address.into(), NodeRoute::own(ifindex)));
    let nodes = cluster.into_iter().flat_map(|cluster| {
        cluster.nodes.iter().flat_map(|(name, addresses)| {
            addresses.iter().map(|address| (*name == cluster.this_node, *address))
        })
    });
    let peer = |(is_own, address): (bool, IpAddr)| {
        let next = network.next_hop(address).filter(|_| !is_own);
        (
            address.into(),
            next.map_or(NodeRoute::NONE, |next| NodeRoute { ifindex: next.ifindex, mtu: next.mtu }),
        )
    };
    nodes.map(peer).chain(own).collect()
}

/// The routes, with a host route for each known neighbour so that one lookup gives the whole hop.
pub(super) fn routes(network: &Network) -> BTreeMap<Prefix, Hop> {
    let key = |range: IpNet| prefix(Prefix::route_scope(range.addr().is_ipv4()), range);
    let routes = network.routes.keys().map(|range| {
        let hops = network.paths(*range).iter().filter_map(|path| {
            let next = network.hop_by(*path, range.addr())?;
            Some(NextHop { macs: next.macs.filter(|_| path.gateway.is_some()), ..next })
        });
        (key(*range), hop(NextHop::choose(hops, range.addr()), network))
    });
    let neighbours = network.neighbours.keys().filter_map(|(_, address)| {
        let next = network.next_hop(*address).filter(|next| next.neighbour == *address)?;
        Some((key((*address).into()), hop(Some(next), network)))
    });
    let own = network.addresses.keys().map(|address| (key((*address).into()), Hop::NO_ROUTE));
    routes.chain(neighbours).chain(own).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vip_would_loop_by_any_default_gateway_and_not_by_another_host() {
        let [vip, best, spare, host] = [100, 1, 2, 3].map(|number| IpAddr::from([10, 0, 0, number]));
        let loops_by = |hops: &[IpAddr]| {
            let route = |gateway: &IpAddr| Route { ifindex: 2, gateway: Some(*gateway), mtu: None };
            let network = Network {
                routes: [(IpNet::default(), Some(route(&best))), (vip.into(), Some(route(&hops[0])))].into(),
                multipath: [(vip.into(), hops.iter().map(route).collect())].into(),
                outward: [(2, Some(best)), (2, Some(spare))].into(),
                ..Network::default()
            };
            would_loop(vip, false, &network)
        };
        assert_eq!([best, spare, host].map(|next| loops_by(&[next])), [true, true, false]);
        assert!(loops_by(&[host, spare]));
    }
}
