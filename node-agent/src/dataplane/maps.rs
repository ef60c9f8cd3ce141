//! All the maps: carrying out a plan's writes, and reading back what they hold.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use ulb_core::image::{Image, Indexes, Write};
use ulb_core::plan::Capacity;
use ulb_layout::{
    Address, Backend, BackendCounters, BackendId, Endpoint, Frontend, FrontendId, Hop, OwnFlow, Page,
    PageKey, Peer, Pool, PoolCounters, PoolId, Prefix, Sender,
};

use super::host::HostEntry;
use super::map::Map;
use super::table::Table;

pub struct Maps {
    pub host: HostEntry,
    pub associations_v4: Table<1>,
    pub associations_v6: Table<3>,
    pub reply_records: Table<3>,
    pub frontends: Map<u32, Frontend>,
    pub backends: Map<u32, Backend>,
    pub pools: Map<u32, Pool>,
    pub turns: Map<u32, u64>,
    pub picks: Map<PageKey, Page>,
    pub frontend_index: Map<Endpoint, FrontendId>,
    pub senders: Map<Endpoint, Sender>,
    pub targets: Map<u64, BackendId>,
    pub nodes: Map<Address, Peer>,
    pub source_ranges: Map<Prefix, u8>,
    pub routes: Map<Prefix, Hop>,
    pub own_flows: Map<OwnFlow, u32>,
    backend_counters: Map<u32, BackendCounters>,
    pool_counters: Map<u32, PoolCounters>,
}

impl Maps {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            host: HostEntry::open(&Map::open(folder, "HOST")?)?,
            associations_v4: Table(Map::open(folder, "ASSOCIATIONS_V4")?),
            associations_v6: Table(Map::open(folder, "ASSOCIATIONS_V6")?),
            reply_records: Table(Map::open(folder, "REPLY_RECORDS")?),
            frontends: Map::open(folder, "FRONTENDS")?,
            backends: Map::open(folder, "BACKENDS")?,
            pools: Map::open(folder, "POOLS")?,
            turns: Map::open(folder, "TURNS")?,
            picks: Map::open(folder, "PICKS")?,
            frontend_index: Map::open(folder, "FRONTEND_INDEX")?,
            senders: Map::open(folder, "SENDERS")?,
            targets: Map::open(folder, "TARGETS")?,
            nodes: Map::open(folder, "NODES")?,
            source_ranges: Map::open(folder, "SOURCE_RANGES")?,
            routes: Map::open(folder, "ROUTES")?,
            own_flows: Map::open(folder, "OWN_FLOWS")?,
            backend_counters: Map::open(folder, "BACKEND_COUNTERS")?,
            pool_counters: Map::open(folder, "POOL_COUNTERS")?,
        })
    }

    pub fn capacity(&self) -> Capacity {
        Capacity {
            pools: self.pools.length(),
            frontends: self.frontends.length(),
            backends: self.backends.length(),
            senders: self.senders.length(),
        }
    }

    pub fn write(&self, write: &Write) -> Result<()> {
        match write {
            Write::ResetPoolCounters(id) => {
                self.turns.put(&u32::from(*id), &0)?;
                put_entry(&self.pool_counters, *id, None)
            }
            Write::ResetBackendCounters(id) => put_entry(&self.backend_counters, *id, None),
            Write::HandOff(settings) => {
                self.host.set_hand_off(settings);
                Ok(())
            }
            Write::Node(address, peer) => self.nodes.set(address, peer.as_ref()),
            Write::Route(prefix, hop) => self.routes.set(prefix, hop.as_ref()),
            Write::Pool(id, pool) => put_entry(&self.pools, *id, pool.as_ref()),
            Write::SourceRange(range, present) => self.source_ranges.set(range, present.map(|()| &1)),
            Write::Page(key, page) => self.picks.set(key, page.as_deref()),
            Write::Backend(id, backend) => put_entry(&self.backends, *id, backend.as_deref()),
            Write::Frontend(id, frontend) => put_entry(&self.frontends, *id, frontend.as_ref()),
            Write::Target(target, id) => self.targets.set(target, id.as_ref()),
            Write::Sender(endpoint, sender) => self.senders.set(endpoint, sender.as_ref()),
            Write::FrontendIndex(endpoint, id) => self.frontend_index.set(endpoint, id.as_ref()),
        }
    }

    pub fn image(&self) -> Result<Image> {
        let mut image = Image {
            indexes: Indexes {
                frontends: self.frontend_index.entries()?,
                senders: self.senders.entries()?,
                targets: self.targets.entries()?,
            },
            hand_off: self.host.hand_off(),
            nodes: self.nodes.entries()?,
            routes: self.routes.entries()?,
            ..Image::default()
        };
        let pools = &mut image.pools;
        for (id, pool) in self.pools.used()? {
            pools.entry(id as PoolId).or_default().pool = pool;
        }
        for (id, frontend) in self.frontends.used()? {
            pools.entry(frontend.pool).or_default().frontends.insert(id as FrontendId, frontend);
        }
        for (id, backend) in self.backends.used()? {
            pools.entry(backend.pool).or_default().backends.insert(id as BackendId, backend);
        }
        for range in self.source_ranges.keys()? {
            pools.entry(range.scope as PoolId).or_default().source_ranges.insert(range);
        }
        for key in self.picks.keys()? {
            pools.entry(key.pool).or_default().pages.insert(key.page);
        }
        Ok(image)
    }

    /// Summed over the CPUs.
    pub fn backend_counters(&self, id: BackendId) -> Result<BackendCounters> {
        Ok(sum(&self.backend_counters.get_all(&id.into())?))
    }

    /// Summed over the CPUs. Pool 0 has the drops that belong to no balancer.
    pub fn pool_counters(&self, id: PoolId) -> Result<PoolCounters> {
        Ok(sum(&self.pool_counters.get_all(&id.into())?))
    }
}

fn put_entry<V: Pod>(array: &Map<u32, V>, id: u16, entry: Option<&V>) -> Result<()> {
    array.put(&id.into(), entry.unwrap_or(&Zeroable::zeroed()))
}

/// Of structs that are all 64-bit counters.
fn sum<T: Pod>(copies: &[T]) -> T {
    let mut sum = [T::zeroed()];
    let totals: &mut [u64] = bytemuck::cast_slice_mut(&mut sum);
    for copy in bytemuck::cast_slice::<T, u64>(copies).chunks_exact(totals.len()) {
        totals.iter_mut().zip(copy).for_each(|(total, count)| *total = total.wrapping_add(*count));
    }
    sum[0]
}
