//! The maps of learned ids. A family's large one is made when a balancer first needs it, and goes with the last.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use ulb_layout::learned_ids::{
    IdBucket, IdCounters, IdRow, IdsUpdate, LearnedId, LearnedIds, SlotNumber, cache, owner,
};
use ulb_layout::snat::PoolKey;
use ulb_layout::table::{CANDIDATES, Geometry, Key, Secret, Value};
use ulb_layout::{BackendGroup, Frontend, FrontendFlags, GroupId};

use super::map::{Map, Mapping, WINDOW, pinned_length};
use super::on_demand::OnDemand;
use super::sys;
use super::tables::{Slots, Tables};

/// For IPv6 and for IPv4.
const TABLES: [OnDemand; 2] = [
    OnDemand::new("LEARNED_IDS_V6", "LEARNED_IDS_V6_AT", sys::create_inner_array::<IdBucket>),
    OnDemand::new("LEARNED_IDS_V4", "LEARNED_IDS_V4_AT", sys::create_inner_array::<IdBucket>),
];
/// Its length is fixed, so that the kernel inlines a lookup.
const CACHE: OnDemand =
    OnDemand::new("HELD_IDS", "HELD_IDS_AT", |name, _| sys::create_array::<u64>(name, cache::WORDS));

/// The programs find these pins when they are loaded.
pub(super) fn pin_arrays(folder: &Path) -> Result<()> {
    TABLES.iter().chain([&CACHE]).try_for_each(|map| map.pin_array(folder))
}

/// Pins only one family's array, and returns its name.
pub(super) fn pin_array(folder: &Path, is_v4: bool) -> Result<&'static str> {
    let table = &TABLES[usize::from(is_v4)];
    table.pin_array(folder).map(|()| table.array)
}

pub struct IdMaps {
    counters: Map<PoolKey, IdCounters>,
    tables: Mutex<IdTables>,
    folder: PathBuf,
}

impl IdMaps {
    pub(super) fn open(folder: &Path, secret: Secret) -> Result<Self> {
        let tables = Mutex::new(IdTables::open(folder, secret)?);
        Ok(Self { counters: Map::open(folder, "ID_COUNTERS")?, tables, folder: folder.to_owned() })
    }

    pub fn tables(&self) -> IdTables {
        self.lock().clone()
    }

    /// `None` unless the group learns ids.
    pub fn counters(&self, group: GroupId) -> Result<Option<IdCounters>> {
        self.counters.get(&PoolKey::new(group))
    }

    pub fn all_counters(&self) -> Result<impl Iterator<Item = (GroupId, IdCounters)>> {
        Ok(self.counters.entries()?.into_iter().map(|(key, counters)| (key.group(), counters)))
    }

    /// Makes what the frontend needs, if it learns ids.
    pub(super) fn prepare_for(&self, frontend: &Frontend, associations: &Tables) -> Result<()> {
        if !frontend.has(FrontendFlags::LEARNS_IDS) {
            return Ok(());
        }
        let (mut tables, is_v4) = (self.lock(), frontend.address.is_v4());
        if tables.of(is_v4).is_none() {
            if tables.is_empty() {
                CACHE.create(&self.folder, cache::WORDS)?;
            }
            let geometry = if is_v4 {
                associations.associations_v4.geometry()
            } else {
                associations.associations_v6.geometry()
            };
            TABLES[usize::from(is_v4)].create(&self.folder, geometry.buckets()).with_context(|| {
                let size = (u64::from(geometry.buckets()) * size_of::<IdBucket>() as u64) >> 20;
                format!(
                    "learned ids need {size} MiB: give the agent more memory, or lower --max-associations"
                )
            })?;
            *tables = IdTables::open(&self.folder, tables.secret)?;
        }
        self.counters.add(&PoolKey::new(frontend.group), &IdCounters::default()).map(drop)
    }

    pub(super) fn reopen(&self) -> Result<()> {
        let mut tables = self.lock();
        *tables = IdTables::open(&self.folder, tables.secret)?;
        Ok(())
    }

    /// Notes what a group has become.
    pub(super) fn follow(&self, id: GroupId, group: Option<&BackendGroup>) -> Result<()> {
        let learns = group.is_some_and(|group| group.connection_id.is_learned());
        if learns || self.lock().is_empty() { Ok(()) } else { self.counters.set(&PoolKey::new(id), None) }
    }

    /// Gives the large maps' memory back, unless a group learns ids.
    pub fn release_if_unused(&self) -> Result<()> {
        let mut tables = self.lock();
        if tables.is_empty() || !self.counters.keys()?.is_empty() {
            return Ok(());
        }
        for (map, table) in tables.maps.iter_mut().zip(&TABLES).filter(|(map, _)| map.is_some()) {
            table.remove(&self.folder)?;
            *map = None;
        }
        CACHE.remove(&self.folder)
    }

    fn lock(&self) -> MutexGuard<'_, IdTables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The large maps that exist at one moment.
#[derive(Clone)]
pub struct IdTables {
    /// In the order of [`TABLES`].
    maps: [Option<Arc<Map<u32, IdBucket>>>; 2],
    secret: Secret,
}

impl IdTables {
    pub(super) fn open(folder: &Path, secret: Secret) -> Result<Self> {
        let open =
            |name| folder.join(name).exists().then(|| Map::open(folder, name).map(Arc::new)).transpose();
        Ok(Self { maps: [open(TABLES[0].name)?, open(TABLES[1].name)?], secret })
    }

