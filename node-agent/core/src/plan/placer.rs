//! Which balancers get into the maps, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::conflicts::{Refusal, Reservations, check_bfd_ports, check_snat};
use super::draft::{self, Draft, DraftContext};
use super::groups::Groups;
use super::host::NodeHops;
use super::output::{Placed, PlacedBalancers, Plan};
use super::take_over::TakeOvers;
use super::touched::Touched;
use crate::desired::{Balancer, Balancers, Desired, Place, PortRange};
use crate::family::Family;
use crate::image::Write;
use crate::network::Network;

pub(super) struct Placer {
    pub groups: Groups,
    pub placed: PlacedBalancers,
    reservations: Reservations,
    /// These are as of the last plan.
    desired: Balancers,
    overlaps: Arc<Overlaps>,
    node_hops: Arc<NodeHops>,
}

/// What a balancer's entries depend on of the other balancers.
#[derive(Default, PartialEq, Eq)]
struct Overlaps {
    shared_senders: BTreeSet<IpAddr>,
    take_overs: TakeOvers,
}

impl Placer {
    pub fn new(groups: Groups) -> Self {
        let (placed, reservations, desired, overlaps, node_hops) = Default::default();
        Self { groups, placed, reservations, desired, overlaps, node_hops }
    }

    pub fn place_balancers(
        &mut self,
        desired: &Desired,
        network: &Network,
        touched: &Touched,
        plan: &mut Plan,
    ) {
        let overlapping = touched.uids().into_iter().flatten().filter(|uid| self.may_overlap(uid, desired));
        // A balancer that is refused once more changes nothing.
        let (retried, changed): (Vec<_>, Vec<_>) = overlapping.partition(|uid| touched.only_retries(uid));
        let may_overlap = matches!(touched, Touched::All) || !changed.is_empty();
        self.desired = desired.balancers.clone();
        if matches!(touched, Touched::All) {
            self.node_hops = Arc::new(NodeHops::new(desired.cluster.as_deref(), network));
        }
        self.remove_unwanted(desired, touched, &mut plan.writes);
        let is_outdated = may_overlap && self.update_overlaps(desired);
        self.place_touched(desired, network, if is_outdated { &Touched::All } else { touched }, plan);
        // A sender may have been shared only with a config that has just been replaced, and a taker may have taken
        // ports or given them back.
        let has_got_in = retried.into_iter().any(|uid| !plan.refused.contains_key(uid));
        if (may_overlap || has_got_in) && self.update_overlaps(desired) {
            self.place_touched(desired, network, &Touched::All, plan);
        }
    }

    /// Whether a VIP or a backend has this address. The maps may hold groups whose configs are missing.
    pub fn uses(&self, address: IpAddr) -> bool {
        let is_in_config = |balancer: &Balancer| {
            balancer.vips.iter().any(|it| it.address == address)
                || balancer.backends.iter().any(|it| it.address == address)
        };
        let mut backends = self.groups.images.values().flat_map(|group| group.backends.values());
        self.placed.values().any(|placed| is_in_config(&placed.balancer))
            || backends.any(|backend| backend.address == address.into())
    }

    /// Whether a change of this balancer may change the [`Overlaps`].
    fn may_overlap(&self, uid: &str, desired: &Desired) -> bool {
        let configs =
            [desired.balancers.get(uid), self.desired.get(uid), self.placed.get(uid).map(|it| &it.balancer)];
        let has_servers = |balancer: &Balancer| balancer.backends.iter().any(|it| it.place == Place::Outside);
        configs.into_iter().flatten().any(|balancer| balancer.takes_over.is_some() || has_servers(balancer))
            || self.overlaps.take_overs.involves(uid, &self.groups)
    }

    /// Returns whether they have changed.
    fn update_overlaps(&mut self, desired: &Desired) -> bool {
        let take_overs = TakeOvers::new(self.wanted(desired), &desired.unconfigured, &self.groups);
        let overlaps = Arc::new(Overlaps { shared_senders: self.shared_senders(desired), take_overs });
        std::mem::replace(&mut self.overlaps, overlaps) != self.overlaps
    }

