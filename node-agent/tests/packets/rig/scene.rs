//! The host under test, and the one place where its desired state and network are built.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use ulb_core::desired::{
    Affinity, Algorithm, Backend, BackendState, Balancer, Cluster, Desired, HandOffKeys, Place, Vip,
};
use ulb_core::network::{Link, Mac, Network, Route};

pub const UPLINK: u32 = 10;
pub const SECOND_UPLINK: u32 = 11;
pub const POD_LINK: u32 = 12;
pub const MTU: usize = 1500;

pub const PORT: u16 = 5683;
pub const SECOND_PORT: u16 = 5684;
pub const HAND_OFF_PORT: u16 = 4799;
pub const VNI: u32 = 0x0a_0b0c;
pub const KEY: [u8; 16] = [7; 16];
/// How many servers on each uplink have a known MAC address.
const RESOLVED_SERVERS: u16 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    fn address(self, subnet: u8, host: u16) -> IpAddr {
        match self {
            Self::V4 => [10, subnet, (host >> 8) as u8, host as u8].into(),
            Self::V6 => [0x2001, 0xdb8, subnet.into(), 0, 0, 0, 0, host].into(),
        }
    }

    fn subnet(self, subnet: u8) -> IpNet {
        IpNet::new(self.address(subnet, 0), if self == Self::V4 { 16 } else { 64 }).unwrap()
    }

    /// Of the IP and UDP headers together.
    pub fn header_length(self) -> usize {
        if self == Self::V4 { 28 } else { 48 }
    }

    pub fn gateway(self) -> IpAddr {
        self.address(UPLINK as u8, 1)
    }

    pub fn this_node(self) -> IpAddr {
        self.address(UPLINK as u8, 2)
    }

    /// This node's address on its second uplink.
    pub fn second_address(self) -> IpAddr {
        self.address(SECOND_UPLINK as u8, 2)
    }

    /// An address on the uplink's segment of which the agent has not heard.
    pub fn new_address(self) -> IpAddr {
        self.address(UPLINK as u8, 9)
    }

    pub fn host_network_pod(self) -> Backend {
        backend(self.this_node(), Place::Node("this".into()))
    }

    pub fn other_node(self) -> IpAddr {
        self.address(UPLINK as u8, 3)
    }

    pub fn vip(self, number: u16) -> SocketAddr {
        (self.address(200, number + 1), PORT).into()
    }

    pub fn client(self, number: u16) -> SocketAddr {
        (self.address(100, number), 40000).into()
    }

    /// No route leads to it.
    pub fn unreachable(self) -> IpAddr {
        self.address(99, 1)
    }

    pub fn server(self, number: u16) -> Backend {
        backend(self.address(UPLINK as u8, 100 + number), Place::Outside)
    }

    pub fn server_on_second_uplink(self) -> Backend {
        backend(self.address(SECOND_UPLINK as u8, 100), Place::Outside)
    }

    pub fn unresolved_server(self) -> Backend {
        self.server(RESOLVED_SERVERS)
    }

    pub fn local_pod(self, number: u16) -> Backend {
        backend(self.address(POD_LINK as u8, 100 + number), Place::Node("this".into()))
    }

    pub fn remote_pod(self, number: u16) -> Backend {
        backend(self.address(50, 100 + number), Place::Node("other".into()))
    }

    /// One VIP with two ports, and round robin, so that a test knows each pick.
    pub fn balancer(self, backends: &[Backend]) -> Balancer {
        Balancer {
            uid: "echo".into(),
            namespace: "default".into(),
            name: "echo".into(),
            revision: "1".into(),
            vni: VNI,
            vips: vec![vip(self.vip(0).ip())],
            ports: vec![PORT.into(), SECOND_PORT.into()],
            algorithm: Algorithm::RoundRobin,
            affinity: Affinity::AddressAndPort,
            source_ranges: None,
            backends: backends.to_vec().into(),
            ..Balancer::default()
        }
    }
}

pub fn vip(address: IpAddr) -> Vip {
    Vip { address, ingress: true }
}

fn backend(address: IpAddr, place: Place) -> Backend {
    Backend {
        identity: address.to_string(),
        name: address.to_string(),
        address,
        place,
        state: BackendState::Ready,
        ports: vec![Some(7000), Some(7001)],
        weight: 1,
        services: Default::default(),
        server_id: None,
        holder: None,
    }
}

/// Where the backend takes what came to [`PORT`].
pub fn socket(backend: &Backend) -> SocketAddr {
    (backend.address, backend.ports[0].unwrap()).into()
}

/// Two nodes, which have addresses of these families.
pub fn cluster(families: &[Family]) -> Cluster {
    let addresses = |of: fn(Family) -> IpAddr| families.iter().copied().map(of).collect();
    Cluster {
        this_node: "this".into(),
        nodes: [
            ("this".into(), addresses(Family::this_node)),
            ("other".into(), addresses(Family::other_node)),
        ]
        .into(),
        keys: HandOffKeys { current: KEY, other: None },
        inside: Vec::new(),
        leaving: [].into(),
        without_agent: [].into(),
        has_pods: true,
    }
}

pub fn desired(balancers: &[Balancer], cluster: Option<Cluster>) -> Desired {
    Desired {
        balancers: balancers
            .iter()
            .map(|balancer| (balancer.uid.clone(), Arc::new(balancer.clone())))
            .collect(),
        cluster: cluster.map(Arc::new),
        ..Desired::default()
    }
}

pub fn link_mac(ifindex: u32) -> Mac {
    [2, 0, 0, 0, 0, ifindex as u8]
}

pub fn neighbour_mac(address: IpAddr) -> Mac {
    match address {
        IpAddr::V4(v4) => [2, 4, 0, 0, v4.octets()[1], v4.octets()[3]],
        IpAddr::V6(v6) => [2, 6, 0, 0, v6.octets()[5], v6.octets()[15]],
    }
}

pub fn link_name(ifindex: u32) -> String {
    format!("link{ifindex}")
}

pub fn network() -> Network {
    let link = |ifindex| Link {
        name: link_name(ifindex),
        mac: Some(link_mac(ifindex)),
        mtu: MTU as u32,
        up: true,
        ..Link::default()
    };
    let links: BTreeMap<_, _> =
        [UPLINK, SECOND_UPLINK, POD_LINK].map(|ifindex| (ifindex, link(ifindex))).into();
    let mut network = Network { links: links.clone(), ..Network::default() };
    let route = |ifindex, gateway| Some(Route { ifindex, gateway, mtu: None });
    for family in Family::BOTH {
        for &ifindex in links.keys() {
            network.addresses.insert(family.address(ifindex as u8, 2), ifindex);
            network.routes.insert(family.subnet(ifindex as u8), route(ifindex, None));
            for host in [1, 3].into_iter().chain(100..100 + RESOLVED_SERVERS) {
                let neighbour = family.address(ifindex as u8, host);
                network.neighbours.insert((ifindex, neighbour), neighbour_mac(neighbour));
            }
        }
        let everywhere = IpNet::new(family.gateway(), 0).unwrap().trunc();
        network.routes.insert(everywhere, route(UPLINK, Some(family.gateway())));
        network.outward.insert((UPLINK, Some(family.gateway())));
        network.routes.insert(family.unreachable().into(), None);
    }
    network
}
