//! The handles that add and remove associations.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Result, ensure};
use tokio::sync::broadcast;
use ulb_core::portable::{Association, IdMap};
use ulb_layout::TableUpdate;

use crate::dataplane::{Maps, Merger};
use crate::engine::entry::TableEntry;
use crate::engine::growth::{Growth, LONGEST_WAIT, MERGES_PER_LOOK, SHORTEST_PAUSE};
use crate::engine::ids::CurrentIds;
use crate::engine::snat;
use crate::engine::sweep::Sweeper;

/// How many forgotten associations are passed on to replication at a time.
const FORGOTTEN_BATCH: usize = 1 << 16;

#[derive(Clone)]
pub struct Importer {
    pub(in crate::engine) merger: Arc<Merger>,
    pub(in crate::engine) ids: CurrentIds,
    pub(in crate::engine) maps: Arc<Maps>,
    pub(in crate::engine) growth: Arc<Growth>,
}

impl Importer {
    /// Ask again for each batch of work, because backends come and go.
    pub fn id_map(&self) -> Arc<IdMap> {
        self.ids.get()
    }

    /// The update that merges an association. Its SNAT mapping is written at once, and counts once that is done.
    /// `None` if its balancer or backend is not programmed.
    pub fn prepare(&self, ids: &IdMap, association: &Association) -> Result<Option<TableUpdate>> {
        if association.snat.is_some() {
            snat::adopt(self.maps.snat.tables().as_deref(), ids, association)?;
        }
        Ok(ids.to_entry(association).ok().map(|(key, value)| TableUpdate::new(key, value)))
    }

    /// Gives associations that have been merged their learned ids.
    pub fn adopt_ids<'a>(
        &self,
        ids: &IdMap,
        merged: impl IntoIterator<Item = &'a Association>,
    ) -> Result<()> {
        self.merger.merge_ids(&Vec::from_iter(merged.into_iter().filter_map(|it| ids.to_ids_update(it))))
    }

    /// Blocks while it replaces each update by what the table then holds. Before adding many, call [`Self::wait_for_room`].
    pub fn merge(&self, updates: &mut [TableUpdate]) -> Result<()> {
        updates.chunks_mut(MERGES_PER_LOOK).try_for_each(|batch| {
            self.growth.note_merges(batch.len());
            self.merger.merge(batch)
        })
    }

    /// Blocks while a table has to grow before it can take a few thousand more. Hold no lock meanwhile, and never
    /// call it during a round, since the engine does the growing.
    pub fn wait_for_room(&self) {
        self.growth.wait_for_room();
    }

    /// Blocks until the adopted ids are in the kernel's maps. While a table grows, only this process has them.
    pub fn wait_for_ids(&self) -> Result<()> {
        let deadline = Instant::now() + LONGEST_WAIT;
        while self.merger.has_deferred_ids() {
            ensure!(
                Instant::now() < deadline,
                "the clients are imported, but their learned ids wait for a table to grow: see the agent's log, and import again"
            );
            std::thread::sleep(SHORTEST_PAUSE);
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Forgetter {
    pub(in crate::engine) sweeper: Arc<Sweeper>,
    pub(in crate::engine) ids: CurrentIds,
    pub(in crate::engine) forgotten: broadcast::Sender<Arc<[Association]>>,
}

impl Forgetter {
    /// Blocks while it removes the associations that `chosen` picks, and revokes their reply records, which a
    /// node may have without them. Returns how many associations there were.
    pub fn forget(&self, chosen: impl Fn(&TableEntry) -> bool) -> Result<u64> {
        let (ids, mut batch, mut count) = (self.ids.get(), Vec::new(), 0);
        // Sending fails only if nobody listens.
        let pass_on = |batch: &mut Vec<_>| drop(self.forgotten.send(std::mem::take(batch).into()));
        self.sweeper.remove_associations(&chosen, |entry| {
            count += 1;
            batch.extend(ids.to_portable(&entry.key(), entry.value));
            if batch.len() == FORGOTTEN_BATCH {
                pass_on(&mut batch);
            }
        })?;
        pass_on(&mut batch);
        self.sweeper.forgettings.fetch_add(1, Ordering::Release);
        self.sweeper.revoke_reply_records(chosen)?;
        Ok(count)
    }
}
