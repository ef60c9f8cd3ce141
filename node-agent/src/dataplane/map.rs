//! A pinned map with its key and value types.

#![expect(unsafe_code, reason = "a map is shared memory")]

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, ensure};
use aya::maps::MapInfo;
use aya_obj::generated::{BPF_ANY, BPF_NOEXIST};
use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use memmap2::{MmapOptions, MmapRaw};

use super::sys::{self, RawMap};

/// In entries. Any number of them that is a multiple of this starts on a page, even one of 64 KiB.
pub(super) const WINDOW: u32 = 8192;

/// How many entries the map that is pinned at `path` has room for. `None` if nothing is pinned there.
pub fn pinned_length(path: &Path) -> Result<Option<u32>> {
    let read = || anyhow::Ok(path.try_exists()?.then(|| MapInfo::from_pin(path)).transpose()?);
    Ok(read().with_context(|| format!("opening {}", path.display()))?.map(|info| info.max_entries()))
}

/// Copies one pinned map's entries into another of the same types. An array's that lie past the other's end are left out.
pub(super) fn copy_pinned(from: &Path, to: &Path) -> Result<()> {
    let copy = || {
        let (from, to) = (RawMap::open(from)?, RawMap::open(to)?);
        let (mut key, mut values) = (vec![0; from.info().key_size() as usize], vec![0; from.values_size()]);
        let mut last: Option<Vec<u8>> = None;
        for _ in 0..to.info().max_entries() {
            if sys::found(from.next_key(last.as_deref(), &mut key))?.is_none() {
                break;
            }
            if sys::found(from.lookup(&key, &mut values))?.is_some() {
                to.update(&key, &values, BPF_ANY)?;
            }
            last = Some(key.clone());
        }
        anyhow::Ok(())
    };
    copy().with_context(|| format!("copying {}", from.display()))
}

pub struct Map<K, V> {
    raw: RwLock<Arc<RawMap>>,
    name: &'static str,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub(super) fn open(folder: &Path, name: &'static str) -> Result<Self> {
        let path = folder.join(name);
        let raw = RawMap::open(&path).with_context(|| format!("opening {}", path.display()))?;
        let sizes = (raw.info().key_size() as usize, raw.info().value_size() as usize);
        ensure!(
            sizes == (size_of::<K>(), size_of::<V>()),
            "{} does not have this release's layout: `ulb-agent cleanup` removes it, and all associations",
            path.display()
        );
        Ok(Self { raw: RwLock::new(Arc::new(raw)), name, types: PhantomData })
    }

    /// From now on, this is the map that has its name in `folder`.
    pub(super) fn reopen(&self, folder: &Path) -> Result<()> {
        let new = Self::open(folder, self.name)?.raw();
        *self.raw.write().unwrap_or_else(PoisonError::into_inner) = new;
        Ok(())
    }

    fn raw(&self) -> Arc<RawMap> {
        Arc::clone(&self.raw.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// How many entries there is room for.
    pub fn length(&self) -> u32 {
        self.raw().info().max_entries()
    }

    /// The key's value, or one for each CPU in a per-CPU map. It is empty if the key is missing.
    pub fn get_all(&self, key: &K) -> Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.raw().copies()];
        let result = self.raw().lookup(bytes_of(key), cast_slice_mut(&mut values));
        let found = sys::found(result).with_context(|| format!("reading {}", self.name))?;
        Ok(if found.is_some() { values } else { Vec::new() })
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        Ok(self.get_all(key)?.pop())
    }

    pub fn put(&self, key: &K, value: &V) -> Result<()> {
        let values = vec![*value; self.raw().copies()];
        self.raw()
            .update(bytes_of(key), cast_slice(&values), BPF_ANY)
            .with_context(|| format!("writing to {}", self.name))
    }

    /// Returns false if the key is there already, or the map is full.
    pub fn add(&self, key: &K, value: &V) -> Result<bool> {
        match self.raw().update(bytes_of(key), bytes_of(value), BPF_NOEXIST) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EEXIST | libc::E2BIG)) => Ok(false),
            result => result.map(|()| true).with_context(|| format!("writing to {}", self.name)),
        }
    }

    /// Puts the value, or removes the key if there is none. An array's keys can't be removed.
    pub fn set(&self, key: &K, value: Option<&V>) -> Result<()> {
        let Some(value) = value else {
            let result = self.raw().delete(bytes_of(key));
            return sys::found(result).map(drop).with_context(|| format!("removing from {}", self.name));
        };
        self.put(key, value)
    }

    pub fn keys(&self) -> Result<Vec<K>> {
        let mut keys: Vec<K> = Vec::new();
        loop {
            let mut next = K::zeroed();
            let result = self.raw().next_key(keys.last().map(bytes_of), bytes_of_mut(&mut next));
            match sys::found(result).with_context(|| format!("listing {}", self.name))? {
                Some(()) => keys.push(next),
                None => return Ok(keys),
            }
        }
    }

    pub fn entries(&self) -> Result<BTreeMap<K, V>>
    where
        K: Ord,
    {
        let entry = |key| self.get(&key).map(|value| Some((key, value?))).transpose();
        self.keys()?.into_iter().filter_map(entry).collect()
    }
}

impl<V: Pod> Map<u32, V> {
    /// An array's entries that are not all zeroes.
    pub fn used(&self) -> Result<Vec<(u32, V)>> {
        let mut used = Vec::new();
        self.for_each_window(|first, words| {
            for (index, entry) in ulb_layout::scan::used_entries(words, size_of::<V>() / 8) {
                let entry: Vec<_> =
                    entry.iter().map(|word| word.load(std::sync::atomic::Ordering::Relaxed)).collect();
                used.push((first + index as u32, bytemuck::pod_read_unaligned(cast_slice(&entry))));
            }
            Ok(())
        })?;
        Ok(used)
    }

    /// Maps an array a part at a time, so that it doesn't count as the agent's own memory. `visit`
    /// gets the index of the part's first entry.
    pub fn for_each_window(&self, mut visit: impl FnMut(u32, &[AtomicU64]) -> Result<()>) -> Result<()> {
        // The same map to the end, even if it is reopened meanwhile.
        let map = Self { raw: RwLock::new(self.raw()), ..*self };
        for first in (0..map.length()).step_by(WINDOW as usize) {
            visit(first, map.window(first)?.words())?;
        }
        Ok(())
    }

    /// The part that starts at this multiple of [`WINDOW`].
    pub(super) fn window(&self, first: u32) -> Result<Mapping> {
        self.map(first, WINDOW.min(self.length() - first))
    }

    pub fn map_all(&self) -> Result<Mapping> {
        self.map(0, self.length())
    }

    pub(super) fn map(&self, first: u32, count: u32) -> Result<Mapping> {
        const { assert!(size_of::<V>().is_multiple_of(8)) };
        let mut options = MmapOptions::new();
        options.offset(u64::from(first) * size_of::<V>() as u64).len(count as usize * size_of::<V>());
        Ok(Mapping(options.map_raw(&self.raw().as_fd()).with_context(|| format!("mapping {}", self.name))?))
    }
}

/// A part of an array's memory, which the kernel programs use at the same time.
pub struct Mapping(MmapRaw);

impl Mapping {
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory stays mapped while `self` lives. It starts at an entry, which `Map::map` makes
        // sure is aligned to 8 bytes. Any bits are a valid atomic, and atomics may change while they are
        // borrowed.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}
