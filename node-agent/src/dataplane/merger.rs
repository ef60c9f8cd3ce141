//! Changing the tables by running the kernel's merge program, which takes the same locks as packets do.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ulb_layout::TableUpdate;
use ulb_layout::learned_ids::IdsUpdate;

use super::load::Programs;
use super::sys;

const ETHERNET_HEADER: usize = 14;
/// A packet holds a lock for nanoseconds, or for as long as a hypervisor keeps its CPU away.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Merger {
    entries: OwnedFd,
    ids: OwnedFd,
}

impl Merger {
    pub(super) fn new(programs: &Programs) -> Result<Self> {
        let [entries, ids] = [&programs.merge, &programs.merge_ids].map(|it| it.as_fd().try_clone_to_owned());
        Ok(Self { entries: entries?, ids: ids? })
    }

    /// Gives associations ids, and makes each of their ids lead to them that leads nowhere.
    pub fn merge_ids(&self, updates: &[IdsUpdate]) -> Result<()> {
        for batch in updates.chunks(IdsUpdate::BATCH) {
            let mut frame = [&[0; ETHERNET_HEADER], bytemuck::cast_slice(batch)].concat();
            sys::run(self.ids.as_fd(), &mut frame).context("merging learned ids")?;
        }
        Ok(())
    }

    /// Applies each update, and overwrites it with its result. These updates do not appear in `CHANGES`.
    pub fn merge(&self, mut updates: &mut [TableUpdate]) -> Result<()> {
        let mut frame = [0; ETHERNET_HEADER + TableUpdate::BATCH * size_of::<TableUpdate>()];
        let mut deadline = Instant::now() + LOCK_TIMEOUT;
        while !updates.is_empty() {
            let batch = bytemuck::cast_slice(&updates[..updates.len().min(TableUpdate::BATCH)]);
            let frame = &mut frame[..ETHERNET_HEADER + batch.len()];
            frame[ETHERNET_HEADER..].copy_from_slice(batch);
            let count = sys::run(self.entries.as_fd(), frame).context("merging associations")? as usize;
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
