//! The state that replication's tasks share: the table, the replicator, and the queue of changes for
//! followers.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tokio::sync::{broadcast, watch};
use tokio::task::spawn_blocking;
use ulb_core::peer::{BalancerHash, Protocol};
use ulb_core::portable::Association;
use ulb_core::replication::{
    Digest, Entry, MAX_BATCH, MergeEffects, ReplicatedGroups, Replicator, removal_batches,
};
use ulb_layout::{TableUpdate, UpdateFlags};

use super::assignment::Assignment;
use super::metrics::ReplicationMetrics;
use super::revocations::Revocations;
use super::table::KernelTable;
use crate::clock::{tick, unix_milliseconds};
use crate::engine::{Moved, Replica};

/// In batches. A follower that falls further behind must catch up again.
const QUEUE: usize = 256;

#[derive(Clone)]
pub enum FeedItem {
    /// The number is the time, in milliseconds since 1970.
    Entries(u64, Arc<[Entry]>),
    /// The kernel has dropped reports.
    Overrun,
    /// A take-over has made associations that nothing reports.
    Transferred,
}

/// Its methods may block: call them through [`Self::blocking`].
pub struct Store {
    pub replica: Replica,
    pub assignment: watch::Receiver<Assignment>,
    pub metrics: ReplicationMetrics,
    pub revocations: Revocations,
    replicator: Mutex<Replicator>,
    feed: broadcast::Sender<FeedItem>,
    gaps: watch::Sender<()>,
}

