//! Migrates associations and reply records from maps of an earlier size or layout, while those still
//! forward.

use std::sync::Arc;

use anyhow::Result;
use ulb_core::portable::{Association, IdMap};
use ulb_layout::learned_ids::IdsUpdate;
use ulb_layout::snat::Holder;
use ulb_layout::table::{Key, Value};
use ulb_layout::{TableUpdate, UpdateFlags};

use super::snat;
use crate::dataplane::{IdTables, Merger, OldMaps, SnatTables, Tables};

const BATCH: usize = 4096;

pub struct Migration<'a> {
    old: &'a mut OldMaps,
    copier: Copier<'a>,
    lost_changes: u64,
}

struct Copier<'a> {
    old: IdMap,
    new: Arc<IdMap>,
    /// The old maps' tick, which stands still, and the real one.
    ticks: (u32, u32),
    merger: &'a Merger,
    snat: Option<&'a SnatTables>,
    requests: Vec<TableUpdate>,
    old_learned_ids: IdTables,
    /// They follow `requests`.
    id_requests: Vec<IdsUpdate>,
}

impl<'a> Migration<'a> {
    /// Copies all that the old maps hold. The new ones must have their config.
    pub fn begin(
        old: &'a mut OldMaps,
        new: Arc<IdMap>,
        (merger, snat): (&'a Merger, Option<&'a SnatTables>),
        now: u32,
    ) -> Result<Self> {
        old.host.start_reporting();
        let old_ids = IdMap::new(old.tables.groups()?.iter().map(|(id, image)| (*id, image)));
        let copier = Copier {
            old: old_ids,
            new,
            ticks: (old.host.tick(), now),
            merger,
            snat,
            requests: Vec::new(),
            old_learned_ids: old.learned_ids.clone(),
            id_requests: Vec::new(),
        };
        let mut migration = Self { lost_changes: old.host.lost_changes(), old, copier };
        migration.copy_reply_records()?;
        migration.copy_associations()?;
        migration.make_up_for_lost_changes()?;
        migration.copy_resting_ports()?;
        Ok(migration)
    }

    /// Copies what came since, once the old programs are detached.
    pub fn finish(mut self) -> Result<()> {
        self.follow_changes()?;
        self.make_up_for_lost_changes()?;
        // Reply records are copied again, because their changes are not reported, and because the new
        // hooks may have mistaken the old programs' deliveries for direct flows.
        self.copy_reply_records()
    }

    fn make_up_for_lost_changes(&mut self) -> Result<()> {
        if self.old.host.lost_changes() == self.lost_changes { Ok(()) } else { self.copy_associations() }
    }

    /// Empties the ring of changes as it goes, because the ring is too small for a whole walk.
    fn copy_associations(&mut self) -> Result<()> {
        let (OldMaps { host, tables, changes, snat, .. }, copier) = (&mut *self.old, &mut self.copier);
        while changes.pop().is_some() {}
        self.lost_changes = host.lost_changes();
        tables.walk_associations(|key, value| {
            copier.association(tables, snat.as_ref(), key, value)?;
            std::iter::from_fn(|| changes.pop())
                .try_for_each(|change| copier.association(tables, snat.as_ref(), &change.key, change.value))
        })?;
        self.follow_changes()
    }

    /// Every port that no association has brought along rests anew. Its client's key would mean nothing here.
    fn copy_resting_ports(&self) -> Result<()> {
        let Some((old, new)) = self.old.snat.as_ref().zip(self.copier.snat) else { return Ok(()) };
        let resting = Holder::resting_since(self.copier.ticks.1);
        old.holders.keys()?.iter().try_for_each(|port| new.holders.add(port, &resting).map(drop))
    }

    fn copy_reply_records(&mut self) -> Result<()> {
        self.old.tables.reply_records.walk(|key, value| self.copier.reply_record(key, value))?;
        self.copier.flush()
    }

    fn follow_changes(&mut self) -> Result<()> {
        while let Some(change) = self.old.changes.pop() {
            self.copier.association(&self.old.tables, self.old.snat.as_ref(), &change.key, change.value)?;
        }
        self.copier.flush()
    }
}

impl Copier<'_> {
    fn association(
        &mut self,
        old: &Tables,
        old_snat: Option<&SnatTables>,
        key: &Key<3>,
        value: Value,
    ) -> Result<()> {
        let Some(association) = snat::portable(old_snat, &self.old, key, self.aged(value))? else {
            return Ok(());
        };
        snat::adopt(self.snat, &self.new, &association)?;
        if self.old.learns_ids(key.group()) {
            let ids = self.old_learned_ids.ids_of(old, key, value)?;
            self.id_requests.extend(self.new.to_ids_update(&Association { ids, ..association }));
        }
        self.push(self.new.to_entry(&association).ok().map(|(key, value)| TableUpdate::new(key, value)))
    }

    fn reply_record(&mut self, key: &Key<3>, value: Value) -> Result<()> {
        let value = self.old.reply_record_in(&self.new, self.aged(value));
        self.push(value.map(|value| TableUpdate::new(*key, value).with(UpdateFlags::REPLY_RECORD)))
    }

    fn aged(&self, value: Value) -> Value {
        if self.ticks.0 == 0 { value } else { value.resumed(self.ticks.0, self.ticks.1) }
    }

    fn push(&mut self, request: Option<TableUpdate>) -> Result<()> {
        self.requests.extend(request);
        if self.requests.len() < BATCH { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        self.merger.merge(&mut self.requests)?;
        self.requests.clear();
        self.merger.merge_ids(&std::mem::take(&mut self.id_requests))
    }
}
