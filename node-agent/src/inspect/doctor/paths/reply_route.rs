//! Whether replies leave by the interface on which their VIP lies.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use ulb_core::desired::{Balancer, Place, ReplyPath, Vip};
use ulb_core::network::Route;
use ulb_verbs::answers::{Check, Finding};

use super::{PathFacts, is_routable};

/// The suggested table is this plus the interface's index.
const FIRST_TABLE: u32 = 1000;
/// Just ahead of the main table's rule, and behind those of CNIs.
const PRIORITY: u32 = 32000;
const MOST_RANGES: usize = 16;

/// Stands for any client beyond the routers. No network has these addresses (RFC 7600, RFC 3849).
pub fn far_away(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 0, 8).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0xffff, 0, 0, 0, 8).into(),
    }
}

pub fn check(balancer: &Balancer, vip: &Vip, facts: &PathFacts) -> Option<Finding> {
    let this_node = facts.desired.cluster.as_ref().map(|cluster| &cluster.this_node);
    let has_local_pod = || {
        balancer.backends.iter().any(|it| matches!(&it.place, Place::Node(node) if Some(node) == this_node))
    };
    if !(vip.ingress || balancer.reply_path == ReplyPath::Direct && has_local_pod()) {
        return None;
    }
    let known = segment(vip, facts);
    unrouted_uplink(balancer, vip.address, known, facts).or_else(|| {
        let (range, ifindex) = known?;
        let (name, other) =
            (facts.name(ifindex), facts.name(other_exit(balancer, vip.address, ifindex, facts)?));
        // A lone address tells nothing of where its clients are.
        let clients =
            if range == vip.address.into() { "that network's range".to_owned() } else { range.to_string() };
        Some(Check::ReplyRoute.warning(
            format!(
                "{range} is on {name}, but replies from there to clients beyond its router leave by {other}"
            ),
            format!(
                "{}; or, if it has no router, set sourceRanges to {clients}",
                commands(range, ifindex, facts)
            ),
        ))
    })
}

/// Only a route can tell whether the VIP lies on an uplink that has no address. A VIP that is announced by routes
/// lies on no segment.
fn unrouted_uplink(
    balancer: &Balancer,
    vip: IpAddr,
    known: Option<(IpNet, u32)>,
    facts: &PathFacts,
) -> Option<Finding> {
    let (network, bare) = (facts.network, bare_uplink(vip, facts).filter(|_| balancer.routing.is_none())?);
    let (other, what) = match known {
        None => (other_exit(balancer, vip, bare, facts)?, "all replies"),
        Some((range, ifindex)) => {
            let is_first_network = network.outward.iter().any(|(outward, _)| *outward == ifindex);
            let is_settled = range == vip.into() || network.addresses.contains_key(&vip);
            (balancer.announce && is_first_network && !is_settled)
                .then_some((ifindex, "announcements and replies"))?
        }
    };
    let (name, other) = (facts.name(bare), facts.name(other));
    Some(Check::ReplyRoute.warning(
        format!("the uplink {name} has no address, so {what} of {vip} leave by {other}"),
        format!(
            "if its clients come by {name}, run `ip route add $NETWORK dev {name}`, where $NETWORK is the prefix \
             that holds {vip}, or give {name} an address there; if not, run `ip route add {vip} dev {other}`"
        ),
    ))
}

/// The interface other than `ifindex` to which a default route takes some of the VIP's replies. A more specific
/// route is a decision of the host's owner.
fn other_exit(balancer: &Balancer, vip: IpAddr, ifindex: u32, facts: &PathFacts) -> Option<u32> {
    let inside = facts.desired.cluster.iter().flat_map(|cluster| &cluster.inside);
    let is_outside = |client: &IpAddr| !inside.clone().any(|range| range.contains(client));
    clients(balancer, vip).into_iter().filter(is_outside).find_map(|client| {
        let (prefix, paths) = reply_route(vip, client, facts)?;
        (prefix.prefix_len() == 0 && paths.iter().all(|path| path.ifindex != ifindex))
            .then_some(paths.first()?.ifindex)
    })
}

/// The range around the VIP that an interface is on, and that interface.
fn segment(vip: &Vip, facts: &PathFacts) -> Option<(IpNet, u32)> {
    let network = facts.network;
    let on_link = network.route(vip.address).filter(|(_, route)| route.gateway.is_none());
    let own = network.addresses.get(&vip.address).map(|ifindex| (vip.address.into(), *ifindex));
    let (range, ifindex) = on_link.map(|(range, route)| (range, route.ifindex)).or(own)?;
    // A node that takes no clients needs no hook where its pods' replies leave.
    let is_fit =
        facts.uplinks.contains_key(&ifindex) || !vip.ingress && network.links.get(&ifindex)?.mac.is_some();
    is_fit.then_some((range, ifindex))
}

