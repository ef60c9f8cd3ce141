//! Passes a learned id on when the association to which it led has ended, and another still holds it. That other is
//! usually the same client's, at its new address.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::FutureExt;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;
use ulb_layout::GroupId;
use ulb_layout::learned_ids::{IdCounters, IdsUpdate};

use crate::dataplane::{Maps, Merger};

/// While no association ends. One may still lose an id to later ones, and nothing counts that.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A pause lasts at least so many times as long as the walk before it, which bounds their share of a CPU.
const PAUSE_FACTOR: u32 = 50;

/// Makes every id that leads nowhere lead to an association that holds it.
pub fn reindex(maps: &Maps, merger: &Merger) -> Result<()> {
    let (mut cursor, mut batch) = (maps.learned_ids.tables().cursor(), Vec::new());
    maps.walk_slots(|slot, key, value| {
        let ids = cursor.ids_at(slot, key, value)?;
        // With the tick 0, the request displaces no id that a packet has brought meanwhile.
        batch.extend((!ids.is_empty()).then_some(IdsUpdate { key: *key, value: value.seen_at(0), ids }));
        if batch.len() < IdsUpdate::BATCH { Ok(()) } else { merger.merge_ids(&std::mem::take(&mut batch)) }
    })?;
    merger.merge_ids(&batch)
}

/// A sum that changes when an association of a group that learns ids ends, or an id finds no room.
fn losses(maps: &Maps) -> Result<u64> {
    let of_group = |(group, ids): (GroupId, IdCounters)| {
        let (counters, swept) = (maps.group_counters(group)?, maps.swept.of(group));
        Ok(counters.evicted + counters.removed + swept.trimmed + swept.others + ids.unindexed)
    };
    maps.learned_ids.all_counters()?.map(of_group).sum()
}

#[derive(Clone, Copy)]
struct Walk {
    losses: u64,
    began: Instant,
    took: Duration,
}

/// Walks the tables if that is due after the `last` walk. Returns the latest.
fn walk_if_due(maps: &Maps, merger: &Merger, last: Option<Walk>) -> Result<Option<Walk>> {
    maps.learned_ids.release_if_unused()?;
    let (losses, began) = (losses(maps)?, Instant::now());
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

#[derive(Default)]
pub(super) struct IdUpkeep {
    running: Option<JoinHandle<Option<Walk>>>,
}

impl IdUpkeep {
    pub fn each_second(&mut self, maps: &Arc<Maps>, merger: &Arc<Merger>) {
        if self.running.as_ref().is_some_and(|task| !task.is_finished())
            || maps.learned_ids.tables().is_empty()
        {
            return;
        }
        let last = self.running.take().and_then(|task| task.now_or_never()?.ok()?);
        let (maps, merger) = (Arc::clone(maps), Arc::clone(merger));
        self.running = Some(spawn_blocking(move || {
            walk_if_due(&maps, &merger, last).unwrap_or_else(|error| {
                warn!("can't index the learned ids, and will try again: {error:#}");
                last
            })
        }));
    }
}
