//! A routing table.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags, RouteType,
    RouteVia,
};
use ulb_core::network::Route;

use super::host_routes;
use super::nexthops::Nexthops;

/// Each prefix's routes, in the kernel's order.
#[derive(Default)]
pub struct Routes(BTreeMap<IpNet, Vec<RouteEntry>>);

#[derive(PartialEq)]
struct RouteEntry {
    metric: u32,
    /// This is empty for a route that forwards nothing, such as a blackhole.
    hops: Vec<RouteHop>,
}

#[derive(PartialEq)]
struct RouteHop {
    route: Route,
    dead: bool,
}

/// What an event did to the table.
pub enum RouteChange {
    None,
    Changed,
    /// Several routes share the prefix, and events don't say how the kernel ordered or joined them.
    Unclear,
}

impl Routes {
    pub fn push_dumped(&mut self, message: &RouteMessage, nexthops: &Nexthops) {
        if let Some((prefix, entry)) = parse(message, nexthops) {
            self.0.entry(prefix).or_insert_with(|| Vec::with_capacity(1)).push(entry);
        }
    }

    pub fn add(&mut self, message: &RouteMessage, nexthops: &Nexthops) -> RouteChange {
        let Some((prefix, entry)) = parse(message, nexthops) else { return RouteChange::None };
        match self.0.get(&prefix).map(Vec::as_slice) {
            None => {
                self.0.insert(prefix, vec![entry]);
                RouteChange::Changed
            }
            Some([only]) if *only == entry => RouteChange::None,
            Some(_) => RouteChange::Unclear,
        }
    }

    pub fn remove(&mut self, message: &RouteMessage, nexthops: &Nexthops) -> RouteChange {
        let Some((prefix, entry)) = parse(message, nexthops) else { return RouteChange::None };
        match self.0.get(&prefix).map(Vec::as_slice) {
            None => RouteChange::None,
            Some([only]) if *only == entry => {
                self.0.remove(&prefix);
                RouteChange::Changed
            }
            Some(_) => RouteChange::Unclear,
        }
    }

    pub fn lead_through(&self, ifindex: u32) -> bool {
        self.0.values().flatten().flat_map(|entry| &entry.hops).any(|hop| hop.route.ifindex == ifindex)
    }

    /// The interfaces and gateways that default routes lead through.
    pub fn outward(&self) -> BTreeSet<(u32, Option<IpAddr>)> {
        let defaults = self.0.iter().filter(|(prefix, _)| prefix.prefix_len() == 0).flat_map(|(_, all)| all);
        defaults.flat_map(|entry| &entry.hops).map(|hop| (hop.route.ifindex, hop.route.gateway)).collect()
    }

    /// The prefixes that have a route with no gateway on a link that is not up.
    pub fn linkless(&self, is_up: impl Fn(u32) -> bool) -> BTreeMap<IpNet, u32> {
        let linkless = self.0.iter().filter_map(|(&prefix, entries)| {
            let mut routes = entries.iter().flat_map(|entry| &entry.hops).map(|hop| hop.route);
            Some((prefix, routes.find(|route| route.gateway.is_none() && !is_up(route.ifindex))?.ifindex))
        });
        linkless.collect()
    }

    /// For each prefix, the usable hops of the usable route with the lowest metric. A blackhole has none.
    pub fn best(&self, is_up: impl Fn(u32) -> bool) -> impl Iterator<Item = (IpNet, Vec<Route>)> {
        let usable = move |entry: &RouteEntry| {
            let hops = entry.hops.iter().filter(|hop| !hop.dead && is_up(hop.route.ifindex));
            let paths: Vec<_> = hops.map(|hop| hop.route).collect();
            (!paths.is_empty() || entry.hops.is_empty()).then_some((entry.metric, paths))
        };
        self.0.iter().filter_map(move |(&prefix, entries)| {
            let (_, paths) = entries.iter().filter_map(&usable).min_by_key(|&(metric, _)| metric)?;
            Some((prefix, paths))
        })
    }
}

/// `None` unless it is a route that goes by the destination alone, and is not ulb's own.
fn parse(message: &RouteMessage, nexthops: &Nexthops) -> Option<(IpNet, RouteEntry)> {
    let header = &message.header;
    let conditional = header.tos != 0 || header.source_prefix_length != 0;
    if conditional || header.flags.contains(RouteFlags::Cloned) || host_routes::ours(message).is_some() {
        return None;
    }
    let mut destination: IpAddr = match header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut metric, mut mtu, mut hops) = (0, None, Vec::with_capacity(1));
    let mut object = None;
    let hop = |ifindex, attributes, dead| RouteHop {
        route: Route { ifindex, gateway: gateway(attributes), mtu: None },
        dead,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Metrics(metrics) => mtu = metrics.iter().find_map(path_mtu),
            RouteAttribute::NhId(id) => object = Some(*id),
            RouteAttribute::Oif(ifindex) => {
                hops.push(hop(*ifindex, &message.attributes, header.flags.contains(RouteFlags::Dead)));
            }
            RouteAttribute::MultiPath(paths) => hops.extend(paths.iter().map(|path| {
                hop(path.interface_index, &path.attributes, path.flags.contains(RouteNextHopFlags::Dead))
            })),
            _ => {}
        }
    }
    // With `net.ipv4.nexthop_compat_mode=0`, the kernel gives nothing but the object's id.
    if let Some(id) = object.filter(|_| hops.is_empty()) {
        hops.extend(nexthops.paths(id).map(|route| RouteHop { route, dead: false }));
    }
    if header.kind != RouteType::Unicast {
        hops.clear();
    }
    hops.iter_mut().for_each(|hop| hop.route.mtu = mtu);
    Some((IpNet::new(destination, header.destination_prefix_length).ok()?, RouteEntry { metric, hops }))
}

fn path_mtu(metric: &RouteMetric) -> Option<u32> {
    match metric {
        RouteMetric::Mtu(mtu) if *mtu != 0 => Some(*mtu),
        _ => None,
    }
}

pub(super) fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(address)) => Some((*address).into()),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}

pub(super) fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}
