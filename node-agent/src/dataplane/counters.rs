//! A map of counters, in whichever of its two forms the programs use.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ulb_layout::SHARDS;

use super::map::Map;

/// A `T` consists only of 64-bit counters, and a `Shard` starts with a `T`.
pub(super) enum CounterMap<T, Shard> {
    PerCpu(Map<u32, T>),
    Sharded(Map<u32, [Shard; SHARDS]>),
}

impl<T: Pod, Shard: Pod> CounterMap<T, Shard> {
    /// The form that is not in use has one entry.
    pub fn open(folder: &Path, per_cpu: &'static str, sharded: &'static str) -> Result<Self> {
        let sharded = Map::open(folder, sharded)?;
        Ok(if sharded.length() > 1 {
            Self::Sharded(sharded)
        } else {
            Self::PerCpu(Map::open(folder, per_cpu)?)
        })
    }

    pub fn reopen(&self, folder: &Path) -> Result<()> {
        match self {
            Self::PerCpu(map) => map.reopen(folder),
            Self::Sharded(map) => map.reopen(folder),
        }
    }

    pub fn reset(&self, id: u16) -> Result<()> {
        match self {
            Self::PerCpu(map) => map.put(&id.into(), &Zeroable::zeroed()),
            Self::Sharded(map) => map.put(&id.into(), &Zeroable::zeroed()),
        }
    }

    pub fn total(&self, id: u16) -> Result<T> {
        Ok(match self {
            Self::PerCpu(map) => sum(&map.get_all(&id.into())?),
            Self::Sharded(map) => sum(map.get_all(&id.into())?.as_flattened()),
        })
    }
}

fn sum<Part: Pod, T: Pod>(parts: &[Part]) -> T {
    let mut sum = [T::zeroed()];
    let totals: &mut [u64] = cast_slice_mut(&mut sum);
    for part in cast_slice::<Part, u64>(parts).chunks_exact(size_of::<Part>() / 8) {
        totals.iter_mut().zip(part).for_each(|(total, count)| *total = total.wrapping_add(*count));
    }
    sum[0]
}
