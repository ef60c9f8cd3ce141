mod status;

use std::time::SystemTime;

use super::*;
use crate::announce::bgp::SessionState;
use crate::desired::{Backend, BackendState, Place, ServiceSet, Vip};

const V4: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 1));
const V6: IpAddr = IpAddr::V6(std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));

fn backend(address: &str, state: BackendState, port: Option<u16>) -> Backend {
    Backend {
        identity: address.into(),
        name: address.into(),
        address: address.parse().unwrap(),
        place: Place::Outside,
        state,
        ports: vec![port],
        weight: 1,
        services: ServiceSet::EMPTY,
        server_id: None,
        holder: None,
    }
}

/// It has both VIPs, and a backend for the IPv4 one.
fn balancer(routing: Routing) -> Balancer {
    Balancer {
        vips: [V4, V6].map(|address| Vip { address, ingress: true }).into(),
        backends: vec![backend("10.0.0.1", BackendState::Ready, Some(53))].into(),
        routing: Some(routing),
        ..Balancer::default()
    }
}

fn bgp(peers: Option<&[&str]>, community: u16, local_preference: Option<u32>) -> Routing {
    Routing::Bgp {
        peers: peers.map(|peers| peers.iter().map(|peer| peer.to_string()).collect()),
        attributes: PathAttributes {
            communities: [(1, community)].into(),
            local_preference,
            ..Default::default()
        },
    }
}

fn routes(balancers: &[&Balancer]) -> Routes {
    Routes::new(balancers, &Routable { addresses: [V4, V6].into(), is_complete: true }, &["a", "b"])
}

#[test]
fn an_address_has_a_route_while_its_family_has_a_backend_or_one_is_held() {
    use BackendState::{Absent, Draining, Lingering};
    for (state, port, is_routed) in [
        (Draining, Some(53), true),
        (Lingering, Some(53), true),
        (Absent, None, true),
        (Absent, Some(53), false),
    ] {
        let balancer =
            Balancer { backends: vec![backend("fd00::1", state, port)].into(), ..balancer(Routing::Kernel) };
        assert_eq!(routes(&[&balancer]).kernel, is_routed.then_some(V6).into_iter().collect(), "{state}");
    }
}

#[test]
fn another_balancers_backends_or_kube_proxys_keep_a_shared_address_routed() {
    let empty = Balancer { backends: Default::default(), ..balancer(Routing::Kernel) };
    let unannounced = Balancer { routing: None, ..balancer(Routing::Kernel) };
    assert_eq!(routes(&[&empty]).kernel, [].into());
    assert_eq!(routes(&[&unannounced]).kernel, [].into());
    assert_eq!(routes(&[&empty, &unannounced]).kernel, [V4].into());
    assert_eq!(routes(&[&Balancer { has_other_backends: true, ..empty }]).kernel, [V4, V6].into());
}

#[test]
fn nothing_is_routed_before_the_election_allows_it() {
    assert_eq!(Routes::new(&[&balancer(Routing::Kernel)], &Routable::default(), &[]), Routes::default());
}

#[test]
fn each_peer_gets_the_attributes_of_all_balancers_that_chose_it() {
    let routes =
        routes(&[&balancer(bgp(None, 1, Some(50))), &balancer(bgp(Some(&["b", "unknown"]), 2, Some(200)))]);
    let sent =
        |peer: &str| (routes.bgp[peer][&V4].communities.clone(), routes.bgp[peer][&V4].local_preference);
    assert_eq!(sent("a"), ([(1, 1)].into(), Some(50)));
    assert_eq!(sent("b"), ([(1, 1), (1, 2)].into(), Some(200)));
    assert_eq!((routes.bgp.len(), routes.kernel.len()), (2, 0));
}

#[test]
fn a_balancer_is_out_once_each_address_with_a_backend_is() {
    let is_out = |balancer: &Balancer, sent: &[IpAddr]| {
        let session = SessionStatus {
            interface: None,
            peer: "a".into(),
            address: None,
            state: SessionState::Established,
            since: SystemTime::UNIX_EPOCH,
            times_established: 1,
            problem: None,
            announced: Arc::new(sent.iter().copied().collect()),
            bfd: None,
        };
        !RoutesOut::new(&[balancer], &[session], BTreeSet::new()).balancers.is_empty()
    };
    let mut balancer = balancer(bgp(None, 1, None));
    assert!(is_out(&balancer, &[V4]) && !is_out(&balancer, &[]));
    balancer.backends.push(backend("fd00::1", BackendState::Ready, Some(53)).into());
    assert!(is_out(&balancer, &[V4, V6]) && !is_out(&balancer, &[V4]));
    balancer.backends.clear();
    assert!(!is_out(&balancer, &[]));
}