    pub fn is_empty(&self) -> bool {
        self.maps.iter().all(Option::is_none)
    }

    fn of(&self, is_v4: bool) -> Option<&Map<u32, IdBucket>> {
        self.maps[usize::from(is_v4)].as_deref()
    }

    fn bucket(&self, is_v4: bool, bucket: u32) -> Result<Option<IdBucket>> {
        self.of(is_v4).map_or(Ok(None), |map| map.get(&bucket))
    }

    fn ids_at(&self, slot: SlotNumber, key: &Key<3>, value: Value) -> Result<LearnedIds> {
        let row = self
            .bucket(slot.is_v4(), slot.bucket())?
            .map(|bucket| IdRow::read(slot.place(), |word| bucket.rows[word]));
        Ok(row.map_or(LearnedIds::NONE, |row| self.ids_in(&row, key, value)))
    }

    fn ids_in(&self, row: &IdRow, key: &Key<3>, value: Value) -> LearnedIds {
        row.ids_of(owner(key.association_hash(&self.secret), value.backend()))
    }

    /// The ids of the client's association, if that has the backend of `value`.
    pub fn ids_of(&self, associations: &Tables, key: &Key<3>, value: Value) -> Result<LearnedIds> {
        let found = if key.is_v4() {
            associations.associations_v4.find_slot(&key.narrow::<1>(), &self.secret)?
        } else {
            associations.associations_v6.find_slot(key, &self.secret)?
        };
        let slot = found.map(|(number, _)| SlotNumber::new(key.is_v4(), number));
        slot.map_or(Ok(LearnedIds::NONE), |slot| self.ids_at(slot, key, value))
    }

    /// The associations to which the index leads from an id, in the order in which the programs try them.
    pub fn holders(
        &self,
        associations: &Tables,
        (group, is_v4): (GroupId, bool),
        id: LearnedId,
    ) -> Result<Vec<(Key<3>, Value)>> {
        let Some(geometry) = self.of(is_v4).map(|map| Geometry::of_table(map.length())) else {
            return Ok(Vec::new());
        };
        let (hash, mut holders) = (id.hash(group, &self.secret), Vec::new());
        for candidate in 0..CANDIDATES {
            let entries =
                self.bucket(is_v4, geometry.bucket(hash, candidate))?.into_iter().flat_map(|it| it.index);
            for slot in entries.filter(|entry| entry.may_be_for(hash)).map(|entry| entry.slot()) {
                if let Some((key, value)) =
                    associations.association_at(slot)?.filter(|(key, _)| key.group() == group)
                    && self.ids_at(slot, &key, value)?.steers_by(|held| held == id)
                {
                    holders.push((key, value));
                }
            }
        }
        Ok(holders)
    }

    /// If the family has a table of ids, makes an empty one in `folder` to match the association table there.
    pub(super) fn make_successor(&self, folder: &Path, is_v4: bool) -> Result<()> {
        if self.of(is_v4).is_some() {
            let name = super::sizes::TABLES[ulb_core::room::associations_of(is_v4) as usize];
            TABLES[usize::from(is_v4)].create(folder, pinned_length(&folder.join(name))?.context(name)?)?;
        }
        Ok(())
    }

    /// Passes the ids of the family's associations to `merge`.
    pub(super) fn copy(
        &self,
        slots: &Slots,
        is_v4: bool,
        merge: impl Fn(&[IdsUpdate]) -> Result<()>,
    ) -> Result<()> {
        if self.of(is_v4).is_none() {
            return Ok(());
        }
        let (mut cursor, mut batch) = (self.clone().cursor(), Vec::new());
        slots.walk_family(is_v4, |slot, key, value| {
            let ids = cursor.ids_at(slot, key, value)?;
            batch.extend((!ids.is_empty()).then_some(IdsUpdate { key: *key, value, ids }));
            if batch.len() < IdsUpdate::BATCH { Ok(()) } else { merge(&std::mem::take(&mut batch)) }
        })?;
        merge(&batch)
    }

    pub fn cursor(self) -> IdCursor {
        IdCursor { tables: self, window: None }
    }
}

/// Reads the ids of many associations during a walk, without a system call for each.
pub struct IdCursor {
    tables: IdTables,
    /// After its family and its first bucket.
    window: Option<((bool, u32), Mapping)>,
}

impl IdCursor {
    pub fn ids_at(&mut self, slot: SlotNumber, key: &Key<3>, value: Value) -> Result<LearnedIds> {
        // A spill table's slots lie past the end.
        let Some(map) = self.tables.of(slot.is_v4()).filter(|map| slot.bucket() < map.length()) else {
            return Ok(LearnedIds::NONE);
        };
        let wanted @ (_, first) = (slot.is_v4(), slot.bucket() / WINDOW * WINDOW);
        let (_, window) = match self.window.take().filter(|(place, _)| *place == wanted) {
            Some(window) => self.window.insert(window),
            None => self.window.insert((wanted, map.window(first)?)),
        };
        let words = &window.words()[(slot.bucket() - first) as usize * size_of::<IdBucket>() / 8..];
        let row = IdRow::read(slot.place(), |word| words[word].load(Ordering::Acquire));
        Ok(self.tables.ids_in(&row, key, value))
    }
}
