//! Watches how full the tables are, and starts to resize one in time. It has a thread of its own, since a table of
//! 16,384 lasts for under half a second at 50,000 new clients a second.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::Notify;
use tracing::error;
use ulb_core::room::{UNUSED, is_crowded};
use ulb_layout::spill::TableId;

use crate::dataplane::Maps;

/// The watch keeps up with this many new entries a second, as far as [`SHORTEST_PAUSE`] allows.
const HIGHEST_RATE: u32 = 1_000_000;
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
pub(super) const RETRY: Duration = Duration::from_secs(10);
/// The agent's own merges look at the tables after this many, which even the smallest table has room for.
pub(super) const MERGES_PER_LOOK: usize = 512;
/// After this long, nothing waits for a resize any more. A merge then evicts if it must.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub(super) struct Growth {
    maps: Arc<Maps>,
    /// Told when a table has got a spill table.
    pub begun: Notify,
    /// Told when a table has got another size or target, so that the watch sets its pace anew.
    pub changed: Notify,
    merged: AtomicUsize,
    /// Since when a spill table has been as full as it should get.
    full_since: Mutex<Option<Instant>>,
}

impl Growth {
    pub fn new(maps: Arc<Maps>) -> Self {
        let (begun, changed, merged, full_since) = Default::default();
        Self { maps, begun, changed, merged, full_since }
    }

    pub async fn watch(self: Arc<Self>) -> Result<()> {
        loop {
            let pause = self.look().map_or_else(
                |error| {
                    error!("{error:#}");
                    RETRY
                },
                |()| self.pause(),
            );
            _ = tokio::time::timeout(pause, self.changed.notified()).await;
        }
    }

    /// A table has room for more than its capacity again after it has become crowded.
    fn pause(&self) -> Duration {
        let tables = self.maps.coming_room().tables.into_iter().zip(self.maps.bounds.most.tables);
        let smallest =
            tables.filter(|(now, most)| (UNUSED + 1..*most).contains(now)).map(|(now, _)| now).min();
        smallest.map_or(LONGEST_PAUSE, |capacity| {
            (Duration::from_secs(capacity.into()) / HIGHEST_RATE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
        })
    }

    /// Starts to grow the tables that are crowded.
    fn look(&self) -> Result<()> {
        let (maps, targets, mut growable, mut is_full) =
            (&self.maps, self.maps.spills.targets(), Vec::new(), false);
        for id in TableId::ALL {
            let (table, capacity) = (maps.table(id), maps.table(id).capacity());
            match (targets[id as usize], maps.bounds.grown(id as usize, capacity)) {
                (Some(_), _) => {
                    is_full |= table.is_spill_full()?;
                    maps.raise_target(id)?;
                }
                (None, Some(grown)) => growable.push((id, capacity, grown, table.estimate()?)),
                (None, None) => {}
            }
        }
        {
            let mut since = self.full_since();
            *since = is_full.then(|| since.unwrap_or_else(Instant::now));
        }
        if growable.iter().any(|(_, capacity, _, entries)| is_crowded(*capacity, *entries)) {
            // Those that are nearly as full grow too, so that the programs are verified once for all.
            growable.retain(|(_, capacity, _, entries)| is_crowded(*capacity, entries + entries / 2));
            let made = growable.into_iter().try_for_each(|(id, from, to, _)| self.make_spill(id, from, to));
            self.begun.notify_one();
            made?;
        }
        Ok(())
    }

    fn full_since(&self) -> MutexGuard<'_, Option<Instant>> {
        self.full_since.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin(&self, id: TableId, from: u32, to: u32) -> Result<()> {
        let made = self.make_spill(id, from, to);
        self.begun.notify_one();
        self.changed.notify_one();
        made
    }

    fn make_spill(&self, id: TableId, from: u32, to: u32) -> Result<()> {
        let begun =
            self.maps.spills.begin(&self.maps, id, (from, to), self.maps.bounds.spill_for(id as usize, to));
        begun.with_context(|| format!("can't make a table for {to} clients, so give the agent more memory"))
    }

    /// Call this before so many merges, at most [`MERGES_PER_LOOK`].
    pub fn note_merges(&self, merges: usize) {
        if self.merged.fetch_add(merges, Ordering::Relaxed) % MERGES_PER_LOOK + merges >= MERGES_PER_LOOK {
            // The watch reports a failure.
            _ = self.look();
        }
    }

    /// Blocks while a spill table is full.
    pub fn wait_for_room(&self) {
        while self.full_since().is_some_and(|since| since.elapsed() < LONGEST_WAIT) {
            std::thread::sleep(SHORTEST_PAUSE);
            _ = self.look();
        }
    }
}
