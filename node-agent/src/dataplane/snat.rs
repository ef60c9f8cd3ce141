//! The maps of SNAT. The large ones are made when a balancer first needs them, and go when their last port is free.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ulb_layout::snat::cache::{
    CacheLine, EPOCHS, LENGTH, LINES, Stamp, epoch_of, line_of_holder, line_of_mapping,
};
use ulb_layout::snat::{Holder, Mapping, MappingKey, PoolKey, PortKey, SnatPool};
use ulb_layout::table::Key;
use ulb_layout::{Frontend, FrontendFlags, GroupId};

use super::map::{self, Map};
use super::on_demand::OnDemand;
use super::sys;

const MAPPINGS: OnDemand =
    OnDemand::new("SNAT_MAPPINGS", "SNAT_MAPPINGS_AT", sys::create_hash_map::<MappingKey, Mapping>);
const HOLDERS: OnDemand =
    OnDemand::new("SNAT_HOLDERS", "SNAT_HOLDERS_AT", sys::create_hash_map::<PortKey, Holder>);
/// Its length is fixed, so that the kernel inlines a lookup.
const CACHE: OnDemand =
    OnDemand::new("SNAT_CACHE", "SNAT_CACHE_AT", |name, _| sys::create_array::<CacheLine>(name, LENGTH));
const TABLES: [OnDemand; 3] = [MAPPINGS, HOLDERS, CACHE];

/// How many ports the pinned maps have room for, if there are any.
pub(super) fn pinned_capacity(folder: &Path) -> Result<Option<u32>> {
    map::pinned_length(&folder.join(MAPPINGS.name))
}

pub struct SnatMaps {
    pub pools: Map<PoolKey, SnatPool>,
    tables: Mutex<Option<Arc<SnatTables>>>,
    folder: PathBuf,
    capacity: u32,
}

/// Change an entry that exists only through the methods, which keep the programs' cache true.
pub struct SnatTables {
    pub mappings: Map<MappingKey, Mapping>,
    pub holders: Map<PortKey, Holder>,
    cache: map::Mapping,
    /// Whether a frontend has gone since the cache was last emptied.
    may_name_old_ids: AtomicBool,
    editing: Mutex<()>,
}

impl SnatTables {
    /// `None` unless all the maps exist.
    pub(super) fn open(folder: &Path) -> Result<Option<Self>> {
        if TABLES.iter().any(|table| !folder.join(table.name).exists()) {
            return Ok(None);
        }
        let (mappings, holders) = (Map::open(folder, MAPPINGS.name)?, Map::open(folder, HOLDERS.name)?);
        let cache = Map::<u32, CacheLine>::open(folder, CACHE.name)?.map_all()?;
        let tables =
            Self { mappings, holders, cache, may_name_old_ids: false.into(), editing: Mutex::default() };
        // An earlier agent may have died between a change and the emptying of its line.
        tables.empty_cache();
        Ok(Some(tables))
    }

    /// Hold this while you change a port's entries.
    pub fn edit(&self) -> MutexGuard<'_, ()> {
        self.editing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_mapping(&self, key: &MappingKey, mapping: Option<&Mapping>) -> Result<()> {
        self.mappings.set(key, mapping).inspect(|()| self.empty(line_of_mapping(&key.client)))
    }

    pub fn set_holder(&self, port: &PortKey, holder: Option<&Holder>) -> Result<()> {
        self.holders.set(port, holder).inspect(|()| self.empty(line_of_holder(port)))
    }

    fn empty_cache(&self) {
        (0..LINES).for_each(|line| self.empty(line));
    }

    fn advance_epoch(&self, number: usize) {
        self.cache.words()[LINES as usize * CacheLine::WORDS + number].fetch_add(1, SeqCst);
    }

    /// A program holds a line's lock for two lookups at most.
    fn empty(&self, line: u32) {
        let stamp = &self.cache.words()[line as usize * CacheLine::WORDS + CacheLine::STAMP];
        let emptied = |old| (!Stamp(old).is_locked()).then(|| Stamp(old).emptied().0);
        while stamp.fetch_update(SeqCst, SeqCst, emptied).is_err() {
            std::thread::yield_now();
        }
    }
}

/// The programs find these pins when they are loaded.
pub(super) fn pin_arrays(folder: &Path) -> Result<()> {
    TABLES.iter().try_for_each(|table| table.pin_array(folder))
}

impl SnatMaps {
    /// `capacity` is how many ports there will be room for.
    pub(super) fn open(folder: &Path, capacity: u32) -> Result<Self> {
        let tables = Mutex::new(SnatTables::open(folder)?.map(Arc::new));
        Ok(Self { pools: Map::open(folder, "SNAT_POOLS")?, tables, folder: folder.to_owned(), capacity })
    }

    pub fn tables(&self) -> Option<Arc<SnatTables>> {
        self.lock().clone()
    }

    pub(super) fn set_pool(&self, group: GroupId, pool: Option<&SnatPool>) -> Result<()> {
        let mut tables = self.lock();
        if pool.is_some() && tables.is_none() {
            TABLES.iter().try_for_each(|table| table.create(&self.folder, self.capacity))?;
            *tables = SnatTables::open(&self.folder)?.map(Arc::new);
        }
        self.pools.set(&PoolKey::new(group), pool)
    }

    /// Call it before each write of a frontend, so that no SNAT address gets an id that the cache has for another.
    pub(super) fn prepare_for(&self, frontend: Option<&Frontend>) {
        let Some(tables) = self.tables() else { return };
        match frontend {
            None => tables.may_name_old_ids.store(true, SeqCst),
            Some(it)
                if it.has(FrontendFlags::SNAT_ADDRESS) && tables.may_name_old_ids.swap(false, SeqCst) =>
            {
                tables.empty_cache();
            }
            Some(_) => {}
        }
    }

    /// Call it after removing an association without the programs' help.
    pub fn note_removal<const W: usize>(&self, client: &Key<W>) {
        if let Some(tables) = &*self.lock() {
            tables.advance_epoch(epoch_of(client));
        }
    }

    /// The same after a copy between tables, which may evict or change any association.
    pub(super) fn note_copy(&self) {
        if let Some(tables) = &*self.lock() {
            (0..EPOCHS).for_each(|number| tables.advance_epoch(number));
        }
    }

    /// Gives the large maps' memory back, unless a group has SNAT. Call it when they are empty.
    pub fn release_if_unused(&self) -> Result<()> {
        let mut tables = self.lock();
        if self.pools.keys()?.is_empty() && tables.take().is_some() {
            TABLES.iter().try_for_each(|table| table.remove(&self.folder))?;
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Option<Arc<SnatTables>>> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
