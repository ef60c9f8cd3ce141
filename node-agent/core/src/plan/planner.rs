//! The planner: places the balancers, and then derives the indexes and the host's entries from them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ulb_layout::{BackendId, Endpoint, LOOPBACK, Port};

use super::aliases::Aliases;
use super::derived::Derived;
use super::groups::{Capacity, Groups};
use super::host::HandOffDevice;
use super::host_planner::HostPlanner;
use super::ids::Retired;
use super::output::{PlacedBalancers, Plan};
use super::placer::Placer;
use super::touched::{Touched, are_alike};
use super::transfer::{self, Transfer};
use crate::desired::Desired;
use crate::hooks::Needs;
use crate::image::{GroupImages, Image, Indexes, Write};
use crate::network::{Link, Network};

/// Keeps an image of the maps, on the assumption that each plan is written in full. After a failed
/// write, make a new planner from what the maps really hold.
///
/// A plan works only on the balancers that have changed since the last one. [`Touched`] says which those are.
pub struct Planner {
    placer: Placer,
    indexes: Indexes,
    host: HostPlanner,
    derived: Derived,
    sender_limit: usize,
    last: Option<LastPlan>,
}

struct LastPlan {
    desired: Desired,
    network: Arc<Network>,
    device: Option<HandOffDevice>,
    refused: BTreeSet<String>,
    /// See [`Needs::neighbours`].
    neighbours: BTreeSet<(u32, IpAddr)>,
}

impl Planner {
    /// The tables must name no backend that `image` lacks, since its id is taken to be free.
    pub fn new(image: Image, capacity: Capacity) -> Self {
        let host = HostPlanner { image: image.host };
        Self {
            placer: Placer::new(Groups::new(image.groups, capacity)),
            derived: Derived::new(&image.indexes, &host.image),
            indexes: image.indexes,
            host,
            sender_limit: capacity.senders as usize,
            last: None,
        }
    }

    pub fn plan(&mut self, desired: &Desired, network: &Arc<Network>, device: Option<HandOffDevice>) -> Plan {
        let mut plan = Plan::default();
        let last = self.last.take();
        let has_same_network = last.as_ref().is_some_and(|last| Arc::ptr_eq(&last.network, network));
        let cluster = desired.cluster.as_deref();
        let has_same_routes = has_same_network
            || last
                .as_ref()
                .is_some_and(|last| are_alike([&last.network, network], cluster, &last.neighbours));
        let touched = last.as_ref().map_or(Touched::All, |last| {
            let touched = Touched::between(&last.desired, desired, &last.refused);
            if has_same_routes {
                return touched;
            }
            touched.and_network([&last.network, network], cluster, &self.placer)
        });
        let is_settled = has_same_network && !matches!(touched, Touched::All);
        let before = self.placer.groups.images.clone();
        self.placer.place_balancers(desired, network, &touched, &mut plan);
        plan.transfers = Transfer::between(&before, &self.placer.groups.images);

        if matches!(touched, Touched::All) {
            self.derived = Derived::new(&self.indexes, &self.host.image);
        } else if !has_same_routes {
            self.derived.follow_network(&self.host.image, network);
        }
        self.derived.follow(&self.placer, network);
        self.derived.indexes.plan(&mut self.indexes, self.sender_limit, &mut plan.writes);
        plan.needs = self.derived.needs.total(network);
        plan.exits = self.exits(&plan.needs, network, device);
        if !is_settled || last.is_some_and(|last| last.device != device) {
            self.host.plan_cluster(desired, network, device, &mut plan.writes);
        }
        let lacks_a_config = desired.unconfigured.iter().any(|uid| !self.placer.placed.contains_key(uid));
        self.derived.vips.plan(&mut self.host.image.vips, (desired, network), lacks_a_config, &mut plan);
        self.host.plan_routes(network, is_settled, &mut plan);
        plan.writes.sort_by_key(Write::phase);
        transfer::keep_old_ports(&plan.transfers, &before, &mut plan.writes);

        let (refused, neighbours) = (plan.refused.keys().cloned().collect(), plan.needs.neighbours.clone());
        self.last = Some(LastPlan {
            desired: desired.clone(),
            network: Arc::clone(network),
            device,
            refused,
            neighbours,
        });
        plan
    }

    fn exits(&self, needs: &Needs, network: &Network, device: Option<HandOffDevice>) -> BTreeSet<u32> {
        let has_backend_on_host = self.has_backend_on_host(network);
        let mut exits =
            if has_backend_on_host { Aliases::new(network).interfaces() } else { BTreeSet::new() };
        // Only on a cluster does loopback accept what the programs hand back to it.
        if device.is_some() && (has_backend_on_host || needs.has_own_vip) {
            exits.insert(LOOPBACK);
        }
        if needs.has_pod_without_veth {
            let is_tunnel = |link: &Link| matches!(link.kind.as_deref(), Some("vxlan" | "geneve"));
            let tunnels =
                network.links.iter().filter(|(_, link)| is_tunnel(link)).map(|(ifindex, _)| *ifindex);
            exits.extend(tunnels.filter(|tunnel| device.is_none_or(|own| own.ifindex != *tunnel)));
        }
        exits
    }

    fn has_backend_on_host(&self, network: &Network) -> bool {
        network
            .addresses
            .keys()
            .any(|own| self.indexes.senders.contains_key(&Endpoint::new((*own).into(), Port::NONE)))
    }

    /// What the maps hold for each group.
    pub fn groups(&self) -> &GroupImages {
        &self.placer.groups.images
    }

    /// An unconfigured balancer that this planner never saw is not among them.
    pub fn placed(&self) -> &PlacedBalancers {
        &self.placer.placed
    }

    /// The ids that fell out of use since the last call.
    pub fn take_retired(&mut self) -> Retired {
        self.placer.groups.take_retired()
    }

    /// Frees ids that no table names any more.
    pub fn release(&mut self, swept: &Retired) -> Vec<Write> {
        self.placer.groups.release(swept);
        let groups = swept.groups.iter().map(|id| Write::ResetGroupCounters(*id));
        groups.chain(swept.backends.iter().map(|id| Write::ResetBackendCounters(*id))).collect()
    }

    /// From each backend's id before a change of affinity to its id after, since the last call.
    pub fn take_renumbered(&mut self) -> BTreeMap<BackendId, BackendId> {
        std::mem::take(&mut self.placer.groups.renumbered)
    }
}
