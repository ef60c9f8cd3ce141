//! Adds the pods' veths to the planner's view of the network.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use tracing::warn;
use ulb_core::collections::{Sign, Tally};
use ulb_core::desired::{Backend, Balancers, Desired, Edit, Place};
use ulb_core::network::Network;

use crate::netlink::veths_by_peer_address;

/// The kernel tells the host nothing when a pod gets its address. But a pod has that before it is a backend,
/// so it is enough to look when the local backends or the interfaces change.
#[derive(Default)]
pub struct Veths {
    balancers: Balancers,
    /// The addresses of their backends on this node.
    local: Tally<IpAddr>,
    plain: Arc<Network>,
    with_veths: Arc<Network>,
}

impl Veths {
    /// Returns the same `Arc` while nothing changes, which spares the planner its work.
    pub fn add_to(&mut self, network: &Arc<Network>, desired: &Desired) -> Arc<Network> {
        let is_pod = |address: &IpAddr| !network.addresses.contains_key(address);
        let has_new_links = !Arc::ptr_eq(network, &self.plain)
            && (!network.links.keys().eq(self.plain.links.keys())
                || network.has_other_addresses_than(&self.plain, |address| self.local.contains(&address)));
        let is_stale = self.follow(desired).iter().any(is_pod)
            || has_new_links && self.local.iter().any(|(address, _)| is_pod(address));
        let found = is_stale.then(find).flatten();
        let changed = found.filter(|veths| *veths != self.with_veths.veths);
        if changed.is_some() || !Arc::ptr_eq(network, &self.plain) {
            let veths = changed.unwrap_or_else(|| self.with_veths.veths.clone());
            self.with_veths = Arc::new(Network { veths, ..Network::clone(network) });
        }
        self.plain = Arc::clone(network);
        Arc::clone(&self.with_veths)
    }

    /// Returns the addresses of the local backends that are new.
    fn follow(&mut self, desired: &Desired) -> Vec<IpAddr> {
        let Some(cluster) = &desired.cluster else { return Vec::new() };
        let (mut gone, mut come) = (Vec::new(), Vec::new());
        for change in desired.balancers.changes_since(&self.balancers) {
            let [old, new] =
                [change.old, change.new].map(|it| it.map(|it| it.backends.clone()).unwrap_or_default());
            for edit in new.edits_since(&old) {
                match edit {
                    Edit::Kept { .. } => {}
                    Edit::Removed(index) => gone.extend(address_on(&cluster.this_node, &old[index])),
                    Edit::Added(index) => come.extend(address_on(&cluster.this_node, &new[index])),
                }
            }
        }
        self.balancers = desired.balancers.clone();
        if come == gone {
            return Vec::new();
        }
        let new = come.iter().copied().filter(|address| !self.local.contains(address)).collect();
        come.into_iter().for_each(|address| self.local.count(Sign::Add, address));
        gone.into_iter().for_each(|address| self.local.count(Sign::Remove, address));
        new
    }
}

fn find() -> Option<BTreeMap<IpAddr, u32>> {
    veths_by_peer_address().inspect_err(|error| warn!("can't find the pods' veths: {error:#}")).ok()
}

fn address_on(node: &str, backend: &Backend) -> Option<IpAddr> {
    matches!(&backend.place, Place::Node(own) if own == node).then_some(backend.address)
}
