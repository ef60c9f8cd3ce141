//! Which balancers get into the maps, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ulb_layout::{Frontend, GroupId};

use super::conflicts::{Refusal, Reservations, check_bfd_ports, check_snat};
use super::draft::{self, Draft, DraftContext};
use super::groups::Groups;
use super::output::{Placed, Plan};
use super::take_over::TakeOvers;
use crate::desired::{Balancer, Cluster, Desired, PortRange, Roles};
use crate::family::Family;
use crate::hooks::Needs;
use crate::image::Write;
use crate::network::Network;

pub(super) struct Placer {
    pub groups: Groups,
    /// By UID.
    pub placed: BTreeMap<String, Arc<Placed>>,
    /// A cache of each group's needs.
    needs: BTreeMap<GroupId, Needs>,
    last: Option<SharedInputs>,
}

/// While these stay the same, so do the entries of a balancer that did not change.
struct SharedInputs {
    network: Arc<Network>,
    cluster: Option<Arc<Cluster>>,
    roles: Arc<Roles>,
    overlaps: Overlaps,
}

/// What a balancer's entries depend on of the other balancers.
#[derive(Clone, PartialEq, Eq)]
struct Overlaps {
    shared_senders: BTreeSet<IpAddr>,
    take_overs: TakeOvers,
}

impl Placer {
    pub fn new(groups: Groups) -> Self {
        Self { groups, placed: BTreeMap::new(), needs: BTreeMap::new(), last: None }
    }

    /// Returns whether nothing has changed but balancers.
    pub fn place_balancers(&mut self, desired: &Desired, network: &Arc<Network>, plan: &mut Plan) -> bool {
        self.remove_unwanted(desired, &mut plan.writes);
        let overlaps = self.overlaps(desired);
        let mut settled = self.place_all(desired, network, overlaps.clone(), plan);
        // A sender may have been shared only with a config that has just been replaced, and a taker may have taken
        // ports or given them back.
        let now = self.overlaps(desired);
        if now != overlaps {
            settled &= self.place_all(desired, network, now, plan);
        }
        settled
    }

    /// What all groups together need of the host.
    pub fn needs(&mut self, network: &Network) -> Needs {
        let mut needs = Needs::default();
        for (id, image) in &self.groups.images {
            needs.add(self.needs.entry(*id).or_insert_with(|| Needs::of(image, network)));
        }
        needs.replace_bridges_by_their_ports(network);
        needs
    }

    pub fn frontends(&self) -> impl Iterator<Item = &Frontend> {
        self.groups.images.values().flat_map(|group| group.frontends.values())
    }

    fn overlaps(&self, desired: &Desired) -> Overlaps {
        let take_overs = TakeOvers::new(self.wanted(desired), &desired.unconfigured, &self.groups);
        Overlaps { shared_senders: self.shared_senders(desired), take_overs }
    }

    /// The configs in the maps count too, because they keep running if their replacements are refused.
    fn shared_senders(&self, desired: &Desired) -> BTreeSet<IpAddr> {
        let placed = draft::shared_senders(self.placed.values().map(|placed| placed.balancer.as_ref()));
        &placed | &draft::shared_senders(self.wanted(desired).map(Arc::as_ref))
    }

    /// Returns whether nothing changed but balancers.
    fn place_all(
        &mut self,
        desired: &Desired,
        network: &Arc<Network>,
        overlaps: Overlaps,
        plan: &mut Plan,
    ) -> bool {
        let (cluster, roles) = (desired.cluster.clone(), Arc::clone(&desired.roles));
        let inputs = SharedInputs { network: Arc::clone(network), cluster, roles, overlaps };
        let settled = self.last.as_ref().is_some_and(|last| {
            Arc::ptr_eq(&last.network, network)
                && last.cluster == inputs.cluster
                && last.roles == inputs.roles
                && last.overlaps == inputs.overlaps
        });
        if !settled {
            self.needs.clear();
        }
        self.place_changed(desired, &inputs, settled, plan);
        self.last = Some(inputs);
        settled
    }

    fn remove_unwanted(&mut self, desired: &Desired, writes: &mut Vec<Write>) {
        let uids = desired.balancers.keys().chain(&desired.unconfigured);
        let groups = &self.groups;
        let wanted: BTreeSet<_> =
            uids.flat_map(|uid| Family::BOTH.map(|family| groups.id(uid, family))).collect();
        let unwanted: Vec<_> =
            groups.images.keys().copied().filter(|id| !wanted.contains(&Some(*id))).collect();
        for id in unwanted {
            self.groups.remove(id, writes);
            self.needs.remove(&id);
        }
        self.placed
            .retain(|uid, _| desired.balancers.contains_key(uid) || desired.unconfigured.contains(uid));
    }

