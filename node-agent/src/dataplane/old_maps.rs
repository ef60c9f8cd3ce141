//! Maps of an earlier size or layout. Their programs keep forwarding until the migration is complete.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ulb_layout::{Address, Vip};

use super::host::HostEntry;
use super::learned_ids::IdTables;
use super::map::Map;
use super::ring::{ChangesRing, Ring};
use super::snat::SnatTables;
use super::tables::Tables;

pub struct OldMaps {
    pub host: HostEntry,
    pub tables: Tables,
    pub snat: Option<SnatTables>,
    pub learned_ids: IdTables,
    pub vips: Map<Address, Vip>,
    pub changes: ChangesRing,
    folder: PathBuf,
}

impl OldMaps {
    /// A release that changes any of these maps must keep a reader for their old form here.
    pub(super) fn open(folder: PathBuf) -> Result<Option<Self>> {
        let maps = folder.join("maps");
        // Programs are pinned last and removed first, so maps without them are incomplete and of no use.
        if !folder.join("programs/ulb_xdp").exists() {
            return remove(&folder).map(|()| None);
        }
        let host = HostEntry::open(&Map::open(&maps, "HOST")?)?;
        Ok(Some(Self {
            learned_ids: IdTables::open(&maps, host.secret())?,
            host,
            tables: Tables::open(&maps)?,
            snat: SnatTables::open(&maps)?,
            vips: Map::open(&maps, "VIPS")?,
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
