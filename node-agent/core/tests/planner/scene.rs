//! The one place where the planner's inputs are built.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ulb_core::desired::{
    Affinity, Algorithm, Backend, BackendState, Balancer, Cluster, Desired, HandOffKeys, Place, Vip,
};
use ulb_core::network::{Link, Mac, Network, Route};
use ulb_core::plan::Capacity;

pub const UPLINK: u32 = 2;
pub const POD_LINK: u32 = 3;
pub const OWN_MAC: Mac = [2, 0, 0, 0, 0, 1];
pub const THIS_NODE: &str = "10.0.0.2";
pub const OTHER_NODE: &str = "10.0.0.3";
/// Outside servers lie behind it.
pub const GATEWAY: &str = "10.0.0.1";

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn socket(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

pub fn capacity() -> Capacity {
    Capacity { groups: 128, frontends: 1024, backends: 1024, senders: 4096 }
}

/// Its backends have port 7000 for port 5683, 7001 for 5684, and so on.
pub fn balancer(uid: &str, vips: &[&str], ports: &[u16], backends: &[Backend]) -> Balancer {
    let backend_ports: Vec<_> = ports.iter().map(|port| Some(port + (7000 - 5683))).collect();
    Balancer {
        uid: uid.into(),
        namespace: "default".into(),
        name: uid.into(),
        revision: "1".into(),
        vni: uid.bytes().map(u32::from).sum(),
        vips: vips.iter().map(|vip| Vip { address: ip(vip), ingress: true }).collect(),
        ports: ports.iter().map(|&port| port.into()).collect(),
        algorithm: Algorithm::RoundRobin,
        affinity: Affinity::AddressAndPort,
        source_ranges: None,
        backends: backends
            .iter()
            .map(|backend| Backend { ports: backend_ports.clone(), ..backend.clone() })
            .collect(),
        ..Balancer::default()
    }
}

fn backend(address: &str, place: Place) -> Backend {
    let (identity, name) = (address.into(), address.into());
    Backend {
        identity,
        name,
        address: ip(address),
        place,
        state: BackendState::Ready,
        ports: Vec::new(),
        weight: 1,
        services: Default::default(),
        server_id: None,
        holder: None,
    }
}

pub fn server(address: &str) -> Backend {
    backend(address, Place::Outside)
}

pub fn local_pod(address: &str) -> Backend {
    backend(address, Place::Node("this".into()))
}

pub fn remote_pod(address: &str) -> Backend {
    backend(address, Place::Node("other".into()))
}

pub fn desired(balancers: &[&Balancer]) -> Desired {
    let cluster = Cluster {
        this_node: "this".into(),
        nodes: [("this".into(), vec![ip(THIS_NODE)]), ("other".into(), vec![ip(OTHER_NODE)])].into(),
        keys: HandOffKeys { current: [7; 16], other: None },
        inside: Vec::new(),
        leaving: [].into(),
        without_agent: [].into(),
        has_pods: true,
    };
    Desired {
        balancers: balancers
            .iter()
            .map(|&balancer| (balancer.uid.clone(), Arc::new(balancer.clone())))
            .collect(),
        cluster: Some(Arc::new(cluster)),
        ..Desired::default()
    }
}

/// The same, but that this balancer's config is missing.
pub fn without_config_of(uid: &str, desired: &Desired) -> Desired {
    let mut desired = desired.clone();
    desired.balancers.remove(uid);
    desired.unconfigured.insert(uid.into());
    desired
}

/// Every byte of each neighbour's MAC address is `mac`.
pub fn network(mac: u8) -> Arc<Network> {
    let link =
        |name: &str| Link { name: name.into(), mac: Some(OWN_MAC), mtu: 1500, up: true, ..Link::default() };
    let routes = [
        ("0.0.0.0/0", UPLINK, Some(GATEWAY)),
        ("::/0", UPLINK, Some("fe80::1")),
        ("10.0.0.0/24", UPLINK, None),
        ("10.1.0.0/16", POD_LINK, None),
        ("fd00:1::/64", POD_LINK, None),
    ];
    let route = |(prefix, ifindex, gateway): (&str, _, Option<&str>)| {
        (prefix.parse().unwrap(), Some(Route { ifindex, gateway: gateway.map(ip), mtu: None }))
    };
    Arc::new(Network {
        veths: Default::default(),
        links: [(UPLINK, link("eth0")), (POD_LINK, link("cni0"))].into(),
        addresses: [(ip(THIS_NODE), UPLINK)].into(),
        routes: routes.map(route).into(),
        outward: [GATEWAY, "fe80::1"].map(|gateway| (UPLINK, Some(ip(gateway)))).into(),
        neighbours: [GATEWAY, "fe80::1", OTHER_NODE].map(|address| ((UPLINK, ip(address)), [mac; 6])).into(),
        ..Network::default()
    })
}
