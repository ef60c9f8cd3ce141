//! Turns this node's associations into entries for peers, and merges the entries that peers send.
//!
//! If two nodes have given a client different backends, the association that was used later wins. Ages
//! are only known to a period, and within one period the home's association wins. The node that
//! resolves a conflict sends the winner to all peers. If that message arrives out of order, it causes a
//! new conflict, which is resolved in the same way.
//!
//! Copies with the same backend take the frontend of the later tick.
//!
//! A client that is moved on purpose travels as a removal and then its new association, so the move needs no
//! conflict to win.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use super::entry::Entry;
use super::groups::ReplicatedGroups;
use super::messages::MAX_BATCH;
use super::table::{Insertion, ReplicaTable};
use super::tombstones::Tombstones;
use crate::portable::Association;

/// In ticks: how long an entry waits for its backend to be known here, or for the home to resolve a conflict.
const MAX_WAIT: u32 = 10;
/// In ticks: by how much the programs' clock can lag behind the agent's.
const CLOCK_LAG: u32 = 1;
const MAX_WAITING: usize = 1 << 16;
const MAX_MISSED: usize = 1 << 12;

#[derive(Debug, Default)]
pub struct MergeEffects {
    /// The winners of conflicts and other corrections, to be sent to all peers.
    pub winners: Vec<Entry>,
    /// The associations that were removed or replaced. Their backends must stop writing to their clients.
    pub ended: Vec<Entry>,
    /// The table could now take entries that had to be dropped earlier.
    pub catch_up_again: bool,
}

#[derive(Debug, Default)]
pub struct Replicator {
    tombstones: Tombstones,
    /// Entries that can't be merged yet, each with the tick of its arrival.
    waiting: VecDeque<(u32, Entry)>,
    /// For each group and backend, one of the entries that were dropped after waiting.
    missed: BTreeMap<(u64, u64), Association>,
    /// Reports that a later change of frontend or of ids, in the same tick, may have outdated.
    unsettled: VecDeque<Association>,
}

impl Replicator {
    /// One of this node's associations, as peers should hear of it.
    pub fn entry(&self, association: Association, groups: &ReplicatedGroups) -> Entry {
        let (by_home, renewed) = (groups.is_home(&association), self.is_renewed(&association));
        Entry { association, removed: false, by_home, renewed, yields: !by_home }
    }

    /// The entries for changes that the programs have reported, each with whether its client has switched
    /// frontends. They then report no further one in this tick, so [`Self::retry`] looks at it again.
    pub fn report<T: ReplicaTable>(
        &mut self,
        changes: impl IntoIterator<Item = (Association, bool)>,
        table: &T,
        groups: &ReplicatedGroups,
    ) -> Result<Vec<Entry>, T::Error> {
        let mut entries = Vec::new();
        for (association, has_switched) in changes {
            // A report that waited while its client was forgotten would bring the client back on the peers.
            if self.is_renewed(&association)
                && table.find(&association)?.is_none_or(|held| held.backend != association.backend)
            {
                continue;
            }
            if has_switched && self.unsettled.len() < MAX_WAITING {
                self.unsettled.push_back(association);
            }
            entries.push(self.just_seen(association, groups));
        }
        Ok(entries)
    }

    fn just_seen(&self, association: Association, groups: &ReplicatedGroups) -> Entry {
        Entry { yields: false, ..self.entry(association, groups) }
    }

    /// Whether the association was removed and has been made again. A catch-up must send it whatever the
    /// digest says, because the tombstone that it sends first may remove the follower's copy.
    pub fn is_renewed(&self, association: &Association) -> bool {
        self.tombstones.removed_at(association).is_some()
    }

    /// Notes that this node was told to forget an association.
    pub fn forget(&mut self, association: Association, tick: u32) -> Entry {
        let removal = Association { tick, ..association };
        self.tombstones.add(&removal);
        Entry::removal(removal)
    }

