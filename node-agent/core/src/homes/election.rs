//! One node's part in the elections. It is told what happens and when, and reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::frozen::Frozen;
use super::peer::{Peer, Presence};
use super::rules::{Other, View};
use super::seats::{Seat, seats};
use super::{BEAT, BalancerId, Fitness, Health, Outcome, RESTART, Source, Standing, Status};
use crate::desired::{Desired, Homes, Roles};

/// A longer gap between steps means that this process was held up, and not that its peers were.
const STALL: Duration = Duration::from_millis(500);

pub struct Election {
    this_node: String,
    started: Instant,
    stepped: Instant,
    seats: Vec<Seat>,
    frozen: Frozen,
    leaving: bool,
    stopping: bool,
    /// By UID.
    health: BTreeMap<String, Health>,
    peers: BTreeMap<String, Peer>,
    /// The balancers on which this node has caught up since it became their candidate.
    caught_up: BTreeSet<BalancerId>,
    /// The roles that the maps held, until the first step has made them its own.
    inherited: bool,
    /// Until then a first claim waits, so that the quickest node does not take every new address.
    patient_until: Option<Instant>,
    stale: bool,
    outcome: Outcome,
}

impl Election {
    /// `inherited` is what the maps hold from an earlier agent, which has been `away` this long.
    pub fn new(this_node: String, mut inherited: Roles, away: Duration, now: Instant) -> Self {
        if away >= RESTART {
            // The others have gone on without it. An address it keeps until it sees who has that now.
            inherited.homes.clear();
        }
        let copied = inherited.homes.iter().filter(|(_, homes)| homes.has_copies);
        Self {
            this_node,
            started: now,
            stepped: now,
            seats: Vec::new(),
            frozen: Frozen::default(),
            leaving: false,
            stopping: false,
            health: BTreeMap::new(),
            peers: BTreeMap::new(),
            caught_up: copied.map(|(uid, _)| BalancerId::of(uid)).collect(),
            inherited: true,
            patient_until: None,
            stale: true,
            outcome: Outcome { roles: Arc::new(inherited), ..Outcome::default() },
        }
    }

    /// Must come before the first step.
    pub fn configure(&mut self, desired: &Desired) {
        let Some(cluster) = &desired.cluster else { return };
        let (seats, leaving) = (seats(desired, cluster), cluster.leaving.contains(&self.this_node));
        let (frozen, peers) = (Frozen::new(desired, cluster), self.peers.len());
        self.peers.retain(|name, _| cluster.nodes.contains_key(name));
        self.stale |=
            (&seats, leaving, &frozen, peers) != (&self.seats, self.leaving, &self.frozen, self.peers.len());
        (self.seats, self.leaving, self.frozen) = (seats, leaving, frozen);
    }

    pub fn set_health(&mut self, health: BTreeMap<String, Health>, now: Instant) {
        let was_unlinked = |uid| self.health.get(uid) == Some(&Health::Unlinked);
        if health.iter().any(|(uid, health)| *health != Health::Unlinked && was_unlinked(uid)) {
            self.peers.values_mut().for_each(|peer| peer.await_again(now));
        }
        self.stale |= self.health != health;
        self.health = health;
    }

    /// The agent is about to end, and perhaps the node with it.
    pub fn stop(&mut self) {
        (self.stopping, self.stale) = (true, true);
    }

    pub fn hear(&mut self, node: &str, status: &Arc<Status>, now: Instant) {
        let Some(peer) = self.peers.get_mut(node) else { return };
        peer.hear(now);
        if !Arc::ptr_eq(&peer.status, status) {
            (peer.status, self.stale) = (Arc::clone(status), true);
        }
    }

    /// The node's kernel has refused a connection: it runs, and its agent does not.
    pub fn refused(&mut self, node: &str, now: Instant) {
        self.peers.get_mut(node).into_iter().for_each(|peer| peer.refuse(now));
    }

