//! The kernel routes of `announce.mode: Route`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::network::Network;

const MAIN_TABLE: u32 = 254;

/// Bypasses sort first. Add routes in this order and remove them in reverse, so that no packet meets a blackhole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostRoute {
    pub kind: HostRouteKind,
    pub table: u32,
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostRouteKind {
    /// Calico's BIRD reads only the main table, where a blackhole would swallow the node's own packets to the
    /// address. This better route, which daemons ignore, sends them the way that they took before.
    Bypass { ifindex: u32, gateway: Option<IpAddr> },
    /// The one for the daemon: a blackhole, so that the daemon gives its own address as the next hop.
    Exported,
}

/// `network` must not show these routes themselves.
pub fn host_routes(addresses: &BTreeSet<IpAddr>, table: u32, network: &Network) -> BTreeSet<HostRoute> {
    let of_address = |&address: &IpAddr| {
        let route = network.route(address).filter(|_| table == MAIN_TABLE);
        let bypass = route.map(|(_, it)| HostRouteKind::Bypass { ifindex: it.ifindex, gateway: it.gateway });
        bypass.into_iter().chain([HostRouteKind::Exported]).map(move |kind| HostRoute {
            kind,
            table,
            address,
        })
    };
    addresses.iter().flat_map(of_address).collect()
}