    /// The entries that move a client to the backend with this digest. Keep them together, and
    /// [receive](Self::receive) them here too.
    pub fn move_client(
        &self,
        old: Association,
        backend: u64,
        tick: u32,
        groups: &ReplicatedGroups,
    ) -> [Entry; 2] {
        [Entry::removal(Association { tick, ..old }), self.entry(old.moved_to(backend), groups)]
    }

    /// The tombstones, which a catch-up sends first, in [`removal_batches`].
    pub fn removals(&self) -> impl Iterator<Item = Entry> {
        self.tombstones.all().map(Entry::removal)
    }

    /// Follows each of these tombstones with its client's present association, if there is one. A follower that has
    /// missed a move then makes it in one step too.
    pub fn with_successors<T: ReplicaTable>(
        &self,
        removals: &[Entry],
        table: &T,
        groups: &ReplicatedGroups,
    ) -> Result<Vec<Entry>, T::Error> {
        let mut entries = Vec::new();
        for removal in removals {
            entries.push(*removal);
            entries.extend(table.find(&removal.association)?.map(|it| self.entry(it, groups)));
        }
        Ok(entries)
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Merges what a peer has sent.
    pub fn receive<T: ReplicaTable>(
        &mut self,
        entries: &[Entry],
        (table, groups, tick): (&T, &ReplicatedGroups, u32),
    ) -> Result<MergeEffects, T::Error> {
        let mut effects = MergeEffects::default();
        for [removal, successor] in entries.array_windows().filter(|[one, next]| one.removed && !next.removed)
        {
            follow_move(&removal.association, &successor.association, table, groups, &mut effects)?;
        }
        for run in entries.chunk_by(|one, other| one.removed == other.removed) {
            if run[0].removed {
                run.iter()
                    .try_for_each(|entry| self.remove(&entry.association, table, groups, &mut effects))?;
            } else {
                self.add(run.iter().map(|entry| (tick, *entry)), table, groups, &mut effects)?;
            }
        }
        Ok(effects)
    }

    /// Call it when the balancers, the backends or the homes have changed, and once a second.
    pub fn retry<T: ReplicaTable>(
        &mut self,
        (table, groups, tick): (&T, &ReplicatedGroups, u32),
    ) -> Result<MergeEffects, T::Error> {
        let (mut effects, waiting) = (MergeEffects::default(), take(&mut self.waiting));
        self.add(waiting.into_iter(), table, groups, &mut effects)?;
        let mut unmapped = Vec::new();
        while let Some((_, mut entry)) = self.waiting.pop_front_if(|(since, _)| *since + MAX_WAIT < tick) {
            if !table.knows(&entry.association) {
                self.miss(entry.association);
                // Only its SNAT address may be unknown. The client then keeps its backend, at least.
                if entry.association.snat.take().is_some() && table.knows(&entry.association) {
                    unmapped.push((tick, entry));
                }
            }
        }
        self.add(unmapped.into_iter(), table, groups, &mut effects)?;
        self.missed.retain(|_, association| {
            let known = table.knows(association);
            effects.catch_up_again |= known;
            !known
        });
        while let Some(reported) = self.unsettled.pop_front_if(|it| it.tick + CLOCK_LAG < tick) {
            let latest = table
                .find(&reported)?
                .filter(|it| (it.frontend, it.ids) != (reported.frontend, reported.ids));
            effects.winners.extend(latest.map(|latest| self.just_seen(latest, groups)));
        }
        self.tombstones.expire(tick);
        Ok(effects)
    }

    fn remove<T: ReplicaTable>(
        &mut self,
        removal: &Association,
        table: &T,
        groups: &ReplicatedGroups,
        effects: &mut MergeEffects,
    ) -> Result<(), T::Error> {
        if self.tombstones.add(removal)
            && let Some(ours) = table.find(removal)?
            && ours.backend == removal.backend
            && groups.period(&ours) <= groups.period(removal)
        {
            table.replace(&ours, None)?;
            effects.ended.push(Entry::removal(ours));
        }
        Ok(())
    }

    fn was_removed(&self, entry: &Entry, groups: &ReplicatedGroups) -> bool {
        let removed_at = self.tombstones.removed_at(&entry.association).filter(|_| !entry.renewed);
        removed_at.is_some_and(|tick| {
            entry.association.tick <= groups.period(&Association { tick, ..entry.association })
        })
    }

    fn add<T: ReplicaTable>(
        &mut self,
        entries: impl Iterator<Item = (u32, Entry)>,
        table: &T,
        groups: &ReplicatedGroups,
        effects: &mut MergeEffects,
    ) -> Result<(), T::Error> {
        let (arrivals, entries): (Vec<_>, Vec<_>) =
            entries.filter(|(_, entry)| !self.was_removed(entry, groups)).unzip();
        let insertions = table.add(&entries)?;
        for ((since, entry), insertion) in arrivals.into_iter().zip(entries).zip(insertions) {
            let winner = match insertion {
                Insertion::Merged => continue,
                Insertion::Outdated(ours) => Some(ours),
                Insertion::Unknown => None,
                Insertion::Conflict(ours) => match wins(&entry, &self.entry(ours, groups), groups) {
                    Some(true) => {
                        table.replace(&ours, Some(&entry.association))?;
                        effects.ended.push(Entry::removal(ours));
                        Some(entry.association)
                    }
                    Some(false) => Some(ours),
                    None => None,
                },
            };
            match winner {
                Some(winner) => effects.winners.push(self.entry(winner, groups)),
                None if self.waiting.len() < MAX_WAITING => self.waiting.push_back((since, entry)),
                None => self.miss(entry.association),
            }
        }
        Ok(())
    }

    fn miss(&mut self, association: Association) {
        if self.missed.len() == MAX_MISSED {
            self.missed.pop_first();
        }
        self.missed.insert((association.group, association.backend), association);
    }
}

/// Splits [`Replicator::removals`] so that each batch has room for [successors](Replicator::with_successors). One client's
/// tombstones stay together, or its successor would be in conflict with a copy that only a later batch ends.
pub fn removal_batches(mut removals: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    std::iter::from_fn(move || {
        let client =
            |index: usize| removals.get(index).map(|it| (it.association.group, it.association.client));
        let most = removals.len().min(MAX_BATCH / 2);
        let end = (1..=most).rfind(|end| client(end - 1) != client(*end)).unwrap_or(most);
        removals.split_off(..end).filter(|batch| !batch.is_empty())
    })
}

/// Changes a moved client's backend in one step. Between a removal and an addition, a packet would get a new pick.
fn follow_move<T: ReplicaTable>(
    removal: &Association,
    successor: &Association,
    table: &T,
    groups: &ReplicatedGroups,
    effects: &mut MergeEffects,
) -> Result<(), T::Error> {
    if (removal.group, removal.client) == (successor.group, successor.client)
        && removal.backend != successor.backend
        && table.knows(successor)
        && let Some(ours) = table.find(removal)?
        && ours.backend == removal.backend
        && groups.period(&ours) <= groups.period(removal)
    {
        table.replace(&ours, Some(&ours.moved_to(successor.backend)))?;
        effects.ended.push(Entry::removal(ours));
    }
    Ok(())
}

/// Whether a peer's entry wins against ours. `None` if only the home can decide.
fn wins(theirs: &Entry, ours: &Entry, groups: &ReplicatedGroups) -> Option<bool> {
    let order = groups.period(&theirs.association).cmp(&groups.period(&ours.association));
    match (order, theirs.by_home, ours.by_home) {
        (Ordering::Equal, false, false) => None,
        // There are two homes for a moment after a partition, and both must decide alike. The backend that was
        // used last wins, unless a tick may have been rounded up, as version 1 of the protocol does.
        (Ordering::Equal, true, true) => {
            let are_exact =
                [theirs, ours].iter().all(|it| it.association.tick != groups.period(&it.association));
            let rank = |it: &Entry| (are_exact.then_some(it.association.tick), it.association.backend);
            Some(rank(theirs) > rank(ours))
        }
        (Ordering::Equal, by_home, _) => Some(by_home),
        (later, ..) => Some(later.is_gt()),
    }
}
