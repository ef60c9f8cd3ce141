//! Whether this node is in a state to serve each balancer.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::desired::Config;
use crate::network::Network;
use crate::plan::PlacedBalancers;
use crate::programmed::Programmed;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readiness {
    /// The engine has not tried the balancer yet.
    #[default]
    Pending,
    Programmed,
    /// An older revision runs.
    Outdated,
    Broken,
    /// The interface by which its clients or the other nodes come has no link.
    LinkDown,
}

impl Readiness {
    /// Whether the table can take the balancer's associations.
    pub(super) fn runs(self) -> bool {
        matches!(self, Self::Programmed | Self::Outdated)
    }
}

/// When an interface goes down, another interface's default route covers its addresses, and nothing
/// looks wrong. So the tracker remembers the route that each announced address had.
#[derive(Debug, Default)]
pub struct ReadinessTracker {
    routes: BTreeMap<IpAddr, (IpNet, u32)>,
}

impl ReadinessTracker {
    /// Returns each balancer's readiness, by UID.
    pub fn update(
        &mut self,
        config: &Config,
        programmed: Option<&Programmed>,
        placed: &PlacedBalancers,
        network: &Network,
    ) -> BTreeMap<String, Readiness> {
        let is_down = |ifindex: &u32| network.links.get(ifindex).is_some_and(|link| !link.up);
        let own = config.cluster.as_ref().and_then(|cluster| cluster.nodes.get(&cluster.this_node)?.first());
        let is_cut_off = own.and_then(|address| network.addresses.get(address)).is_some_and(is_down);

        let before = std::mem::take(&mut self.routes);
        let mut all = BTreeMap::new();
        for (uid, balancer) in &config.balancers {
            let mut is_link_down = is_cut_off;
            for address in balancer.vips.iter().filter(|_| balancer.announce).map(|vip| vip.address) {
                let lost = before.get(&address).copied().filter(|(_, ifindex)| is_down(ifindex));
                let route = route_to(address, lost, network);
                is_link_down |= route.is_some_and(|(_, ifindex)| is_down(&ifindex));
                self.routes.extend(route.map(|route| (address, route)));
            }
            let result = programmed.and_then(|all| Some((&all.problem, &all.balancers.get(uid)?.result)));
            let readiness = match result {
                _ if is_link_down => Readiness::LinkDown,
                None => Readiness::Pending,
                Some((None, Ok(_))) => Readiness::Programmed,
                Some((None, Err(_))) if placed.contains_key(uid) => Readiness::Outdated,
                Some(_) => Readiness::Broken,
            };
            all.insert(uid.clone(), readiness);
        }
        all
    }
}

/// A route that went with its link still counts, unless the address's segment is now on another link.
fn route_to(address: IpAddr, lost: Option<(IpNet, u32)>, network: &Network) -> Option<(IpNet, u32)> {
    let working = network.route(address);
    let length = working.map_or(0, |(prefix, _)| prefix.prefix_len());
    let mut linkless = network.linkless.iter().map(|(prefix, ifindex)| (*prefix, *ifindex));
    let lost = lost
        .or_else(|| linkless.find(|(prefix, _)| prefix.contains(&address) && prefix.prefix_len() > length));
    let has_moved =
        |prefix: &IpNet| working.is_some_and(|(_, it)| it.gateway.is_none()) && length >= prefix.prefix_len();
    lost.filter(|(prefix, _)| !has_moved(prefix)).or(working.map(|(prefix, route)| (prefix, route.ifindex)))
}

#[cfg(test)]
mod tests;
