//! Removing associations and reply records, and knowing how many are left without a walk.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use ulb_core::image::Image;
use ulb_core::plan::Retired;
use ulb_layout::table::{Key, Value};
use ulb_layout::{PoolCounters, PoolId};

use super::Association;
use crate::dataplane::{Maps, Table, Verdict};

/// The tables, with what the agent must remember about them.
pub struct Sweeper {
    pub maps: Arc<Maps>,
    /// By pool, what to add to the programs' own count of associations.
    corrections: Mutex<BTreeMap<PoolId, i64>>,
    sweeping: Mutex<()>,
}

/// Ids that no entry may name.
pub struct Dead {
    frontends: Vec<bool>,
    backends: Vec<bool>,
}

impl Dead {
    pub fn retired(retired: &Retired) -> Self {
        Self { frontends: marks(&retired.frontends, true), backends: marks(&retired.backends, true) }
    }

    pub fn absent_from(image: &Image) -> Self {
        let pools = || image.pools.values();
        Self {
            frontends: marks(pools().flat_map(|pool| pool.frontends.keys()), false),
            backends: marks(pools().flat_map(|pool| pool.backends.keys()), false),
        }
    }

    /// A client keeps its backend when the frontend that it last used is removed.
    fn association(&self, value: Value) -> bool {
        self.backends[usize::from(value.backend())]
    }

    fn reply_record(&self, value: Value) -> bool {
        self.association(value) || self.frontends[usize::from(value.frontend())]
    }
}

fn marks<'a>(ids: impl IntoIterator<Item = &'a u16>, listed: bool) -> Vec<bool> {
    let mut marks = vec![!listed; 1 << u16::BITS];
    ids.into_iter().for_each(|id| marks[usize::from(*id)] = listed);
    marks
}

fn verdict(condemned: bool) -> Verdict {
    if condemned { Verdict::Remove } else { Verdict::Keep }
}

fn net(counters: &PoolCounters) -> i64 {
    counters.made.wrapping_sub(counters.evicted) as i64
}

impl Sweeper {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self { maps, corrections: Mutex::default(), sweeping: Mutex::default() }
    }

    pub fn associations(&self, pool: PoolId) -> Result<u64> {
        let correction = self.corrections().get(&pool).copied().unwrap_or(0);
        Ok((net(&self.maps.pool_counters(pool)?) + correction).max(0) as u64)
    }

    /// For a pool whose counters start again.
    pub fn reset(&self, pool: PoolId) {
        self.corrections().remove(&pool);
    }

    /// Counts the associations of these pools afresh.
    pub fn recount(&self, pools: impl Iterator<Item = PoolId>) -> Result<()> {
        let mut corrections = BTreeMap::new();
        for pool in pools {
            corrections.insert(pool, -net(&self.maps.pool_counters(pool)?));
        }
        let mut count = |pool| {
            corrections.entry(pool).and_modify(|correction| *correction += 1);
            Ok(())
        };
        self.maps.associations_v4.walk(|key, _| count(key.pool()))?;
        self.maps.associations_v6.walk(|key, _| count(key.pool()))?;
        *self.corrections() = corrections;
        Ok(())
    }

    pub fn remove_dead(&self, dead: &Dead) -> Result<()> {
        self.remove_associations(|association| dead.association(association.value))?;
        self.remove_reply_records(|_, value| dead.reply_record(value))
    }

    /// Returns how many it removed.
    pub fn remove_associations(&self, condemned: impl Fn(&Association) -> bool) -> Result<u64> {
        let _alone = self.sweeping.lock().unwrap_or_else(PoisonError::into_inner);
        let v4 = self.remove_from(&self.maps.associations_v4, &condemned)?;
        Ok(v4 + self.remove_from(&self.maps.associations_v6, &condemned)?)
    }

    pub fn remove_reply_records(&self, condemned: impl Fn(&Key<3>, Value) -> bool) -> Result<()> {
        let _alone = self.sweeping.lock().unwrap_or_else(PoisonError::into_inner);
        self.maps.reply_records.sweep(|key, value| verdict(condemned(key, value)), |_, _| {})
    }

    fn remove_from<const W: usize>(
        &self,
        table: &Table<W>,
        condemned: impl Fn(&Association) -> bool,
    ) -> Result<u64> {
        let mut removed = 0;
        table.sweep(
            |key, value| verdict(condemned(&Association::new(key, value))),
            |key, _| {
                removed += 1;
                *self.corrections().entry(key.pool()).or_default() -= 1;
            },
        )?;
        Ok(removed)
    }

    fn corrections(&self) -> std::sync::MutexGuard<'_, BTreeMap<PoolId, i64>> {
        self.corrections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
