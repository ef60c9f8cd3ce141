//! The cache of clients on this node. It is large, so it exists only while there is a balancer.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ulb_layout::Endpoint;

use super::map::Map;
use super::on_demand::OnDemand;
use super::{sizes, sys};

const TABLE: OnDemand = OnDemand::new("OWN_CLIENTS", "OWN_CLIENTS_AT", sys::create_lru_map::<Endpoint, u32>);
const CLIENTS: u32 = 1 << 16;

type Table = Arc<Map<Endpoint, u32>>;

pub struct OwnClients {
    table: Mutex<Option<Table>>,
    folder: PathBuf,
}

/// The programs find this pin when they are loaded.
pub(super) fn pin_array(folder: &Path) -> Result<()> {
    TABLE.pin_array(folder)
}

impl OwnClients {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        // An earlier release's programs used the same map without a pointer.
        let table = TABLE.adopt(folder)?.then(|| Map::open(folder, TABLE.name).map(Arc::new)).transpose()?;
        Ok(Self { table: Mutex::new(table), folder: folder.to_owned() })
    }

    pub fn table(&self) -> Option<Table> {
        self.lock().clone()
    }

    pub(super) fn ensure(&self) -> Result<()> {
        let mut table = self.lock();
        if table.is_none() {
            TABLE.create(&self.folder, sizes::lru_length(CLIENTS, sizes::possible_cpus()))?;
            *table = Some(Arc::new(Map::open(&self.folder, TABLE.name)?));
        }
        Ok(())
    }

    pub fn release(&self) -> Result<()> {
        self.lock().take().map_or(Ok(()), |_| TABLE.remove(&self.folder))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Table>> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
