//! The lab's address plan. All hosts share one Ethernet segment, except those behind a router.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use crate::{Host, Interface, Switch};

/// An IPv4 and an IPv6 address, in that order.
pub type Addresses = [IpAddr; 2];

pub(super) const PODS: [&str; 2] = ["10.244.0.0/16", "fd00:244::/48"];
pub(super) const SERVICES: [&str; 2] = ["10.96.0.0/16", "fd00:96::/112"];
pub(super) const API_SERVICE: &str = "10.96.0.1";
pub(super) const VIPS: [&str; 2] = ["203.0.113.0/24", "2001:db8::/64"];
pub(super) const SEGMENT: [&str; 2] = ["10.77.0.0/16", "fd00:77::/64"];

/// The control plane's number on the segment. It is also the nodes' gateway, and forwards nothing.
pub(super) const CONTROL: u16 = 1;
pub(super) const FIRST_ROUTER: u16 = 2;
pub(super) const FIRST_NODE: u16 = 11;
pub(super) const FIRST_OUTSIDE: u16 = 257;
/// The part of the segment that has the control plane and the nodes.
pub(crate) const CLUSTER_HOSTS: [&str; 2] = ["10.77.0.0/24", "fd00:77::/112"];

pub(super) const FAMILY_FLAGS: [&str; 2] = ["-4", "-6"];
/// Makes a multipath route spread flows, and not only hosts.
pub(super) const HASH_PORTS: &str =
    "sysctl -qw net.ipv4.fib_multipath_hash_policy=1 net.ipv6.fib_multipath_hash_policy=1";

/// The VIPs with this number, which outside hosts can route through a node. The example has 10.
pub fn vips(number: u8) -> Addresses {
    [
        Ipv4Addr::new(203, 0, 113, number).into(),
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, in_decimal(number)).into(),
    ]
}

/// So that 203.0.113.10 pairs with 2001:db8::10.
fn in_decimal(number: u8) -> u16 {
    let number = u16::from(number);
    (number / 100) << 8 | (number / 10 % 10) << 4 | (number % 10)
}

pub(super) fn on_segment(number: u16) -> Addresses {
    in_network(77, number)
}

/// Behind an [`Edge`](super::Edge).
pub(super) fn on_clients_segment(number: u16) -> Addresses {
    in_network(79, number)
}

fn in_network(network: u8, number: u16) -> Addresses {
    let [high, low] = number.to_be_bytes();
    let v6 = Ipv6Addr::new(0xfd00, in_decimal(network), 0, 0, 0, 0, high.into(), in_decimal(low));
    [Ipv4Addr::new(10, network, high, low).into(), v6.into()]
}

pub(super) fn pod_ranges(node: u16) -> [String; 2] {
    [format!("10.244.{node}.0/24"), format!("fd00:244:0:{node}::/64")]
}

/// Gives `host` its `eth0`, and returns the switch's end of the cable.
pub(super) fn plug_in(switch: &Switch, host: &Host, [v4, v6]: Addresses, mtu: u16) -> Result<Interface> {
    let port = switch.connect(host, "eth0", &[&format!("{v4}/16"), &format!("{v6}/64")])?;
    for end in [&port, &host.interface("eth0")] {
        end.set(&format!("mtu {mtu}"))?;
    }
    // A host stays with the node that it was told to use.
    host.sh("sysctl -qw net.ipv4.conf.all.accept_redirects=0 net.ipv4.conf.eth0.accept_redirects=0 \
             net.ipv6.conf.eth0.accept_redirects=0")?;
    Ok(port)
}

/// Replaces the default route of each family by one through all of these gateways.
pub(super) fn default_route(host: &Host, gateways: impl IntoIterator<Item = Addresses>) -> Result<()> {
    let gateways = Vec::from_iter(gateways);
    FAMILY_FLAGS.into_iter().enumerate().try_for_each(|(family, flag)| {
        let hops = String::from_iter(gateways.iter().map(|it| format!(" nexthop via {}", it[family])));
        host.sh(&format!("ip {flag} route replace default{hops}")).map(drop)
    })
}

/// Routes one range or address of each family through a gateway.
pub(super) fn route(
    host: &Host,
    [to4, to6]: [impl std::fmt::Display; 2],
    [via4, via6]: Addresses,
) -> Result<()> {
    host.sh(&format!("ip -4 route replace {to4} via {via4}; ip -6 route replace {to6} via {via6}")).map(drop)
}
