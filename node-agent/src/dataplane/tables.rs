//! The tables, and the arrays that give their ids a meaning: all that a later release must read of
//! this layout to take its associations over.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use ulb_core::image::PoolImage;
use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, BackendId, Frontend, FrontendId, Pool, PoolId};

use super::map::Map;
use super::table::Table;

pub struct Tables {
    pub associations_v4: Table<1>,
    pub associations_v6: Table<3>,
    pub reply_records: Table<3>,
    pub frontends: Map<u32, Frontend>,
    pub backends: Map<u32, Backend>,
    pub pools: Map<u32, Pool>,
}

impl Tables {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            associations_v4: Table(Map::open(folder, "ASSOCIATIONS_V4")?),
            associations_v6: Table(Map::open(folder, "ASSOCIATIONS_V6")?),
            reply_records: Table(Map::open(folder, "REPLY_RECORDS")?),
            frontends: Map::open(folder, "FRONTENDS")?,
            backends: Map::open(folder, "BACKENDS")?,
            pools: Map::open(folder, "POOLS")?,
        })
    }

    /// With only what the three arrays hold.
    pub fn pools(&self) -> Result<BTreeMap<PoolId, PoolImage>> {
        let mut pools = BTreeMap::<_, PoolImage>::new();
        for (id, pool) in self.pools.used()? {
            pools.entry(id as PoolId).or_default().pool = pool;
        }
        for (id, frontend) in self.frontends.used()? {
            pools.entry(frontend.pool).or_default().frontends.insert(id as FrontendId, frontend);
        }
        for (id, backend) in self.backends.used()? {
            pools.entry(backend.pool).or_default().backends.insert(id as BackendId, backend);
        }
        Ok(pools)
    }

    /// Shows `visit` the associations of both families. An error from it ends the walk.
    pub fn walk_associations(&self, mut visit: impl FnMut(&Key<3>, Value) -> Result<()>) -> Result<()> {
        self.associations_v4.walk(|key, value| visit(&key.widen(), value))?;
        self.associations_v6.walk(visit)
    }
}
