//! Where the programs must be attached, and which neighbours must stay resolved.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ulb_layout::{Backend, Frontend, FrontendFlags, Location, PodLink};

use crate::desired::Cluster;
use crate::network::{Link, Network};

/// What groups need of the host. Interfaces are named by index.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Needs {
    /// Interfaces that route to a VIP that takes clients.
    pub toward_vips: BTreeSet<u32>,
    /// Interfaces that route to outside servers, whose answers arrive there.
    pub toward_servers: BTreeSet<u32>,
    /// Local pods' veths, and the interfaces that route to them. For a bridge, its ports: on the bridge itself,
    /// netfilter may have joined a reply's fragments already.
    pub toward_pods: BTreeSet<u32>,
    /// Such a pod's replies may meet no hook before they leave the node.
    pub has_pod_without_veth: bool,
    /// A VIP is one of the host's own addresses, so a packet for it from the host or a pod never meets an uplink.
    pub has_own_vip: bool,
    /// The veths of all pods that may send to such a VIP.
    pub from_clients: BTreeSet<u32>,
    /// The addresses for which the TC program answers ARP and NDP. Each has its interface, or 0 for every uplink.
    pub announced: Arc<BTreeSet<(u32, IpAddr)>>,
    /// The addresses that would be among those, but wait for a probe or for another host to let go.
    pub held_back: BTreeSet<IpAddr>,
    /// XDP uses these neighbours without the kernel's knowing, which would let them go stale.
    pub neighbours: BTreeSet<(u32, IpAddr)>,
    /// Backends with no route, or whose next hop has no MAC address yet.
    pub unresolved: usize,
}

impl Needs {
    pub(crate) fn of_frontend(frontend: &Frontend, network: &Network) -> Self {
        let mut needs = Self::default();
        if !frontend.has(FrontendFlags::NOT_INGRESS) {
            needs.has_own_vip = frontend.has(FrontendFlags::HOST_ADDRESS);
            needs.add_vip(frontend.address.into(), network);
        }
        needs
    }

    pub(crate) fn of_backend(backend: &Backend, network: &Network) -> Self {
        let mut needs = Self::default();
        needs.unresolved = usize::from(!needs.add_backend(backend, network));
        needs
    }

    pub(crate) fn add_vip(&mut self, vip: IpAddr, network: &Network) {
        let own = network.addresses.get(&vip).copied();
        let paths = network.paths_to(vip).iter().filter(|_| own.is_none());
        self.toward_vips.extend(paths.map(|path| path.ifindex).chain(own));
    }

    /// Whether the backend can be reached at once.
    fn add_backend(&mut self, backend: &Backend, network: &Network) -> bool {
        let address = IpAddr::from(backend.address);
        let toward = match backend.location() {
            _ if network.addresses.contains_key(&address) => return true,
            Location::Absent => {
                if let Location::Local(link) = backend.reply_location() {
                    self.add_pod(link);
                }
                return true;
            }
            Location::Local(link) => {
                self.add_pod(link);
                // A netkit device is found as a veth is, but its program can send past its hooks.
                let device = network.veths.get(&address).and_then(|ifindex| network.links.get(ifindex));
                self.has_pod_without_veth |= device.is_none_or(|it| it.kind.as_deref() != Some("veth"));
                return link.is_some();
            }
            Location::Outside(_) => address,
            Location::Remote { node, .. } => (*node).into(),
        };
        if matches!(backend.location(), Location::Outside(_)) {
            self.toward_servers.extend(network.next_hops(toward).map(|hop| hop.ifindex));
        }
        self.neighbours.extend(network.next_hops(toward).map(|hop| (hop.ifindex, hop.neighbour)));
        network.next_hops(toward).any(|hop| hop.macs.is_some())
    }

    fn add_pod(&mut self, link: Option<&PodLink>) {
        self.toward_pods.extend(link.iter().flat_map(|link| [link.ifindex(), link.inward_ifindex()]));
    }

    pub(crate) fn replace_bridges_by_their_ports(&mut self, network: &Network) {
        let bridges: Vec<_> =
            self.toward_pods.extract_if(.., |ifindex| network.is_bridge(*ifindex)).collect();
        let ports = network
            .links
            .iter()
            .filter(|(_, link)| link.master.is_some_and(|master| bridges.contains(&master)));
        self.toward_pods.extend(ports.map(|(ifindex, _)| *ifindex));
    }

    /// Any pod may send to a VIP that is its node's address.
    pub fn add_client_pods(&mut self, network: &Network, uplinks: &BTreeSet<u32>) {
        let is_a_pods = |(ifindex, link): &(&u32, &Link)| {
            link.kind.as_deref() == Some("veth")
                && !uplinks.contains(ifindex)
                && link.master.is_none_or(|master| network.is_bridge(master) && !uplinks.contains(&master))
        };
        if self.has_own_vip {
            self.from_clients = network.links.iter().filter(is_a_pods).map(|(ifindex, _)| *ifindex).collect();
        }
    }

    pub(crate) fn add(&mut self, other: &Self, times: usize) {
        self.toward_vips.extend(&other.toward_vips);
        self.toward_servers.extend(&other.toward_servers);
        self.toward_pods.extend(&other.toward_pods);
        self.has_pod_without_veth |= other.has_pod_without_veth;
        self.has_own_vip |= other.has_own_vip;
        self.neighbours.extend(&other.neighbours);
        self.unresolved += other.unresolved * times;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Uplinks {
    pub ifindexes: BTreeSet<u32>,
    pub problem: Option<String>,
}

/// Clients arrive by the `named` interfaces, or with none named, by those that the routes suggest.
/// Hand-offs and outside servers' answers arrive where the routes to their senders lead.
pub fn uplinks(named: &[String], needs: &Needs, cluster: Option<&Cluster>, network: &Network) -> Uplinks {
    let mut ifindexes = needs.toward_servers.clone();
    let mut problem = None;
    for (name, addresses) in cluster.iter().flat_map(|cluster| &cluster.nodes) {
        if cluster.is_some_and(|cluster| cluster.this_node != *name) {
            ifindexes
                .extend(addresses.iter().flat_map(|node| network.paths_to(*node)).map(|path| path.ifindex));
        } else if named.is_empty() {
            ifindexes.extend(addresses.iter().filter_map(|own| network.addresses.get(own)));
        }
    }
    if named.is_empty() {
        ifindexes.extend(network.outward.iter().map(|(ifindex, _)| ifindex));
        ifindexes.extend(&needs.toward_vips);
    }
    // Nothing arrives by loopback or a dummy, where an address is merely parked.
    ifindexes.retain(|ifindex| {
        let link = network.links.get(ifindex);
        link.is_some_and(|link| link.mac.is_some() && link.kind.as_deref() != Some("dummy"))
    });
    for name in named {
        match network.links.iter().find(|(_, link)| link.name == *name) {
            Some((ifindex, link)) if link.mac.is_some() => drop(ifindexes.insert(*ifindex)),
            Some(_) => problem = Some(format!("interface {name:?} is not Ethernet: name one that is")),
            None => {
                problem = Some(format!("there is no interface {name:?}: `ip link` lists those there are"))
            }
        }
    }
    if ifindexes.is_empty() {
        problem.get_or_insert("no Ethernet interface has a default route: name one with --interface".into());
    }
    Uplinks { ifindexes, problem }
}
