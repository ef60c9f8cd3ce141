//! Whether the host's routes and interfaces suit each balancer's addresses and backends.

mod reply_route;

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use ulb_core::desired::{Balancer, Desired, Place, Vip};
use ulb_core::network::Network;
use ulb_core::plan::hand_off_address;
use ulb_verbs::answers::{Check, Finding};

use crate::netlink::Rule;

pub struct PathFacts<'a> {
    pub desired: &'a Desired,
    pub network: &'a Network,
    /// By interface index.
    pub uplinks: BTreeMap<u32, UplinkSettings>,
    pub rules: Vec<Rule>,
    /// The sysctls that turn forwarding on, where they are 0.
    pub forwarding_off: &'a [&'static str],
}

/// The IPv4 sysctls of these names, as they take effect on an interface.
#[derive(Clone, Copy, Default)]
pub struct UplinkSettings {
    pub arp_ignore: u8,
    pub arp_announce: u8,
    pub rp_filter: u8,
}

/// A warning or a fault that concerns only the balancers with these VNIs.
#[derive(Clone)]
pub struct BalancerFinding {
    pub finding: Finding,
    pub vnis: BTreeSet<u32>,
}

pub fn evaluate(facts: &PathFacts) -> Vec<BalancerFinding> {
    let mut found = BTreeMap::<String, BalancerFinding>::new();
    for balancer in facts.desired.balancers.values() {
        let of_vips = balancer.client_vips().flat_map(|vip| {
            [
                reply_route::check(balancer, vip, facts),
                bare_rp_filter(balancer, vip, facts),
                strict_arp(balancer, vip, facts),
            ]
        });
        for finding in of_vips.flatten().chain(not_ethernet(balancer, facts)) {
            let entry = found.entry(finding.message.clone());
            entry.or_insert(BalancerFinding { finding, vnis: BTreeSet::new() }).vnis.insert(balancer.vni);
        }
    }
    found.into_values().collect()
}

/// The Ethernet segments that the host is on, each with whether its default route leads elsewhere.
pub fn segments(network: &Network, inside: &[IpNet]) -> BTreeMap<IpNet, bool> {
    let segments = network.routes.iter().filter_map(|(prefix, route)| {
        let ifindex = route.filter(|route| route.gateway.is_none())?.ifindex;
        network.links.get(&ifindex)?.mac?;
        let is_network = (1..prefix.max_prefix_len()).contains(&prefix.prefix_len());
        let defaults = network.paths_to(reply_route::far_away(prefix.addr()));
        (is_network && !inside.iter().any(|range| range.contains(prefix)) && is_routable(*prefix))
            .then(|| (*prefix, defaults.iter().all(|path| path.ifindex != ifindex)))
    });
    segments.collect()
}

fn is_routable(range: IpNet) -> bool {
    match range {
        IpNet::V4(range) => !range.addr().is_link_local(),
        IpNet::V6(range) => !range.addr().is_unicast_link_local() && !range.addr().is_multicast(),
    }
}

impl PathFacts<'_> {
    fn name(&self, ifindex: u32) -> &str {
        self.network.links.get(&ifindex).map_or("", |link| &link.name)
    }
}

/// On an interface with no IPv4 address, the kernel treats the loose `rp_filter` as the strict one.
fn bare_rp_filter(balancer: &Balancer, vip: &Vip, facts: &PathFacts) -> Option<Finding> {
    let has_pods = || balancer.backends.iter().any(|backend| backend.place != Place::Outside);
    let ifindex = facts.network.on_link(vip.address).filter(|_| vip.ingress && vip.address.is_ipv4())?;
    let has_address = || facts.network.addresses.iter().any(|(own, on)| own.is_ipv4() && *on == ifindex);
    let name = facts.name(ifindex);
    (facts.uplinks.get(&ifindex)?.rp_filter != 0 && !has_address() && has_pods()).then(|| {
        Check::RpFilter.warning(
            format!("{name} has no IPv4 address, so a packet for a pod is dropped if the route to its client leads elsewhere"),
            format!("give {name} an address, or `sysctl -w net/ipv4/conf/all/rp_filter=0 net/ipv4/conf/{name}/rp_filter=0`"),
        )
    })
}

/// The kernel answers ARP for an address on any of its interfaces, and names it in its own requests.
fn strict_arp(balancer: &Balancer, vip: &Vip, facts: &PathFacts) -> Option<Finding> {
    let (network, address) = (facts.network, vip.address);
    let is_parked = network.parked.contains(&address) && !network.addresses.contains_key(&address);
    // Every ingress node of a routed balancer may draw its packets, so its answer does no harm.
    let is_routed_here = balancer.routing.is_some() && vip.ingress;
    let is_found_by_arp =
        address.is_ipv4() && !is_routed_here && (balancer.announce || network.on_link(address).is_some());
    let is_strict = |it: &UplinkSettings| matches!(it.arp_ignore, 1 | 2 | 8) && it.arp_announce == 2;
    (is_parked && is_found_by_arp && !facts.uplinks.values().all(is_strict)).then(|| {
        Check::StrictArp.warning(
            "kube-proxy's IPVS mode has put a VIP on kube-ipvs0, so this node answers ARP for it, whichever node announces it",
            "set ipvs.strictARP to true in kube-proxy's config and restart it, or \
             `sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`",
        )
    })
}

/// ulb has no hook on such an interface, so it misses the replies and rejects the hand-offs that come by it.
fn not_ethernet(balancer: &Balancer, facts: &PathFacts) -> Option<Finding> {
    let (network, cluster) = (facts.network, facts.desired.cluster.as_deref());
    balancer.backends.iter().filter(|_| balancer.vips.iter().any(|vip| vip.ingress)).find_map(|backend| {
        let (kind, address) = match &backend.place {
            Place::Outside => ("server", backend.address),
            Place::Node(node) => ("node", hand_off_address(cluster?, node)?),
        };
        let paths = network.paths_to(address).iter().filter(|_| !network.addresses.contains_key(&address));
        let link = paths.filter_map(|path| network.links.get(&path.ifindex)).find(|link| link.mac.is_none())?;
        Some(Check::NextHops.fault(
            format!("the route to the {kind} {address} leads through {}, which is not Ethernet, so its clients get no answer", link.name),
            format!("route {address} through an Ethernet interface"),
        ))
    })
}
