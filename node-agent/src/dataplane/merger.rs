//! Changing the tables by running the kernel's merge program, which takes the same locks as packets do.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ulb_core::room::associations_of;
use ulb_layout::TableUpdate;
use ulb_layout::learned_ids::IdsUpdate;

use super::load::Programs;
use super::maps::Maps;
use super::sys;
use super::tables::Exclusive;

const ETHERNET_HEADER: usize = 14;
/// A packet holds a lock for nanoseconds, or for as long as a hypervisor keeps its CPU away.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Clones follow the same programs.
#[derive(Clone)]
pub struct Merger {
    /// The programs for entries and for ids. `None` until the first are loaded.
    programs: Arc<RwLock<Option<Arc<[OwnedFd; 2]>>>>,
    /// Ids whose associations may be in a spill table, which has no place for them.
    deferred: Arc<Mutex<Vec<IdsUpdate>>>,
    maps: Arc<Maps>,
}

fn merge_ids(program: BorrowedFd, updates: &[IdsUpdate]) -> Result<()> {
    for batch in updates.chunks(IdsUpdate::BATCH) {
        let mut frame = [&[0; ETHERNET_HEADER], bytemuck::cast_slice(batch)].concat();
        sys::run(program, &mut frame).context("merging learned ids")?;
    }
    Ok(())
}

impl Merger {
    pub(super) fn new(maps: Arc<Maps>) -> Self {
        Self { programs: Arc::default(), deferred: Arc::default(), maps }
    }

    pub(super) fn follow(&self, programs: &Programs) -> Result<()> {
        let [entries, ids] = [&programs.merge, &programs.merge_ids].map(|it| it.as_fd().try_clone_to_owned());
        *self.programs.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new([entries?, ids?]));
        Ok(())
    }

    fn programs(&self) -> Result<Arc<[OwnedFd; 2]>> {
        self.programs
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
            .context("the programs are not loaded yet")
    }

    /// Gives associations ids, and makes each of their ids lead to them that leads nowhere.
    pub fn merge_ids(&self, updates: &[IdsUpdate]) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        let _shared = self.maps.gate.share();
        merge_ids(self.programs()?[1].as_fd(), updates)?;
        self.deferred().extend(self.spilled(updates));
        Ok(())
    }

    fn deferred(&self) -> MutexGuard<'_, Vec<IdsUpdate>> {
        self.deferred.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_deferred_ids(&self) -> bool {
        !self.deferred().is_empty()
    }

    /// Those whose table has a spill table.
    fn spilled(&self, updates: &[IdsUpdate]) -> Vec<IdsUpdate> {
        let targets = self.maps.spills.targets();
        let is_spilling =
            |update: &IdsUpdate| targets[associations_of(update.key.is_v4()) as usize].is_some();
        updates.iter().copied().filter(is_spilling).collect()
    }

    /// Call this when a spill table has been emptied.
    pub(super) fn merge_deferred_ids(&self, _: &Exclusive) -> Result<()> {
        let mut deferred = self.deferred();
        merge_ids(self.programs()?[1].as_fd(), &deferred)?;
        *deferred = self.spilled(&deferred);
        Ok(())
    }

    /// As [`Self::merge_ids`], for the tables of these programs, and for whoever has closed the gate.
    pub(super) fn merge_ids_by(programs: &Programs, updates: &[IdsUpdate]) -> Result<()> {
        merge_ids(programs.merge_ids.as_fd(), updates)
    }

    /// Applies each update, and overwrites it with its result. These updates do not appear in `CHANGES`.
    pub fn merge(&self, mut updates: &mut [TableUpdate]) -> Result<()> {
        let mut frame = [0; ETHERNET_HEADER + TableUpdate::BATCH * size_of::<TableUpdate>()];
        let _shared = self.maps.gate.share();
        let mut deadline = Instant::now() + LOCK_TIMEOUT;
        while !updates.is_empty() {
            let batch = bytemuck::cast_slice(&updates[..updates.len().min(TableUpdate::BATCH)]);
            let frame = &mut frame[..ETHERNET_HEADER + batch.len()];
            frame[ETHERNET_HEADER..].copy_from_slice(batch);
            let count =
                sys::run(self.programs()?[0].as_fd(), frame).context("merging associations")? as usize;
            let (done, rest) = updates.split_at_mut(count);
            let done = bytemuck::cast_slice_mut(done);
            done.copy_from_slice(&frame[ETHERNET_HEADER..][..done.len()]);
            updates = rest;
            if count > 0 {
                deadline = Instant::now() + LOCK_TIMEOUT;
            }
            ensure!(Instant::now() < deadline, "a lock of the association table stays taken");
        }
        Ok(())
    }
}
