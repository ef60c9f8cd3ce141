//! The agent's side of [`ulb_layout::spill`]. Spill tables are pinned beside the other maps, so a new agent goes on
//! where one that died left off.

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use ulb_layout::spill::{Spill, TableId};
use ulb_layout::table::{Bucket, Geometry};

use super::map::Map;
use super::sys;
use super::tables::Tables;

/// By [`TableId`].
pub(super) const NAMES: [&str; 3] = ["SPILL_V4", "SPILL_V6", "SPILL_RECORDS"];
const NARROW_AT: &str = "NARROW_SPILL_AT";
const WIDE_AT: &str = "WIDE_SPILL_AT";
/// The programs find these pins when they are loaded.
pub(super) fn pin_arrays(folder: &Path) -> Result<()> {
    let (narrow, wide) = (sys::create_inner_array::<Bucket<1>>, sys::create_inner_array::<Bucket<3>>);
    for (name, model) in [(NARROW_AT, narrow(NARROW_AT, 1)?), (WIDE_AT, wide(WIDE_AT, 1)?)] {
        if !folder.join(name).exists() {
            let array = sys::create_array_of_maps(name, model.as_fd(), NAMES.len() as u32)?;
            sys::pin(array.as_fd(), &folder.join(name))?;
        }
    }
    Ok(())
}

/// By [`TableId`]: the capacity that a table is to get, if it has a spill table.
pub(super) fn pinned_targets(folder: &Path) -> Result<[Option<u32>; 3]> {
    if folder.join("SPILLS").exists() { targets(&Map::open(folder, "SPILLS")?) } else { Ok([None; 3]) }
}

fn targets(entries: &Map<u32, Spill>) -> Result<[Option<u32>; 3]> {
    let target = |id| anyhow::Ok(entries.get(&id)?.map(|spill| spill.target).filter(|target| *target != 0));
    Ok([target(0)?, target(1)?, target(2)?])
}

pub struct Spills {
    entries: Map<u32, Spill>,
    narrow_at: Map<u32, i32>,
    wide_at: Map<u32, i32>,
    folder: PathBuf,
    /// [`targets`], which every round asks for. It is locked while a spill table is made or removed.
    targets: Mutex<[Option<u32>; 3]>,
}

impl Spills {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let entries = Map::open(folder, "SPILLS")?;
        Ok(Self {
            targets: Mutex::new(targets(&entries)?),
            entries,
            narrow_at: Map::open(folder, NARROW_AT)?,
            wide_at: Map::open(folder, WIDE_AT)?,
            folder: folder.to_owned(),
        })
    }

    /// See [`pinned_targets`].
    pub fn targets(&self) -> [Option<u32>; 3] {
        *self.lock()
    }

    /// Starts to resize a table, unless that is under way or it no longer has the capacity `from`. The spill table gets
    /// `capacity`.
    pub fn begin(
        &self,
        tables: &Tables,
        id: TableId,
        (from, target): (u32, u32),
        capacity: u32,
    ) -> Result<()> {
        let mut targets = self.lock();
        let (table, name) = (tables.table(id), NAMES[id as usize]);
        if targets[id as usize].is_some() || table.capacity() != from {
            return Ok(());
        }
        let geometry = Geometry::for_capacity(capacity);
        let map = if id == TableId::AssociationsV4 {
            sys::create_inner_array::<Bucket<1>>(name, geometry.buckets())
        } else {
            sys::create_inner_array::<Bucket<3>>(name, geometry.buckets())
        };
        let map = map.with_context(|| format!("making {name}"))?;
        sys::found(std::fs::remove_file(self.folder.join(name)))?;
        sys::pin(map.as_fd(), &self.folder.join(name)).with_context(|| format!("pinning {name}"))?;
        table.reopen(&self.folder)?;
        // The entry comes first, because setting the pointer takes effect at once and then blocks for milliseconds.
        self.entries.put(&(id as u32), &Spill { geometry, is_open: 1, target })?;
        targets[id as usize] = Some(target);
        self.point_at(id)
    }

    /// Gives a resize that is under way a higher target, unless its spill table is being emptied.
    pub(super) fn raise(&self, id: TableId, target: u32) -> Result<()> {
        self.change(id, |spill| {
            if spill.is_open == 0 { spill } else { Spill { target: target.max(spill.target), ..spill } }
        })
    }

    /// Also waits until every program that is running has ended, as the kernel does when such a pointer is set.
    pub(super) fn point_at(&self, id: TableId) -> Result<()> {
        let map = sys::open_pin(&self.folder.join(NAMES[id as usize]))?;
        self.pointers(id).put(&(id as u32), &map.as_raw_fd())
    }

    /// New entries go to the table itself again.
    pub(super) fn close(&self, id: TableId) -> Result<()> {
        self.change(id, |spill| Spill { is_open: 0, ..spill })
    }

    fn change(&self, id: TableId, change: impl FnOnce(Spill) -> Spill) -> Result<()> {
        let mut targets = self.lock();
        let Some(spill) = self.entries.get(&(id as u32))?.filter(|spill| spill.target != 0).map(change)
        else {
            return Ok(());
        };
        self.entries.put(&(id as u32), &spill)?;
        targets[id as usize] = Some(spill.target);
        Ok(())
    }

    /// Call this once the table has all that its spill table holds.
    pub(super) fn end(&self, tables: &Tables, id: TableId) -> Result<()> {
        let mut targets = self.lock();
        self.entries.put(&(id as u32), &Spill::default())?;
        targets[id as usize] = None;
        sys::found(std::fs::remove_file(self.folder.join(NAMES[id as usize])))?;
        tables.table(id).reopen(&self.folder)?;
        self.pointers(id).set(&(id as u32), None)
    }

    /// Mends what an agent left half done in [`Self::begin`] or [`Self::end`].
    pub(super) fn recover(&self, tables: &Tables) -> Result<()> {
        for (id, target) in TableId::ALL.into_iter().zip(self.targets()) {
            if target.is_some() {
                self.point_at(id)?;
            } else if self.folder.join(NAMES[id as usize]).exists()
                || self.pointers(id).get(&(id as u32))?.is_some()
            {
                self.end(tables, id)?;
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, [Option<u32>; 3]> {
        self.targets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pointers(&self, id: TableId) -> &Map<u32, i32> {
        if id == TableId::AssociationsV4 { &self.narrow_at } else { &self.wide_at }
    }
}