impl Store {
    pub fn new(
        replica: Replica,
        assignment: watch::Receiver<Assignment>,
        metrics: ReplicationMetrics,
    ) -> Self {
        let (revocations, replicator, gaps) = Default::default();
        Self {
            replica,
            assignment,
            metrics,
            revocations,
            replicator,
            feed: broadcast::Sender::new(QUEUE),
            gaps,
        }
    }

    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = Arc::clone(self);
        spawn_blocking(move || work(&store)).await?
    }

    pub fn groups(&self) -> Arc<ReplicatedGroups> {
        Arc::clone(&self.assignment.borrow().groups)
    }

    pub fn feed(&self) -> broadcast::Receiver<FeedItem> {
        self.feed.subscribe()
    }

    /// Changes when the table could take entries that had to be dropped earlier.
    pub fn gaps(&self) -> watch::Receiver<()> {
        self.gaps.subscribe()
    }

    pub fn has_followers(&self) -> bool {
        self.feed.receiver_count() > 0
    }

    pub fn broadcast(&self, feed: FeedItem) {
        // This fails only if nobody follows.
        let _ = self.feed.send(feed);
    }

    pub fn broadcast_changes(&self, records: &[TableUpdate]) -> Result<()> {
        let (id_map, groups, mut replicator) = (self.replica.id_map(), self.groups(), self.replicator());
        let mut changes = Vec::with_capacity(records.len());
        for record in records {
            let association = self.replica.portable(&id_map, &record.key, record.value)?;
            changes.extend(association.map(|it| (it, record.flags.contains(UpdateFlags::SWITCHED))));
        }
        self.broadcast_entries(&replicator.report(changes, &KernelTable::new(&self.replica), &groups)?);
        Ok(())
    }

    pub fn broadcast_removals(&self, removed: &[Association]) {
        for batch in removed.chunks(MAX_BATCH) {
            let (mut replicator, now) = (self.replicator(), tick());
            let removals: Vec<_> =
                batch.iter().map(|association| replicator.forget(*association, now)).collect();
            self.broadcast_entries(&removals);
            self.revoke(&removals);
        }
    }

    /// A peer's report may have undone a move before its tombstone was made, so this node merges the entries too.
    pub fn broadcast_moves(&self, moves: &[Moved]) -> Result<()> {
        moves.chunks(MAX_BATCH / 2).try_for_each(|batch| {
            let (groups, now) = (self.groups(), tick());
            self.merge(|replicator, table| {
                let pairs =
                    batch.iter().map(|(old, backend)| replicator.move_client(*old, *backend, now, &groups));
                let entries: Vec<_> = pairs.flatten().collect();
                self.broadcast_entries(&entries);
                let effects = replicator.receive(&entries, (table, &groups, now))?;
                Ok(MergeEffects { ended: entries.into_iter().filter(|it| it.removed).collect(), ..effects })
            })
        })
    }

    pub fn receive(&self, entries: Vec<Entry>, protocol: Protocol) -> Result<()> {
        self.replica.wait_for_room();
        let (groups, now) = (self.groups(), tick());
        let entries: Vec<_> =
            entries.into_iter().map(|entry| entry.received_in(protocol, &groups, now)).collect();
        self.merge(|replicator, table| replicator.receive(&entries, (table, &groups, now)))
    }

    pub fn retry(&self) -> Result<()> {
        self.replica.wait_for_room();
        self.merge(|replicator, table| replicator.retry((table, &self.groups(), tick())))
    }

    pub fn digest(&self, balancers: &BTreeSet<BalancerHash>, protocol: Protocol) -> Result<Digest> {
        self.sum_up(balancers, Digest::new(self.count(balancers)?, RandomState::new().hash_one(())), protocol)
    }

    /// Passes to `send` what the table that `theirs` sums up may lack, or may have and should not.
    pub fn send_missing(
        &self,
        balancers: &BTreeSet<BalancerHash>,
        theirs: &Digest,
        protocol: Protocol,
        send: impl Fn(Vec<Entry>) -> Result<()>,
    ) -> Result<()> {
        let groups = self.groups();
        let is_wanted = |entry: &Entry| groups.is_among(entry.association.group, balancers);
        let removals: Vec<_> = self.replicator().removals().filter(is_wanted).collect();
        for batch in removal_batches(&removals) {
            let entries =
                self.replicator().with_successors(batch, &KernelTable::new(&self.replica), &groups)?;
            send(entries)?;
        }

        let (ours, mut batch) = (self.sum_up(balancers, theirs.blank(), protocol)?, Vec::new());
        self.walk(balancers, |association| {
            if theirs.may_lack(&association, &ours)
                || !removals.is_empty() && self.replicator().is_renewed(&association)
            {
                batch.push(association);
            }
            if batch.len() < MAX_BATCH { Ok(()) } else { send(self.entries(std::mem::take(&mut batch))) }
        })?;
        if batch.is_empty() { Ok(()) } else { send(self.entries(batch)) }
    }

    fn replicator(&self) -> MutexGuard<'_, Replicator> {
        self.replicator.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn entries(&self, associations: Vec<Association>) -> Vec<Entry> {
        let (replicator, groups) = (self.replicator(), self.groups());
        associations.into_iter().map(|association| replicator.entry(association, &groups)).collect()
    }

    fn broadcast_entries(&self, entries: &[Entry]) {
        entries
            .chunks(MAX_BATCH)
            .for_each(|batch| self.broadcast(FeedItem::Entries(unix_milliseconds(), batch.into())));
    }

    fn revoke(&self, ended: &[Entry]) {
        let nodes = self.replica.nodes_of_pods(&ended.iter().map(|entry| entry.association.group).collect());
        let node_of = |it: &Association| nodes.get(&(it.group, it.backend)).cloned();
        self.revocations.add(ended.iter().map(|entry| (node_of(&entry.association), *entry)));
    }

    fn merge(&self, work: impl FnOnce(&mut Replicator, &KernelTable) -> Result<MergeEffects>) -> Result<()> {
        let mut replicator = self.replicator();
        let effects = work(&mut replicator, &KernelTable::new(&self.replica))?;
        self.metrics.set_waiting(replicator.waiting());
        self.broadcast_entries(&effects.winners);
        if !effects.ended.is_empty() {
            self.revoke(&effects.ended);
        }
        if effects.catch_up_again {
            self.gaps.send_replace(());
        }
        Ok(())
    }

    fn count(&self, balancers: &BTreeSet<BalancerHash>) -> Result<u64> {
        self.replica.count(|uid| balancers.contains(&BalancerHash::of(uid)))
    }

    fn sum_up(
        &self,
        balancers: &BTreeSet<BalancerHash>,
        mut digest: Digest,
        protocol: Protocol,
    ) -> Result<Digest> {
        if !digest.is_empty() {
            let groups = self.groups();
            self.walk(balancers, |association| {
                digest.add(&association, &groups, protocol);
                Ok(())
            })?;
        }
        Ok(digest)
    }

    fn walk(
        &self,
        balancers: &BTreeSet<BalancerHash>,
        mut visit: impl FnMut(Association) -> Result<()>,
    ) -> Result<()> {
        // A new balancer has no associations, and should not cost a walk over the whole table.
        if self.count(balancers)? == 0 {
            return Ok(());
        }
        let (id_map, groups) = (self.replica.id_map(), self.groups());
        self.replica.walk(|entry| {
            let association = self.replica.portable(&id_map, &entry.key(), entry.value)?;
            association.filter(|it| groups.is_among(it.group, balancers)).map_or(Ok(()), &mut visit)
        })
    }
}
