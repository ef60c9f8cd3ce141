//! Maps of an earlier size or layout. Their programs forward until the new maps have all that they hold.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::host::HostEntry;
use super::load::{ChangesRing, Ring};
use super::map::Map;
use super::tables::Tables;

pub struct Predecessor {
    pub host: HostEntry,
    pub tables: Tables,
    pub changes: ChangesRing,
    folder: PathBuf,
}

impl Predecessor {
    /// A release that changes any of these maps must keep a reader for their old form here.
    pub(super) fn open(folder: PathBuf) -> Result<Option<Self>> {
        let maps = folder.join("maps");
        // Programs are pinned once the maps are whole, and are the first to go.
        if !folder.join("programs/ulb_xdp").exists() {
            return remove(&folder).map(|()| None);
        }
        Ok(Some(Self {
            host: HostEntry::open(&Map::open(&maps, "HOST")?)?,
            tables: Tables::open(&maps)?,
            changes: Ring::open(&maps.join("CHANGES"))?,
            folder,
        }))
    }

    pub fn remove(self) -> Result<()> {
        remove(&self.folder.join("programs"))?;
        remove(&self.folder)
    }
}

fn remove(folder: &std::path::Path) -> Result<()> {
    std::fs::remove_dir_all(folder).with_context(|| format!("removing {}", folder.display()))
}
