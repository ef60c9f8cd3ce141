//! What the speaker makes of the host's network, and of failures. The simulation runs whole sessions.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::failure::{Diagnosis, Failure};
use super::path::NextHop;
use super::wire::Code;
use super::*;
use crate::desired::{BgpPeer, PeerAddress};
use crate::family::Family;
use crate::network::{Network, Route};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn via(ifindex: u32, gateway: &str) -> Route {
    Route { ifindex, gateway: gateway.parse().ok(), mtu: None }
}

/// Interface 2 has both families, and interface 3 only a link-local address.
fn network() -> Network {
    let addresses = [("9.9.9.9", 2), ("10.0.0.1", 2), ("fd00::1", 2), ("fe80::2", 2), ("fe80::3", 3)];
    let routes = [("10.0.0.0/24", ""), ("fd00::/64", ""), ("0.0.0.0/0", "10.0.0.100"), ("::/0", "fe80::1")];
    Network {
        addresses: addresses.map(|(address, ifindex)| (ip(address), ifindex)).into(),
        routes: routes.map(|(prefix, gateway)| (prefix.parse().unwrap(), Some(via(2, gateway)))).into(),
        multipath: [("::/0".parse().unwrap(), vec![via(2, "fe80::1"), via(3, "fe80::1")])].into(),
        ..Network::default()
    }
}

fn targets(addresses: &[(&str, PeerAddress)], network: &Network) -> Targets {
    let peer = |address| BgpPeer {
        address,
        asn: 64512,
        local_asn: 64513,
        password: None,
        hold_time: Duration::from_secs(9),
        restart_time: Duration::ZERO,
        ebgp_multihop: None,
        bfd: None,
    };
    Targets::new(&addresses.iter().map(|(name, it)| (name.to_string(), peer(*it))).collect(), network)
}

fn path(local: &str, router: &str, scope: Option<u32>) -> Path {
    Path::new(ip(local), Endpoint { address: ip(router), scope }, &Identity::default(), &network())
}

#[test]
fn a_gateway_peer_has_a_session_with_each_gateway_of_one_family() {
    let endpoints = |network: &Network| -> Vec<_> {
        let found = targets(&[("tor", PeerAddress::Gateway(None))], network);
        found.sessions.into_keys().map(|it| (it.address, it.scope)).collect()
    };
    let mut network = network();
    assert_eq!(endpoints(&network), [(ip("10.0.0.100"), None)]);
    network.routes.remove(&"0.0.0.0/0".parse().unwrap());
    assert_eq!(endpoints(&network), [(ip("fe80::1"), Some(2)), (ip("fe80::1"), Some(3))]);
    let unusable = targets(&[("tor", PeerAddress::Gateway(Some(Family::V4)))], &network).unusable;
    assert!(unusable[0].problem.contains("no IPv4 default gateway"), "{unusable:?}");
}

#[test]
fn of_two_peers_for_one_router_the_one_with_its_address_wins() {
    let found = targets(
        &[("a", PeerAddress::Gateway(None)), ("b", PeerAddress::Fixed(ip("10.0.0.100")))],
        &network(),
    );
    assert!(found.sessions.values().map(|target| &target.name).eq(["b"]));
    assert!(found.unusable[0].problem.contains("the BgpPeer b leads to the same router"), "{found:?}");
}

#[test]
fn bfd_is_multihop_for_ebgp_as_configured_and_for_ibgp_as_routed() {
    let kind = |address, asn, hops| {
        let found = targets(&[("tor", PeerAddress::Fixed(ip(address)))], &network());
        let mut target = found.sessions.into_values().next().unwrap();
        (target.peer.asn, target.peer.ebgp_multihop) = (asn, hops);
        (target.ttl(), target.is_multihop())
    };
    assert_eq!([kind("10.0.0.9", 1, None), kind("10.0.0.9", 1, Some(3))], [(1, false), (3, true)]);
    assert_eq!([kind("10.0.0.9", 64513, None), kind("10.9.0.9", 64513, None)], [(255, false), (255, true)]);
}

#[test]
fn the_other_familys_next_hop_is_an_address_of_the_interfaces_subnet() {
    let ipv4 = Some(NextHop::V4([10, 0, 0, 1].into()));
    let ipv6 = |global: &str, local: &str| {
        Some(NextHop::V6 { global: global.parse().unwrap(), link_local: local.parse().ok() })
    };
    let (over_ipv4, over_ipv6) = (path("10.0.0.1", "10.0.0.9", None), path("fd00::1", "fd00::9", None));
    assert_eq!(over_ipv4.next_hop(Family::V4, true), ipv4);
    assert_eq!(over_ipv4.next_hop(Family::V6, false), ipv6("fd00::1", "fe80::2"));
    assert_eq!(over_ipv6.next_hop(Family::V4, false), ipv4);
    assert_eq!(over_ipv6.next_hop(Family::V4, true), ipv6("fd00::1", "fe80::2"));
    assert_eq!(path("fd00::1", "fd09::9", None).next_hop(Family::V6, false), ipv6("fd00::1", ""));

    let unnumbered = path("fe80::3", "fe80::1", Some(3));
    assert_eq!(unnumbered.next_hop(Family::V4, false), None);
    assert_eq!(unnumbered.next_hop(Family::V4, true), ipv6("fe80::3", "fe80::3"));
    assert!((1..127).contains(&unnumbered.router_id.octets()[0]));
}

#[test]
fn a_routers_reason_outlasts_the_silent_refusals_that_follow_it() {
    let (mut diagnosis, start) = (Diagnosis::default(), Instant::now());
    let mut shown_after = |failure: &Failure, seconds| {
        diagnosis.note(failure.clone(), start + Duration::from_secs(seconds));
        diagnosis.shown().unwrap().clone()
    };
    let (refused, reason) =
        (Failure::Connect(ConnectError::Refused), Failure::Received(Code::BAD_PEER_AS.into()));
    assert_eq!(shown_after(&refused, 0), refused);
    assert_eq!(shown_after(&Failure::TurnedAway, 1), refused);
    assert_eq!(shown_after(&Failure::TurnedAway, 2), Failure::TurnedAway);
    assert_eq!(shown_after(&reason, 3), reason);
    assert_eq!([10, 300].map(|seconds| shown_after(&Failure::TurnedAway, seconds)), [reason.clone(), reason]);
    assert_eq!(shown_after(&Failure::TurnedAway, 400), Failure::TurnedAway);
}
