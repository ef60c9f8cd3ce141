//! The agent's part in `delivery: Redirect`: reading the pods' ends of their veths, and keeping `POD_VETHS`.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::warn;
use ulb_core::collections::diff;
use ulb_core::desired::{Balancers, Desired};
use ulb_core::image::{GroupImage, GroupImages};
use ulb_core::network::{Network, VethClaim};
use ulb_core::pod_veths::{ListedPods, PodVeths, Sighting, listed_pods};
use ulb_core::presence::PodHash;
use ulb_layout::PodVeth;

use crate::dataplane::Maps;
use crate::netlink::peers_by_address;

/// The host hears nothing when a pod changes its address, MAC address or MTU.
const LOOK_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Redirects {
    balancers: Balancers,
    pods: ListedPods,
    veths: PodVeths,
    claims: BTreeMap<PodHash, VethClaim>,
    next_look: Option<Instant>,
    plain: Arc<Network>,
    with_claims: Arc<Network>,
    groups: GroupImages,
    /// What `POD_VETHS` should hold for `groups`, by backend id.
    wanted: BTreeMap<u32, (IpAddr, PodVeth)>,
    /// The ids at which it may differ from that.
    unsettled: BTreeSet<u32>,
}

impl Redirects {
    /// `groups` are those that the maps hold.
    pub fn new(groups: &GroupImages, maps: &Maps) -> Result<Self> {
        let unsettled = maps.pod_veths.keys()?.into_iter().collect();
        Ok(Self { veths: PodVeths::inheriting(groups), unsettled, ..Self::default() })
    }

    /// Returns the same `Arc` while nothing changes.
    pub fn add_claims_to(&mut self, network: Arc<Network>, desired: &Desired, maps: &Maps) -> Arc<Network> {
        let is_touched = (desired.balancers.changes_since(&self.balancers))
            .any(|change| change.old.into_iter().chain(change.new).any(|balancer| balancer.redirects));
        self.balancers = desired.balancers.clone();
        let new_pods = is_touched.then(|| listed_pods(desired)).filter(|pods| *pods != self.pods);
        let has_new_pods = new_pods.map(|pods| self.pods = pods).is_some();
        if self.pods.is_empty() {
            (self.claims, self.next_look, self.plain, self.with_claims) = Default::default();
            return network;
        }
        let (has_changed, now) = (!Arc::ptr_eq(&network, &self.plain), Instant::now());
        let has_new_paths = has_changed
            && (network.links != self.plain.links
                || network.routes != self.plain.routes
                || !self.has_same_macs(&network));
        if has_new_pods || has_new_paths || self.is_due(now) {
            self.next_look = Some(now + LOOK_EVERY);
            self.look(&network, maps, now)
                .unwrap_or_else(|error| warn!("can't read the pods' interfaces: {error:#}"));
        }
        if has_changed || self.claims != self.with_claims.claims {
            self.with_claims = Arc::new(Network { claims: self.claims.clone(), ..Network::clone(&network) });
        }
        self.plain = network;
        Arc::clone(&self.with_claims)
    }

    /// Compares the pods' neighbour entries. A veth drops what is sent to its pod's former MAC address.
    fn has_same_macs(&self, network: &Network) -> bool {
        let addresses = BTreeSet::from_iter(self.pods.values().map(|pod| pod.address));
        let [old, new] = [&*self.plain, network]
            .map(|network| network.neighbours.iter().filter(|((_, address), _)| addresses.contains(address)));
        old.eq(new)
    }

    fn look(&mut self, network: &Network, maps: &Maps, now: Instant) -> Result<()> {
        let peers = peers_by_address(&self.pods.values().map(|pod| pod.address).collect())?;
        // A failed read proves no veth to be the same, which is the safe answer.
        let bound = LazyCell::new(|| maps.pod_veths.entries().unwrap_or_default());
        let seen = Sighting {
            peers: &peers,
            exists: &|veth| network.links.contains_key(&veth),
            is_bound: &|veth| bound.values().any(|[ifindex, _]| *ifindex == veth),
        };
        self.claims = self.veths.judge(&self.pods, &seen, now);
        Ok(())
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.next_look.is_some_and(|at| now >= at)
    }

    /// Enters the planned veths. Call it before the plan's writes.
    pub fn bind(&mut self, groups: &GroupImages, maps: &Maps) -> Result<()> {
        self.follow(groups);
        let mut missing = BTreeMap::new();
        for (id, (pod, veth)) in self.unsettled.iter().filter_map(|id| self.wanted.get_key_value(id)) {
            if maps.pod_veths.get(id)? != Some([veth.ifindex, 0]) {
                missing.insert(*id, (*pod, *veth));
            }
        }
        self.unsettled.retain(|id| missing.contains_key(id) || !self.wanted.contains_key(id));
        if missing.is_empty() { Ok(()) } else { bind_if_still_there(&missing, maps) }
    }

    /// Call it after the plan's writes, even if [`Self::bind`] has failed: that may be for lack of room.
    pub fn remove_unused(&mut self, maps: &Maps) -> Result<()> {
        let mut unused = self.unsettled.iter().filter(|id| !self.wanted.contains_key(id));
        unused.try_for_each(|id| maps.pod_veths.set(id, None))?;
        self.unsettled.retain(|id| self.wanted.contains_key(id));
        Ok(())
    }

    fn follow(&mut self, groups: &GroupImages) {
        let mut gained = Vec::new();
        // Without a pod or an entry, nothing is lost by looking at the changes later.
        if self.pods.is_empty() && self.wanted.is_empty() && self.unsettled.is_empty() {
            self.groups = GroupImages::default();
            return;
        }
        for change in groups.changes_since(&self.groups) {
            let [old, new] = [change.old, change.new].map(|it| it.map(|it| veths_of(it)).unwrap_or_default());
            for changed in diff(&old, &new, PartialEq::eq) {
                self.unsettled.insert(*changed.key);
                self.wanted.remove(changed.key);
                gained.extend(changed.new.map(|veth| (*changed.key, *veth)));
            }
        }
        self.wanted.extend(gained);
        self.groups = groups.clone();
    }
}

fn veths_of(group: &GroupImage) -> BTreeMap<u32, (IpAddr, PodVeth)> {
    let veths = group.backends.iter().filter_map(|(&id, entry)| {
        let (veth, _) = entry.redirect().filter(|(veth, _)| veth.ifindex != 0)?;
        Some((id.into(), (entry.address.into(), *veth)))
    });
    veths.collect()
}

/// The planner's view may be older than the interface that has the index now.
fn bind_if_still_there(missing: &BTreeMap<u32, (IpAddr, PodVeth)>, maps: &Maps) -> Result<()> {
    let peers = peers_by_address(&missing.values().map(|(pod, _)| *pod).collect())?;
    for (id, (pod, veth)) in missing {
        if peers.get(pod).is_some_and(|peer| (peer.veth, peer.mac) == (veth.ifindex, veth.pods_mac())) {
            match maps.pod_veths.put(id, &[veth.ifindex, 0]) {
                // The pod has just ended. Netlink will report that shortly.
                Err(error)
                    if error.downcast_ref().and_then(std::io::Error::raw_os_error) == Some(libc::EINVAL) => {}
                result => result.with_context(|| {
                    format!("can't redirect to {pod}: a node has room for {} such backends", PodVeth::MOST)
                })?,
            }
        }
    }
    Ok(())
}
