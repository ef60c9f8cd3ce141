//! The tables, and the arrays that give their ids a meaning: all that a later release must read of
//! this layout to take its associations over.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};

use anyhow::Result;
use ulb_core::image::GroupImage;
use ulb_layout::learned_ids::SlotNumber;
use ulb_layout::spill::TableId;
use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, BackendGroup, BackendId, Frontend, FrontendId, GroupId};

use super::map::Map;
use super::table::{AnyTable, Parts, Table};

/// Keeps the agent's sweeps and merges, and the start of a walk, away while entries are copied, and so exist twice.
/// Whoever holds it must wait for no reader, peer or disk.
#[derive(Clone, Default)]
pub struct Gate(Arc<RwLock<()>>);

pub type Exclusive<'a> = RwLockWriteGuard<'a, ()>;

impl Gate {
    pub(super) fn share(&self) -> RwLockReadGuard<'_, ()> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` while someone sweeps or merges. It never queues, because a sweep that merges would then wait for itself.
    pub fn try_close(&self) -> Option<Exclusive<'_>> {
        match self.0.try_write() {
            Ok(alone) => Some(alone),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

pub struct Tables {
    pub associations_v4: Table<1>,
    pub associations_v6: Table<3>,
    pub reply_records: Table<3>,
    pub frontends: Map<u32, Frontend>,
    pub backends: Map<u32, Backend>,
    pub groups: Map<u32, BackendGroup>,
    pub gate: Gate,
}

impl Tables {
    pub fn open(folder: &Path) -> Result<Self> {
        let gate = Gate::default();
        Ok(Self {
            associations_v4: Table::open(folder, TableId::AssociationsV4, &gate)?,
            associations_v6: Table::open(folder, TableId::AssociationsV6, &gate)?,
            reply_records: Table::open(folder, TableId::ReplyRecords, &gate)?,
            frontends: Map::open(folder, "FRONTENDS")?,
            backends: Map::open(folder, "BACKENDS")?,
            groups: Map::open(folder, "POOLS")?,
            gate,
        })
    }

    pub fn table(&self, id: TableId) -> &dyn AnyTable {
        match id {
            TableId::AssociationsV4 => &self.associations_v4,
            TableId::AssociationsV6 => &self.associations_v6,
            TableId::ReplyRecords => &self.reply_records,
        }
    }

    /// Reads the groups back from the three arrays. The images lack what other maps hold.
    pub fn groups(&self) -> Result<BTreeMap<GroupId, GroupImage>> {
        let mut groups = BTreeMap::<_, GroupImage>::new();
        for (id, group) in self.groups.used()? {
            groups.entry(id as GroupId).or_default().group = group;
        }
        for (id, frontend) in self.frontends.used()? {
            groups.entry(frontend.group).or_default().frontends.insert(id as FrontendId, frontend);
        }
        for (id, backend) in self.backends.used()? {
            groups.entry(backend.group).or_default().backends.insert(id as BackendId, backend);
        }
        Ok(groups)
    }

    pub(super) fn association_at(&self, slot: SlotNumber) -> Result<Option<(Key<3>, Value)>> {
        fn read<const W: usize>(table: &Table<W>, slot: SlotNumber) -> Result<Option<(Key<3>, Value)>> {
            let slot = table.own().get(&slot.bucket())?.map(|bucket| bucket[slot.place()]);
            Ok(slot.filter(|slot| slot.value.backend() != 0).map(|slot| (slot.key.widen(), slot.value)))
        }
        if slot.is_v4() { read(&self.associations_v4, slot) } else { read(&self.associations_v6, slot) }
    }

    /// Call this while holding the gate.
    pub(super) fn slots(&self) -> Slots {
        Slots(self.associations_v4.parts(), self.associations_v6.parts())
    }

    /// Calls `visit` for the associations of both families, and stops at its first error.
    pub fn walk_associations(&self, mut visit: impl FnMut(&Key<3>, Value) -> Result<()>) -> Result<()> {
        self.associations_v4.walk(|key, value| visit(&key.widen(), value))?;
        self.associations_v6.walk(visit)
    }
}

/// The association tables that were in use at one moment. See [`Table::walk`].
pub struct Slots(Parts<1>, Parts<3>);

impl Slots {
    /// As [`Tables::walk_associations`], with each slot's number. The numbers ascend.
    pub fn walk(&self, mut visit: impl FnMut(SlotNumber, &Key<3>, Value) -> Result<()>) -> Result<()> {
        [true, false].into_iter().try_for_each(|is_v4| self.walk_family(is_v4, &mut visit))
    }

    pub(super) fn walk_family(
        &self,
        is_v4: bool,
        mut visit: impl FnMut(SlotNumber, &Key<3>, Value) -> Result<()>,
    ) -> Result<()> {
        if is_v4 {
            self.0.walk(|slot, key, value| visit(SlotNumber::new(true, slot), &key.widen(), value))
        } else {
            self.1.walk(|slot, key, value| visit(SlotNumber::new(false, slot), key, value))
        }
    }
}
