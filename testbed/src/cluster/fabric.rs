//! The wiring of [`Network::Routed`](super::Network::Routed). Static routes stand in for an interior protocol.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use super::addresses::{self, Addresses, PODS};
use super::edge::router_host;
use super::{Node, Outside};
use crate::{Host, Interface, Switch};

/// Holds all the links between nodes and routers.
pub(super) const LINKS: &str = "10.80.0.0/15";
pub(super) const NODE_END: u8 = 2;
const ROUTER_END: u8 = 1;
/// Holds both subnets of the nodes' own addresses.
const NODES: [&str; 2] = ["10.78.0.0/16", "fd00:78::/48"];

/// What the manual asks of a host with multipath routes and no routing daemon.
const SKIP_DEAD_HOPS: &str = "sysctl -qw net.ipv4.conf.all.ignore_routes_with_linkdown=1 \
    net.ipv6.conf.all.ignore_routes_with_linkdown=1 net.ipv6.conf.default.ignore_routes_with_linkdown=1 \
    net.ipv4.fib_multipath_use_neigh=1";

pub(super) fn on_link(router: u16, node: u16, end: u8) -> Addresses {
    let v4 = Ipv4Addr::new(10, 80 + router as u8, node as u8 + 1, end);
    [v4.into(), Ipv6Addr::new(0xfd00, 0x80 + router, 0, node + 1, 0, 0, 0, end.into()).into()]
}

/// The two routers. Each reaches a node through the other if its own link to that node is down.
pub(super) fn gateways(switch: &Switch, control: &Host, mtu: u16) -> Result<Vec<Outside>> {
    let routers = [router_host(switch, 0, mtu)?, router_host(switch, 1, mtu)?];
    let [one, other] = &routers;
    for (host, gateway) in [(&one.host, other), (&other.host, one), (control, one)] {
        host.sh(SKIP_DEAD_HOPS)?;
        addresses::route(host, NODES, gateway.addresses)?;
        addresses::route(host, PODS, gateway.addresses)?;
    }
    Ok(routers.into())
}

/// Gives a node an uplink to each router. Returns its own addresses, and the first router's end of its link.
pub(super) fn plug_in(host: &Host, index: u16, routers: &[Outside]) -> Result<(Addresses, Interface)> {
    let (subnet, number) = (index % 2, addresses::FIRST_NODE + index);
    let own: Addresses = [
        Ipv4Addr::new(10, 78, subnet as u8, number as u8).into(),
        Ipv6Addr::new(0xfd00, 0x78, 0, subnet, 0, 0, 0, number).into(),
    ];
    host.sh(SKIP_DEAD_HOPS)?;
    host.sh(addresses::HASH_PORTS)?;
    host.interface("lo").add_addresses(&[&own[0].to_string(), &own[1].to_string()])?;
    for (plane, router) in (0..).zip(routers) {
        let (uplink, port) = (host.interface(&format!("eth{plane}")), router.interface(host.name()));
        uplink.wire_to(&port)?;
        port.set_checksum_offload(false)?;
        for (interface, end) in [(&uplink, NODE_END), (&port, ROUTER_END)] {
            let [v4, v6] = on_link(plane, index, end);
            interface.add_addresses(&[&format!("{v4}/24"), &format!("{v6}/64")])?;
        }
        addresses::route(router, own, on_link(plane, index, NODE_END))?;
        addresses::route(router, addresses::pod_ranges(index + 1), on_link(plane, index, NODE_END))?;
    }
    for (family, source) in own.into_iter().enumerate() {
        let [one, other] = [0, 1].map(|plane| on_link(plane, index, ROUTER_END)[family]);
        let flag = addresses::FAMILY_FLAGS[family];
        host.sh(&format!("ip {flag} route add default src {source} nexthop via {one} nexthop via {other}"))?;
    }
    Ok((own, routers[0].interface(host.name())))
}

/// A masquerade would give the connections of pods, and those to the API's ClusterIP, an uplink's address. They would
/// end with that uplink.
pub(super) fn hide_pods_behind_node_address(node: &Node) -> Result<()> {
    let ([pods4, pods6], [all4, all6], [own4, own6]) = (&node.pod_ranges, PODS, node.addresses);
    let [control, _] = addresses::on_segment(addresses::CONTROL);
    node.sh(&format!(
        "nft 'add table inet fabric
              add chain inet fabric postrouting {{ type nat hook postrouting priority srcnat - 1; }}
              add rule inet fabric postrouting ip daddr {control} snat ip to {own4}
              add rule inet fabric postrouting ip saddr {pods4} ip daddr != {all4} snat ip to {own4}
              add rule inet fabric postrouting ip6 saddr {pods6} ip6 daddr != {all6} snat ip6 to {own6}'"
    ))
    .map(drop)
}
