//! The entries that describe the host and its cluster rather than a balancer.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use ulb_layout::{Address, HandOffSettings, Hop, Peer, Port, Prefix};

use super::HandOffDevice;
use super::draft::{Family, prefix};
use crate::desired::Cluster;
use crate::network::{Network, NextHop};

pub(super) fn hop(next: Option<NextHop>) -> Hop {
    let Some(next) = next else { return Hop::default() };
    let mtu = u16::try_from(next.mtu).unwrap_or(u16::MAX);
    match next.macs {
        Some((theirs, ours)) => {
            Hop { macs: bytemuck::cast([theirs, ours]), ifindex: next.ifindex, mtu, xdp_limit: mtu }
        }
        None => Hop { ifindex: next.ifindex, mtu, ..Hop::default() },
    }
}

fn preferred_address(cluster: &Cluster, node: &str, family: Family) -> Option<IpAddr> {
    cluster.nodes.get(node)?.iter().copied().find(|address| Family::of(*address) == family)
}

/// IPv4 if both nodes have it: its header is smaller, and any hop can fragment it.
pub(super) fn hand_off_address(cluster: &Cluster, node: &str) -> Option<IpAddr> {
    Family::BOTH.into_iter().find_map(|family| {
        preferred_address(cluster, &cluster.this_node, family).and(preferred_address(cluster, node, family))
    })
}

pub(super) fn hand_off_settings(cluster: Option<&Cluster>, device: Option<HandOffDevice>) -> HandOffSettings {
    let Some((cluster, device)) = cluster.zip(device) else { return HandOffSettings::default() };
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

/// `all_own` adds each of the host's addresses, to which a server's packet makes no association.
pub(super) fn nodes(cluster: Option<&Cluster>, network: &Network, all_own: bool) -> BTreeMap<Address, Peer> {
    let own =
        network.addresses.keys().filter(|_| all_own).map(|address| ((*address).into(), Peer::default()));
    let others = cluster.into_iter().flat_map(|cluster| {
        cluster
            .nodes
            .iter()
            .filter(|(name, _)| **name != cluster.this_node)
            .flat_map(|(_, addresses)| addresses)
    });
    let peer =
        |address: &IpAddr| Peer { ifindex: network.route(*address).map_or(0, |(_, route)| route.ifindex) };
    others.map(|address| ((*address).into(), peer(address))).chain(own).collect()
}

/// The routes, with a host route for each known neighbour so that one lookup gives the whole hop.
pub(super) fn routes(network: &Network) -> BTreeMap<Prefix, Hop> {
    let key = |range: IpNet| prefix(Prefix::route_scope(range.addr().is_ipv4()), range);
    let routes = network.routes.iter().map(|(range, route)| {
        let next = route.and_then(|route| network.hop_by(route, route.gateway.unwrap_or(range.addr())));
        let by_gateway = route.is_some_and(|route| route.gateway.is_some());
        (key(*range), hop(next.map(|next| NextHop { macs: next.macs.filter(|_| by_gateway), ..next })))
    });
    let neighbours = network.neighbours.keys().filter_map(|(_, address)| {
        let next = network.next_hop(*address).filter(|next| next.neighbour == *address)?;
        Some((key((*address).into()), hop(Some(next))))
    });
    let own = network.addresses.keys().map(|address| (key((*address).into()), Hop::default()));
    routes.chain(neighbours).chain(own).collect()
}
