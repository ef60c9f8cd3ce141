//! Which host routes this node announces, and where.

mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

pub use self::status::{NoRoute, RouteStatus, routed_vips};
use super::bgp::SessionStatus;
use crate::desired::{Balancer, PathAttributes, Routable, Routing};
use crate::family::Family;

/// The routes for one BGP peer.
pub type PeerRoutes = BTreeMap<IpAddr, Arc<PathAttributes>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    /// By the peer's name.
    pub bgp: BTreeMap<String, Arc<PeerRoutes>>,
    /// For the kernel's table.
    pub kernel: BTreeSet<IpAddr>,
    /// False while a new agent may yet find more routes to announce. Until then, an earlier agent's routes must
    /// stay. Once true, it stays true.
    pub is_complete: bool,
}

impl Routes {
    /// `balancers` are those in the maps. An address that several share gets the communities of all, and the
    /// highest local preference.
    pub fn new(balancers: &[&Balancer], routable: &Routable, peers: &[&str]) -> Self {
        let served = served_addresses(balancers);
        let mut bgp: BTreeMap<_, _> = peers.iter().map(|peer| (*peer, PeerRoutes::new())).collect();
        let mut kernel = BTreeSet::new();
        for balancer in balancers {
            let taken = balancer.vips.iter().filter(|vip| vip.ingress).map(|vip| vip.address);
            let addresses = taken.filter(|it| routable.addresses.contains(it) && served.contains(it));
            match &balancer.routing {
                None => {}
                Some(Routing::Kernel) => kernel.extend(addresses),
                Some(Routing::Bgp { peers, attributes }) => {
                    let attributes = Arc::new(attributes.clone());
                    let is_chosen = |peer: &str| peers.as_ref().is_none_or(|peers| peers.contains(peer));
                    for (_, routes) in bgp.iter_mut().filter(|(peer, _)| is_chosen(peer)) {
                        for address in addresses.clone() {
                            let route = routes.entry(address).and_modify(|it| merge(it, &attributes));
                            route.or_insert_with(|| Arc::clone(&attributes));
                        }
                    }
                }
            }
        }
        let bgp = bgp.into_iter().map(|(peer, routes)| (peer.to_owned(), Arc::new(routes))).collect();
        Self { bgp, kernel, is_complete: routable.is_complete }
    }
}

fn merge(into: &mut Arc<PathAttributes>, other: &PathAttributes) {
    let into = Arc::make_mut(into);
    into.communities.extend(&other.communities);
    into.large_communities.extend(&other.large_communities);
    into.local_preference = into.local_preference.max(other.local_preference);
}

/// The addresses behind which some balancer has a backend. The others are withdrawn, so that anycast moves on.
fn served_addresses(balancers: &[&Balancer]) -> BTreeSet<IpAddr> {
    let served = balancers.iter().flat_map(|balancer| {
        let addresses = balancer.vips.iter().map(|vip| vip.address);
        addresses.filter(|address| balancer.has_backend(Family::of(*address)))
    });
    served.collect()
}

/// The routes that have reached a BGP peer or the kernel's table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutesOut {
    pub addresses: BTreeSet<IpAddr>,
    /// Those of `addresses` that are in the kernel's table.
    pub in_kernel: BTreeSet<IpAddr>,
    /// The UID and VNI of each balancer that has a route out for every address with a backend, and for at least one.
    pub balancers: BTreeMap<String, u32>,
}

impl RoutesOut {
    pub fn new(balancers: &[&Balancer], sessions: &[SessionStatus], in_kernel: BTreeSet<IpAddr>) -> Self {
        let by_bgp: BTreeSet<_> = sessions.iter().flat_map(|session| &*session.announced).copied().collect();
        let served = served_addresses(balancers);
        let is_out = |balancer: &&&Balancer| {
            let out = match balancer.routing {
                None => return false,
                Some(Routing::Bgp { .. }) => &by_bgp,
                Some(Routing::Kernel) => &in_kernel,
            };
            let taken = balancer.vips.iter().filter(|vip| vip.ingress && served.contains(&vip.address));
            let mut needed = taken.peekable();
            needed.peek().is_some() && needed.all(|vip| out.contains(&vip.address))
        };
        let balancers = balancers.iter().filter(is_out).map(|it| (it.uid.clone(), it.vni)).collect();
        Self { addresses: &by_bgp | &in_kernel, in_kernel, balancers }
    }
}