    /// The configs in the maps count too, because they keep running if their replacements are refused.
    fn shared_senders(&self, desired: &Desired) -> BTreeSet<IpAddr> {
        let placed = draft::shared_senders(self.placed.values().map(|placed| placed.balancer.as_ref()));
        &placed | &draft::shared_senders(self.wanted(desired).map(Arc::as_ref))
    }

    fn remove_unwanted(&mut self, desired: &Desired, touched: &Touched, writes: &mut Vec<Write>) {
        let is_wanted =
            |uid: &String| desired.balancers.contains_key(uid) || desired.unconfigured.contains(uid);
        let ids = |uid: &String| Family::BOTH.map(|family| self.groups.id(uid, family)).into_iter().flatten();
        let unwanted: BTreeSet<_> = match touched.uids() {
            Some(uids) => {
                let gone: Vec<_> = uids.filter(|uid| !is_wanted(uid)).collect();
                gone.iter().for_each(|uid| drop(self.placed.remove(*uid)));
                gone.into_iter().flat_map(ids).collect()
            }
            None => {
                self.placed.retain(|uid, _| is_wanted(uid));
                let wanted: BTreeSet<_> =
                    desired.balancers.keys().chain(&desired.unconfigured).flat_map(ids).collect();
                self.groups.images.keys().copied().filter(|id| !wanted.contains(id)).collect()
            }
        };
        for id in unwanted {
            self.reservations.release(&self.groups.images[&id]);
            self.groups.remove(id, writes);
        }
    }

    /// The desired balancers, and the last good config of each unconfigured one.
    fn wanted<'a>(&'a self, desired: &'a Desired) -> impl Iterator<Item = &'a Arc<Balancer>> + Clone {
        let unconfigured = desired.unconfigured.iter().filter(|uid| !desired.balancers.contains_key(*uid));
        desired.balancers.values().chain(unconfigured.filter_map(|uid| Some(&self.placed.get(uid)?.balancer)))
    }

    /// Those of [`Self::wanted`] whose entries may not be the right ones, in the same order.
    fn waiting(&self, desired: &Desired, touched: &Touched) -> Vec<Arc<Balancer>> {
        let Some(uids) = touched.uids() else { return self.wanted(desired).cloned().collect() };
        let waiting = uids.filter_map(|uid| {
            let placed = self.placed.get(uid).map(|placed| &placed.balancer);
            let wanted = desired.balancers.get(uid).or(placed)?;
            let is_placed = placed.is_some_and(|it| Arc::ptr_eq(it, wanted));
            (touched.outdates(uid) || touched.retries(uid) || !is_placed).then_some(wanted)
        });
        let mut waiting: Vec<_> = waiting.cloned().collect();
        waiting.sort_by_key(|balancer| !desired.balancers.contains_key(&balancer.uid));
        waiting
    }

    fn place_touched(&mut self, desired: &Desired, network: &Network, touched: &Touched, plan: &mut Plan) {
        let (overlaps, node_hops) = (Arc::clone(&self.overlaps), Arc::clone(&self.node_hops));
        let context = DraftContext {
            network,
            cluster: desired.cluster.as_deref(),
            node_hops: &node_hops,
            roles: &desired.roles,
            shared_senders: &overlaps.shared_senders,
            take_overs: &overlaps.take_overs,
        };
        let mut waiting = self.waiting(desired, touched);
        if matches!(touched, Touched::All) || !self.reservations.are_complete {
            self.reservations = Reservations::new(self.groups.images.values().map(Arc::as_ref), network);
        }
        // Placing one balancer may free what another waits for.
        let mut before = usize::MAX;
        while waiting.len() < before {
            before = waiting.len();
            plan.refused.clear();
            waiting.retain(|balancer| {
                let spares_bfd = if desired.runs_bfd { check_bfd_ports(balancer, network) } else { Ok(()) };
                let is_allowed = spares_bfd
                    .and(check_snat(balancer, &context))
                    .and(self.reservations.check(balancer, context.take_overs));
                let is_outdated = touched.outdates(&balancer.uid) || touched.retries(&balancer.uid);
                let placed = is_allowed
                    .and_then(|()| self.place(balancer, is_outdated, desired, &context, &mut plan.writes));
                placed.map_err(|refusal| plan.refused.insert(balancer.uid.clone(), refusal)).is_err()
            });
            if waiting.len() == before && self.release_swaps(&waiting, &plan.refused) {
                before = usize::MAX;
            }
        }
        // The last good config runs on, so it must still follow the network.
        for uid in plan.refused.keys().filter(|uid| touched.outdates(uid)) {
            if let Some(last_good) = self.placed.get(uid).map(|placed| Arc::clone(&placed.balancer)) {
                let _ = self.place(&last_good, true, desired, &context, &mut plan.writes);
            }
        }
    }

