//! The index lists only a few of the associations that hold a learned id. When one of those ends or gets another
//! backend, this lists another, which is usually the same client's at a later address.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::FutureExt;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;
use ulb_layout::GroupId;
use ulb_layout::learned_ids::{IdCounters, IdsUpdate};

use super::sweep::Sweeper;
use crate::dataplane::{Maps, Merger};

/// While no association ends. One may still lose an id to later ones, and nothing counts that.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A pause lasts at least so many times as long as the walk before it, which bounds their share of a CPU.
const PAUSE_FACTOR: u32 = 50;

/// Lists each association under its ids, as far as the index takes it.
pub fn reindex(maps: &Maps, merger: &Merger) -> Result<()> {
    let ((slots, mut cursor), mut batch) = (maps.slots_and_ids(), Vec::new());
    slots.walk(|slot, key, value| {
        let ids = cursor.ids_at(slot, key, value)?;
        // With the tick 0, the request displaces no id that a packet has brought meanwhile.
        batch.extend((!ids.is_empty()).then_some(IdsUpdate { key: *key, value: value.seen_at(0), ids }));
        if batch.len() < IdsUpdate::BATCH { Ok(()) } else { merger.merge_ids(&std::mem::take(&mut batch)) }
    })?;
    merger.merge_ids(&batch)
}

/// A sum that changes when an association of a group that learns ids ends or gets another backend, or when an id finds
/// no room.
fn losses(Sweeper { maps, replacements, .. }: &Sweeper) -> Result<u64> {
    let of_group = |(group, ids): (GroupId, IdCounters)| {
        let (counters, swept) = (maps.group_counters(group)?, maps.swept.of(group));
        let ended = counters.evicted + counters.removed + swept.trimmed + swept.others;
        Ok(ended + replacements.of(group) + ids.unindexed)
    };
    maps.learned_ids.all_counters()?.map(of_group).sum()
}

#[derive(Clone, Copy)]
pub struct Walk {
    losses: u64,
    began: Instant,
    pub took: Duration,
}

/// Walks the tables if that is due after the `last` walk. Returns the latest.
pub fn walk_if_due(sweeper: &Sweeper, merger: &Merger, last: Option<Walk>) -> Result<Option<Walk>> {
    let maps = &sweeper.maps;
    maps.learned_ids.release_if_unused()?;
    // A resize indexes the ids itself.
    if maps.spills.targets() != [None; 3] {
        return Ok(last);
    }
    let (losses, began) = (losses(sweeper)?, Instant::now());
    let is_due = |last: Walk| {
        let pause = if last.losses == losses { LONGEST_PAUSE } else { Duration::ZERO };
        began >= last.began + pause.max(last.took * PAUSE_FACTOR)
    };
    if !last.is_none_or(is_due) {
        return Ok(last);
    }
    reindex(maps, merger)?;
    Ok(Some(Walk { losses, began, took: began.elapsed() }))
}

pub(super) struct IdUpkeep {
    sweeper: Arc<Sweeper>,
    running: Option<JoinHandle<Option<Walk>>>,
}

impl IdUpkeep {
    pub fn new(sweeper: Arc<Sweeper>) -> Self {
        Self { sweeper, running: None }
    }

    pub fn each_second(&mut self, merger: &Arc<Merger>) {
        if self.running.as_ref().is_some_and(|task| !task.is_finished())
            || self.sweeper.maps.learned_ids.tables().is_empty()
        {
            return;
        }
        let last = self.running.take().and_then(|task| task.now_or_never()?.ok()?);
        let (sweeper, merger) = (Arc::clone(&self.sweeper), Arc::clone(merger));
        self.running = Some(spawn_blocking(move || {
            walk_if_due(&sweeper, &merger, last).unwrap_or_else(|error| {
                warn!("can't index the learned ids, and will try again: {error:#}");
                last
            })
        }));
    }
}
