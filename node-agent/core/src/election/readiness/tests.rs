//! When a node counts as having lost its link.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use super::{Readiness, ReadinessTracker};
use crate::desired::{Balancer, Config, Vip};
use crate::network::{Link, Network, Route};

const VIP: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));
const EDGE: u32 = 2;
const SPARE: u32 = 3;

/// The default route is on a third interface, which stays up.
fn network(edge_is_up: bool, segment_on: Option<u32>) -> Network {
    let links = [(1, true), (EDGE, edge_is_up), (SPARE, true)]
        .map(|(ifindex, up)| (ifindex, Link { up, ..Link::default() }));
    let route = |prefix: &str, ifindex, gateway| {
        (prefix.parse().unwrap(), Some(Route { ifindex, gateway, mtu: None }))
    };
    let default = route("0.0.0.0/0", 1, Some([10, 0, 0, 1].into()));
    let routes =
        segment_on.map(|ifindex| route("203.0.113.0/24", ifindex, None)).into_iter().chain([default]);
    Network { links: links.into(), routes: routes.collect(), ..Network::default() }
}

fn is_link_down(tracker: &mut ReadinessTracker, network: &Network) -> bool {
    let balancer =
        Balancer { vips: vec![Vip { address: VIP, ingress: true }], announce: true, ..Balancer::default() };
    let config = Config { balancers: [("uid".into(), Arc::new(balancer))].into(), ..Config::default() };
    tracker.update(&config, None, &Default::default(), network)["uid"] == Readiness::LinkDown
}

#[test]
fn a_default_route_does_not_stand_in_for_the_vips_segment_but_another_link_to_it_does() {
    let mut tracker = ReadinessTracker::default();
    let story = [(true, Some(EDGE)), (false, None), (false, None), (true, Some(EDGE)), (false, Some(SPARE))];
    let verdicts = story.map(|(up, segment_on)| is_link_down(&mut tracker, &network(up, segment_on)));
    assert_eq!(verdicts, [false, true, true, false, false]);
}

#[test]
fn an_agent_that_starts_without_a_carrier_knows_it() {
    let linkless =
        |prefix: &str| Network { linkless: [(prefix.parse().unwrap(), EDGE)].into(), ..network(false, None) };
    assert!(is_link_down(&mut ReadinessTracker::default(), &linkless("203.0.113.0/24")));
    assert!(!is_link_down(&mut ReadinessTracker::default(), &linkless("198.51.100.0/24")));
}