    /// All that this node has caught up on from a [`Source`], and is following.
    pub fn copied(&mut self, node: &str, epoch: u64, balancers: BTreeSet<BalancerId>) {
        if let Some(peer) = self.peers.get_mut(node).filter(|peer| peer.epoch == epoch) {
            (peer.copied, self.stale) = (balancers, true);
        }
    }

    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// Call it after each event, and at least once a [`BEAT`]. Returns whether the outcome changed.
    pub fn step(&mut self, now: Instant) -> bool {
        let pause = now - replace(&mut self.stepped, now);
        for peer in self.peers.values_mut() {
            if pause > STALL {
                peer.excuse(pause, now);
            }
            let presence = peer.presence_at(now, self.started);
            if replace(&mut peer.presence, presence) != presence {
                peer.start_over();
                self.stale = true;
            }
        }
        let patience_is_over = self.patient_until.take_if(|until| *until <= now).is_some();
        if !take(&mut self.stale) && !patience_is_over {
            return false;
        }
        self.meet_candidates(now);
        let next = self.decide(now, patience_is_over);
        self.peers.retain(|name, peer| next.watched.get(name).map(|fellow| peer.fellow = *fellow).is_some());
        for (name, peer) in &mut self.peers {
            if self.outcome.sources.contains_key(name) && !next.sources.contains_key(name) {
                peer.start_over();
            }
        }
        self.inherited = false;
        replace(&mut self.outcome, next) != self.outcome
    }

    fn meet_candidates(&mut self, now: Instant) {
        for name in self.seats.iter().flat_map(|seat| seat.candidates.iter()) {
            if *name != self.this_node && !self.peers.contains_key(name) {
                self.peers.insert(name.clone(), Peer::new(now));
            }
        }
    }

    fn decide(&mut self, now: Instant, patience_is_over: bool) -> Outcome {
        let (mut roles, standings) =
            self.frozen.keep(&self.this_node, &self.outcome.roles, &self.seats, &self.peers);
        let (mut next, mut status) = (Outcome::default(), Status { standings, ..Status::default() });
        if !status.standings.is_empty() {
            for name in &self.frozen.successors {
                self.peers.entry(name.clone()).or_insert_with(|| Peer::new(now));
                next.watched.insert(name.clone(), false);
            }
        }
        let (mut caught_up, mut patient_until) = (BTreeSet::new(), self.patient_until);
        for seat in &self.seats {
            let before = seat.balancers.iter().find_map(|(_, uid)| self.outcome.roles.homes.get(uid));
            let view = self.view(seat, before.map(|homes| &**homes));
            let is_candidate = seat.candidates.contains(&self.this_node);
            let is_linked = self.healths(seat).all(|health| health != Health::Unlinked);
            let copying = if is_candidate && is_linked { self.running(seat) } else { Vec::new() };
            let has_caught_up = view.has_caught_up();
            for (id, uid) in seat.balancers.iter().filter(|_| is_candidate && is_linked) {
                if self.caught_up.contains(id) || has_caught_up && copying.contains(id) {
                    caught_up.insert(*id);
                } else if copying.contains(id) {
                    next.catching_up.insert(uid.clone());
                }
            }

            let mut own = self.standing(seat, &caught_up);
            let is_first_claim = own.term == 0 && !before.is_some_and(|homes| homes.announcing);
            (own.term, own.home) = match seat.is_announced() {
                _ if !is_linked => (0, false),
                true => (view.term(&own), false),
                false => (0, view.is_home(&own)),
            };
            if is_first_claim && own.term != 0 && !patience_is_over {
                (own.term, patient_until) = (0, patient_until.or(Some(now + BEAT)));
            }

            let homes = if seat.is_announced() { view.announced_home(&own) } else { view.shared_homes(&own) };
            for (id, uid) in &seat.balancers {
                let homes = Homes { has_copies: caught_up.contains(id) && !self.stopping, ..homes.clone() };
                let same = self.outcome.roles.homes.get(uid).filter(|old| ***old == homes);
                roles.homes.insert(uid.clone(), same.cloned().unwrap_or_else(|| Arc::new(homes)));
            }
            if own.term != 0 {
                roles.announced.extend(&seat.addresses);
                next.contested.extend(view.rivals().next().map(|_| &seat.addresses).into_iter().flatten());
            }
            let takes_part = is_candidate || own.has_role();
            if takes_part {
                status.standings.extend(seat.ids().map(|id| (id, own)));
            }
            next.replaceable |= own.has_role() && view.live_servers().next().is_some();
            self.note_peers(&view, takes_part, &copying, &mut next);
        }
        (self.caught_up, self.patient_until) = (caught_up, patient_until);

        let in_step =
            next.sources.iter().filter(|(name, it)| it.balancers.is_subset(&self.peers[*name].copied));
        status.in_step = in_step.map(|(name, _)| name.clone()).collect();
        let has_had_its_chance = |name| self.peers[name].presence != Presence::Awaited;
        next.informed = self.outcome.informed || next.watched.keys().all(has_had_its_chance);
        (next.roles, next.status) = (reuse(&self.outcome.roles, roles), reuse(&self.outcome.status, status));
        next
    }