/// An uplink with no address, and no route of the VIP's family. It was named, so some VIP must lie there.
fn bare_uplink(vip: IpAddr, facts: &PathFacts) -> Option<u32> {
    let network = facts.network;
    facts.uplinks.keys().copied().find(|ifindex| {
        let leads_there = |prefix: &IpNet| network.paths(*prefix).iter().any(|path| path.ifindex == *ifindex);
        !network.outward.iter().any(|(outward, _)| outward == ifindex)
            && !network.addresses.iter().any(|(own, on)| on == ifindex && is_routable((*own).into()))
            && !network.routes.keys().any(|prefix| {
                prefix.addr().is_ipv4() == vip.is_ipv4() && is_routable(*prefix) && leads_there(prefix)
            })
            && network.links.get(ifindex).is_some_and(|link| link.up)
    })
}

/// An address from each range that clients may be in.
fn clients(balancer: &Balancer, vip: IpAddr) -> Vec<IpAddr> {
    let Some(ranges) = &balancer.source_ranges else { return vec![far_away(vip)] };
    let of_family = ranges.iter().filter(|range| range.addr().is_ipv4() == vip.is_ipv4());
    of_family.map(|range| if range.prefix_len() == 0 { far_away(vip) } else { range.network() }).collect()
}

/// The route that the programs find for a reply.
fn reply_route<'a>(vip: IpAddr, client: IpAddr, facts: &'a PathFacts) -> Option<(IpNet, &'a [Route])> {
    // The kernel then refuses the lookup, and the programs use the agent's copy of the main table.
    if forwarding_switch(vip, facts).is_some() {
        return facts.network.route(client).map(|(prefix, _)| (prefix, facts.network.paths(prefix)));
    }
    let mut rules = facts.rules.iter().filter(|rule| rule.from.contains(&vip) && rule.to.contains(&client));
    rules.find_map(|rule| {
        let mut prefixes = std::iter::successors(Some(IpNet::from(client)), IpNet::supernet);
        let (prefix, paths) = prefixes.find_map(|prefix| rule.table.get_key_value(&prefix))?;
        // In IPv6, the kernel's lookup for BPF programs suppresses nothing.
        let length = rule.suppress_length.filter(|_| vip.is_ipv4());
        let is_suppressed = length.is_some_and(|most| u32::from(prefix.prefix_len()) <= most);
        (!is_suppressed).then_some((*prefix, paths.as_slice()))
    })
}

/// The sysctl that turns forwarding on for this family, if it is off.
fn forwarding_switch(like: IpAddr, facts: &PathFacts) -> Option<&'static str> {
    facts.forwarding_off.iter().copied().find(|name| name.starts_with("net.ipv4") == like.is_ipv4())
}

/// Gives `range` a default route of its own. Its own segment and the cluster stay with the main table.
fn commands(range: IpNet, ifindex: u32, facts: &PathFacts) -> String {
    let is_ipv4 = range.addr().is_ipv4();
    let (ip, name, table) =
        (if is_ipv4 { "ip" } else { "ip -6" }, facts.name(ifindex), FIRST_TABLE + ifindex);
    let defaults = facts.network.outward.iter().filter(|(outward, _)| *outward == ifindex);
    let known = defaults.filter_map(|(_, gateway)| *gateway).find(|gateway| gateway.is_ipv4() == is_ipv4);
    let (router, legend) = match known {
        Some(gateway) => (gateway.to_string(), ""),
        None => ("$ROUTER".to_owned(), ", where $ROUTER is the address of that network's router"),
    };
    let kept =
        Vec::from_iter([range].iter().chain(&cluster_ranges(range, facts)).map(IpNet::to_string)).join(" ");
    let forward = forwarding_switch(range.addr(), facts).map(|name| format!("; sysctl -w {name}=1"));
    format!(
        "run `{ip} route replace default via {router} dev {name} table {table}; \
         for to in {kept}; do {ip} rule add from {range} to $to lookup main priority {PRIORITY}; done; \
         {ip} rule add from {range} lookup {table} priority {}{}`{legend}",
        PRIORITY + 1,
        forward.unwrap_or_default()
    )
}

/// The nodes' segments and the ranges of pods, of the family of `range` and other than it.
fn cluster_ranges(range: IpNet, facts: &PathFacts) -> BTreeSet<IpNet> {
    let Some(cluster) = &facts.desired.cluster else { return BTreeSet::new() };
    let routes = cluster.nodes.values().flatten().filter_map(|node| facts.network.route(*node));
    let segments: BTreeSet<_> = routes.map(|(prefix, _)| prefix).filter(|it| it.prefix_len() != 0).collect();
    let all = segments.into_iter().chain(cluster.inside.iter().copied());
    all.filter(|it| it.addr().is_ipv4() == range.addr().is_ipv4() && *it != range).take(MOST_RANGES).collect()
}
