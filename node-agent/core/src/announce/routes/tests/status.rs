//! Why a route is not out.

use super::*;
use crate::desired::{Cluster, HandOffKeys};

fn session(peer: &str, state: SessionState, problem: Option<&str>) -> SessionStatus {
    SessionStatus {
        peer: peer.into(),
        address: None,
        interface: None,
        state,
        since: SystemTime::UNIX_EPOCH,
        times_established: 0,
        problem: problem.map(Into::into),
        announced: Arc::default(),
        bfd: None,
    }
}

fn why(status: &RouteStatus, balancer: &Balancer, address: IpAddr) -> Option<NoRoute> {
    status.missing(balancer, None).find(|(missing, _)| *missing == address).map(|(_, why)| why)
}

#[test]
fn only_the_balancers_own_sessions_explain_a_missing_route() {
    let sessions = vec![
        session("a", SessionState::Established, Some("no next hop")),
        session("b", SessionState::Down, None),
        session("c", SessionState::Down, Some("refused")),
    ];
    let wanted = routes(&[&balancer(bgp(None, 1, None))]).into();
    let status = RouteStatus { wanted, sessions: sessions.into(), ..RouteStatus::default() };
    let with_peers =
        |status, peers: &[&str], address| why(status, &balancer(bgp(Some(peers), 1, None)), address);

    let down = NoRoute::SessionDown { peer: "c".into(), problem: Some("refused".into()) };
    let held_back = NoRoute::HeldBack { peer: "a".into(), problem: "no next hop".into() };
    assert_eq!(with_peers(&status, &["d"], V4), Some(NoRoute::NoPeer));
    assert_eq!(with_peers(&status, &["b", "c"], V4), Some(down));
    assert_eq!(with_peers(&status, &["a", "c"], V4), Some(held_back));
    assert_eq!(with_peers(&status, &["a"], V6), Some(NoRoute::NoBackend));
    let cordoned = RouteStatus { wanted: Arc::default(), ..status.clone() };
    assert_eq!(with_peers(&cordoned, &["a"], V4), Some(NoRoute::Waiting));
}

#[test]
fn the_kernels_refusal_explains_only_a_route_that_is_wanted_and_not_out() {
    let balancer = balancer(Routing::Kernel);
    let mut status = RouteStatus { table_problem: Some("refused".into()), ..RouteStatus::default() };
    assert_eq!(why(&status, &balancer, V4), Some(NoRoute::Waiting));
    status.wanted = routes(&[&balancer]).into();
    assert_eq!(why(&status, &balancer, V4), Some(NoRoute::Kernel { problem: "refused".into() }));
    status.out = RoutesOut::new(&[&balancer], &[], [V4].into()).into();
    assert_eq!((why(&status, &balancer, V4), Vec::from_iter(status.out_for(&balancer))), (None, vec![V4]));
}

#[test]
fn no_route_is_due_for_a_nodes_own_address_or_from_a_node_that_is_no_ingress() {
    let (nodes, keys) = ([("n1".into(), [V4].into())].into(), HandOffKeys { current: [0; 16], other: None });
    let (this_node, inside, leaving, without_agent) = Default::default();
    let cluster = Cluster { this_node, nodes, keys, inside, leaving, without_agent, has_pods: true };
    let due = |balancer: &Balancer| Vec::from_iter(routed_vips(balancer, Some(&cluster)));
    let mut balancer = Balancer { vip_owners: ["n1".into()].into(), ..balancer(Routing::Kernel) };
    assert_eq!(due(&balancer), [V6]);
    assert!(due(&Balancer { routing: None, ..balancer.clone() }).is_empty());
    balancer.vips[1].ingress = false;
    assert!(due(&balancer).is_empty());
}