    /// Balancers that swap addresses or ports each wait for the other. This releases what they hold, and
    /// returns whether there were any.
    fn release_swaps(&mut self, waiting: &[Arc<Balancer>], refused: &BTreeMap<String, Refusal>) -> bool {
        let Self { reservations, overlaps, .. } = self;
        let is_contested =
            |one: &Balancer| waiting.iter().any(|other| one.uid != other.uid && one.overlaps(other));
        let mut moving: Vec<_> = waiting
            .iter()
            .filter(|one| matches!(refused[&one.uid], Refusal::Taken(_)) && !is_contested(one))
            .collect();
        let mut before = usize::MAX;
        while moving.len() < before {
            before = moving.len();
            let groups: BTreeSet<_> = moving
                .iter()
                .flat_map(|balancer| Family::BOTH.map(|family| family.identity(&balancer.uid)))
                .collect();
            moving.retain(|balancer| {
                reservations
                    .conflicts(balancer, &overlaps.take_overs)
                    .all(|(_, group)| groups.contains(&group))
            });
        }
        for balancer in &moving {
            Family::BOTH
                .into_iter()
                .for_each(|family| reservations.release(self.groups.image(&balancer.uid, family)));
        }
        reservations.are_complete &= moving.is_empty();
        !moving.is_empty()
    }

    /// Unless it `is_outdated`, the entries that it has in the maps are right for the config that they were made from.
    fn place(
        &mut self,
        balancer: &Arc<Balancer>,
        is_outdated: bool,
        desired: &Desired,
        context: &DraftContext,
        writes: &mut Vec<Write>,
    ) -> Result<(), Refusal> {
        let uid = &balancer.uid;
        let earlier = self.placed.get(uid).filter(|_| !is_outdated).map(Arc::as_ref);
        let draft = |family| Draft::new(balancer, family, (self.groups.image(uid, family), earlier), context);
        let drafts: Vec<_> = Family::BOTH.into_iter().filter_map(draft).collect();
        let known = self.groups.check_room(uid, &drafts)?;
        let frontends = drafts.iter().flat_map(|draft| &draft.frontends);
        let served: BTreeSet<_> = frontends.map(|frontend| frontend.port.number()).collect();
        let is_taken_over = |ports: &PortRange| !balancer.vips.is_empty() && !served.contains(&ports.first);
        let taken_over = balancer.ports.iter().copied().filter(is_taken_over).collect();
        for family in Family::BOTH {
            let Some(id) = self.groups.id(uid, family) else { continue };
            self.reservations.release(&self.groups.images[&id]);
            if drafts.iter().all(|draft| draft.family != family) {
                self.groups.remove(id, writes);
            }
        }
        // `collect` would keep the drafts' far larger allocation.
        let mut groups = Vec::with_capacity(drafts.len());
        for (draft, known) in drafts.into_iter().zip(known) {
            groups.push(self.groups.put(balancer, draft, known, writes));
        }
        groups.iter().for_each(|group| self.reservations.hold(&self.groups.images[&group.id]));
        // A last good config keeps the health that it had.
        let is_current = desired.balancers.get(uid).is_some_and(|current| Arc::ptr_eq(current, balancer));
        let health =
            if is_current { desired.health.get(uid) } else { self.placed.get(uid).map(|it| &it.health) };
        let placed = Placed {
            balancer: Arc::clone(balancer),
            health: health.cloned().unwrap_or_default(),
            groups,
            taken_over,
        };
        self.placed.insert(uid.clone(), Arc::new(placed));
        Ok(())
    }
}