    /// The desired balancers, and the last good config of each unconfigured one.
    fn wanted<'a>(&'a self, desired: &'a Desired) -> impl Iterator<Item = &'a Arc<Balancer>> + Clone {
        let unconfigured = desired.unconfigured.iter().filter(|uid| !desired.balancers.contains_key(*uid));
        desired.balancers.values().chain(unconfigured.filter_map(|uid| Some(&self.placed.get(uid)?.balancer)))
    }

    fn place_changed(&mut self, desired: &Desired, inputs: &SharedInputs, settled: bool, plan: &mut Plan) {
        let context = DraftContext {
            network: &inputs.network,
            cluster: inputs.cluster.as_deref(),
            roles: &inputs.roles,
            shared_senders: &inputs.overlaps.shared_senders,
            take_overs: &inputs.overlaps.take_overs,
        };
        let is_placed = |balancer: &Arc<Balancer>| {
            settled
                && self.placed.get(&balancer.uid).is_some_and(|last| Arc::ptr_eq(&last.balancer, balancer))
        };
        let mut waiting: Vec<_> =
            self.wanted(desired).filter(|balancer| !is_placed(balancer)).cloned().collect();
        let mut reservations = Reservations::new(
            self.groups.images.values().map(Arc::as_ref),
            &inputs.network,
            context.take_overs,
        );
        // Placing one balancer may free what another waits for.
        let mut before = usize::MAX;
        while waiting.len() < before {
            before = waiting.len();
            plan.refused.clear();
            waiting.retain(|balancer| {
                let spares_bfd =
                    if desired.runs_bfd { check_bfd_ports(balancer, &inputs.network) } else { Ok(()) };
                let is_allowed =
                    spares_bfd.and(check_snat(balancer, &context)).and(reservations.check(balancer));
                let placed = is_allowed.and_then(|()| {
                    self.place(balancer, desired, &context, &mut reservations, &mut plan.writes)
                });
                placed.map_err(|refusal| plan.refused.insert(balancer.uid.clone(), refusal)).is_err()
            });
            if waiting.len() == before && self.release_swaps(&waiting, &plan.refused, &mut reservations) {
                before = usize::MAX;
            }
        }
        // The last good config runs on, so it must still follow the network.
        for uid in plan.refused.keys().filter(|_| !settled) {
            if let Some(last_good) = self.placed.get(uid).map(|placed| Arc::clone(&placed.balancer)) {
                let _ = self.place(&last_good, desired, &context, &mut reservations, &mut plan.writes);
            }
        }
    }

    /// Balancers that swap addresses or ports each wait for the other. This releases what they hold, and
    /// returns whether there were any.
    fn release_swaps(
        &self,
        waiting: &[Arc<Balancer>],
        refused: &BTreeMap<String, Refusal>,
        reservations: &mut Reservations,
    ) -> bool {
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
                reservations.conflicts(balancer).all(|(_, group)| groups.contains(&group))
            });
        }
        for balancer in &moving {
            Family::BOTH
                .into_iter()
                .for_each(|family| reservations.release(self.groups.image(&balancer.uid, family)));
        }
        !moving.is_empty()
    }

    fn place(
        &mut self,
        balancer: &Arc<Balancer>,
        desired: &Desired,
        context: &DraftContext,
        reservations: &mut Reservations,
        writes: &mut Vec<Write>,
    ) -> Result<(), Refusal> {
        let uid = &balancer.uid;
        let draft = |family| Draft::new(balancer, family, self.groups.image(uid, family), context);
        let drafts: Vec<_> = Family::BOTH.into_iter().filter_map(draft).collect();
        self.groups.check_room(uid, &drafts)?;
        let frontends = drafts.iter().flat_map(|draft| &draft.frontends);
        let served: BTreeSet<_> = frontends.map(|frontend| frontend.port.number()).collect();
        let is_taken_over = |ports: &PortRange| !balancer.vips.is_empty() && !served.contains(&ports.first);
        let taken_over = balancer.ports.iter().copied().filter(is_taken_over).collect();
        for family in Family::BOTH {
            let Some(id) = self.groups.id(uid, family) else { continue };
            self.needs.remove(&id);
            reservations.release(&self.groups.images[&id]);
            if drafts.iter().all(|draft| draft.family != family) {
                self.groups.remove(id, writes);
            }
        }
        let groups: Vec<_> = drafts.into_iter().map(|draft| self.groups.put(draft, writes)).collect();
        groups.iter().for_each(|group| reservations.hold(&self.groups.images[&group.id]));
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