    fn healths(&self, seat: &Seat) -> impl Iterator<Item = Health> {
        seat.balancers.iter().map(|(_, uid)| self.health.get(uid).copied().unwrap_or_default())
    }

    /// The balancers whose associations the table can take.
    fn running(&self, seat: &Seat) -> Vec<BalancerId> {
        let runs = |health| matches!(health, Health::Programmed | Health::Outdated);
        seat.ids().zip(self.healths(seat)).filter_map(|(id, health)| runs(health).then_some(id)).collect()
    }

    fn view<'a>(&'a self, seat: &Seat, homes: Option<&Homes>) -> View<'a> {
        let running = self.running(seat);
        let other = |(name, peer): (&'a String, &Peer)| {
            let standing = peer.standing(seat).unwrap_or_default();
            let serves_on = standing.has_role() && peer.presence != Presence::Down;
            (seat.candidates.contains(name) || serves_on).then(|| Other {
                name,
                presence: peer.presence,
                standing,
                was_home: homes.is_some_and(|homes| homes.nodes.contains(name)),
                copied: running.iter().all(|id| peer.copied.contains(id)),
                has_ours: peer.status.in_step.contains(&self.this_node),
            })
        };
        View { this_node: &self.this_node, others: self.peers.iter().filter_map(other).collect() }
    }

    /// This node as it is now, in the roles that it had until now.
    fn standing(&self, seat: &Seat, caught_up: &BTreeSet<BalancerId>) -> Standing {
        let any = |wanted| self.healths(seat).any(|health| health == wanted);
        let is_broken = self.healths(seat).all(|health| health == Health::Broken) || any(Health::Unlinked);
        let fitness = if self.stopping || is_broken || !seat.candidates.contains(&self.this_node) {
            Fitness::Unfit
        } else if self.leaving || any(Health::Outdated) || any(Health::Broken) {
            Fitness::Reluctant
        } else {
            Fitness::Willing
        };
        let ready = !any(Health::Pending) && self.running(seat).iter().all(|id| caught_up.contains(id));

        let Outcome { roles, status, .. } = &self.outcome;
        let (term, home) = if self.inherited {
            let mut homes = seat.balancers.iter().filter_map(|(_, uid)| roles.homes.get(uid));
            let term = if seat.addresses.is_disjoint(&roles.announced) { 0 } else { Standing::INHERITED };
            (term, homes.any(|homes| homes.nodes.contains(&self.this_node)))
        } else {
            let before = seat.ids().filter_map(|id| status.standings.get(&id));
            before.fold((0, false), |(term, home), it| (it.term.max(term), it.home || home))
        };
        Standing { fitness, ready, rank: seat.rank_of(&self.this_node), term, home }
    }

    fn note_peers(&self, view: &View, takes_part: bool, copying: &[BalancerId], next: &mut Outcome) {
        for other in &view.others {
            *next.watched.entry(other.name.to_owned()).or_default() |= takes_part;
            if other.presence != Presence::Live {
                next.missing.extend(takes_part.then(|| other.name.to_owned()));
            } else if !copying.is_empty() {
                let blank = Source { epoch: self.peers[other.name].epoch, balancers: BTreeSet::new() };
                next.sources.entry(other.name.to_owned()).or_insert(blank).balancers.extend(copying);
            }
        }
    }
}

/// So that those who compare pointers see no change where there is none.
fn reuse<T: PartialEq>(old: &Arc<T>, new: T) -> Arc<T> {
    if **old == new { Arc::clone(old) } else { Arc::new(new) }
}
