//! The tables, and the arrays that give their ids a meaning: all that a later release must read of
//! this layout to take its associations over.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use ulb_core::image::GroupImage;
use ulb_layout::learned_ids::SlotNumber;
use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, BackendGroup, BackendId, Frontend, FrontendId, GroupId};

use super::map::Map;
use super::table::Table;

pub struct Tables {
    pub associations_v4: Table<1>,
    pub associations_v6: Table<3>,
    pub reply_records: Table<3>,
    pub frontends: Map<u32, Frontend>,
    pub backends: Map<u32, Backend>,
    pub groups: Map<u32, BackendGroup>,
}

impl Tables {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            associations_v4: Table(Map::open(folder, "ASSOCIATIONS_V4")?),
            associations_v6: Table(Map::open(folder, "ASSOCIATIONS_V6")?),
            reply_records: Table(Map::open(folder, "REPLY_RECORDS")?),
            frontends: Map::open(folder, "FRONTENDS")?,
            backends: Map::open(folder, "BACKENDS")?,
            groups: Map::open(folder, "POOLS")?,
        })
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
            let slot = table.0.get(&slot.bucket())?.map(|bucket| bucket[slot.place()]);
            Ok(slot.filter(|slot| slot.value.backend() != 0).map(|slot| (slot.key.widen(), slot.value)))
        }
        if slot.is_v4() { read(&self.associations_v4, slot) } else { read(&self.associations_v6, slot) }
    }

    /// As [`Self::walk_associations`], with each slot's number. The numbers ascend.
    pub fn walk_slots(&self, mut visit: impl FnMut(SlotNumber, &Key<3>, Value) -> Result<()>) -> Result<()> {
        self.associations_v4
            .walk_slots(|slot, key, value| visit(SlotNumber::new(true, slot), &key.widen(), value))?;
        self.associations_v6.walk_slots(|slot, key, value| visit(SlotNumber::new(false, slot), key, value))
    }

    /// Calls `visit` for the associations of both families, and stops at its first error.
    pub fn walk_associations(&self, mut visit: impl FnMut(&Key<3>, Value) -> Result<()>) -> Result<()> {
        self.associations_v4.walk(|key, value| visit(&key.widen(), value))?;
        self.associations_v6.walk(visit)
    }
}
