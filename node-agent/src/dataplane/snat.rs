//! The maps of SNAT. The two large ones are made when a balancer first needs them, and go when their last port is free.

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bytemuck::Pod;
use ulb_layout::GroupId;
use ulb_layout::snat::{Holder, Mapping, MappingKey, PoolKey, PortKey, SnatPool};

use super::map::Map;
use super::sys;

/// A large map's name, and that of the array through which the programs reach it.
type Names = (&'static str, &'static str);
const MAPPINGS: Names = ("SNAT_MAPPINGS", "SNAT_MAPPINGS_AT");
const HOLDERS: Names = ("SNAT_HOLDERS", "SNAT_HOLDERS_AT");

pub struct SnatMaps {
    pub pools: Map<PoolKey, SnatPool>,
    tables: Mutex<Option<Arc<SnatTables>>>,
    folder: PathBuf,
    capacity: u32,
}

pub struct SnatTables {
    pub mappings: Map<MappingKey, Mapping>,
    pub holders: Map<PortKey, Holder>,
    editing: Mutex<()>,
}

impl SnatTables {
    /// `None` unless both maps exist.
    pub(super) fn open(folder: &Path) -> Result<Option<Self>> {
        if [MAPPINGS, HOLDERS].iter().any(|(name, _)| !folder.join(name).exists()) {
            return Ok(None);
        }
        let (mappings, holders) = (Map::open(folder, MAPPINGS.0)?, Map::open(folder, HOLDERS.0)?);
        Ok(Some(Self { mappings, holders, editing: Mutex::default() }))
    }

    /// Hold this while you change a port's entries.
    pub fn edit(&self) -> MutexGuard<'_, ()> {
        self.editing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The programs find these pins when they are loaded.
pub(super) fn pin_arrays(folder: &Path) -> Result<()> {
    pin_array::<MappingKey, Mapping>(folder, MAPPINGS)?;
    pin_array::<PortKey, Holder>(folder, HOLDERS)
}

fn pin_array<K, V>(folder: &Path, (name, array): Names) -> Result<()> {
    if !folder.join(array).exists() {
        let model = sys::create_hash_map::<K, V>(name, 1)?;
        sys::pin(sys::create_array_of_one_map(array, model.as_fd())?.as_fd(), &folder.join(array))?;
    }
    Ok(())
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
            self.create::<MappingKey, Mapping>(MAPPINGS)?;
            self.create::<PortKey, Holder>(HOLDERS)?;
            *tables = SnatTables::open(&self.folder)?.map(Arc::new);
        }
        self.pools.set(&PoolKey::new(group), pool)
    }

    /// Gives the large maps' memory back, unless a group has SNAT. Call it when they are empty.
    pub fn release_if_unused(&self) -> Result<()> {
        let mut tables = self.lock();
        if self.pools.keys()?.is_empty() && tables.take().is_some() {
            for (name, array) in [MAPPINGS, HOLDERS] {
                std::fs::remove_file(self.folder.join(name)).with_context(|| format!("removing {name}"))?;
                Map::<u32, i32>::open(&self.folder, array)?.set(&0, None)?;
            }
        }
        Ok(())
    }

    /// The pin comes last, so a map that is pinned is one that the programs reach.
    fn create<K: Pod, V: Pod>(&self, (name, array): Names) -> Result<()> {
        let map =
            sys::create_hash_map::<K, V>(name, self.capacity).with_context(|| format!("making {name}"))?;
        Map::<u32, i32>::open(&self.folder, array)?.put(&0, &map.as_raw_fd())?;
        let path = self.folder.join(name);
        sys::found(std::fs::remove_file(&path))?;
        sys::pin(map.as_fd(), &path).with_context(|| format!("pinning {name}"))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Arc<SnatTables>>> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
