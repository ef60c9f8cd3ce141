//! A pinned map with its key and value types.

use std::collections::BTreeMap;
use std::io;
use std::marker::PhantomData;
use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::sys::{self, Command};

const PER_CPU_ARRAY: u32 = 6;

/// The start of the kernel's `bpf_map_info`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    kind: u32,
    id: u32,
    key_size: u32,
    value_size: u32,
    entries: u32,
}

/// How many entries the map pinned there has room for, if there is one.
pub fn pinned_length(path: &Path) -> Result<Option<u32>> {
    let read = || sys::found(sys::open_pin(path))?.map(|map| sys::info::<Info>(map.as_fd())).transpose();
    Ok(read().with_context(|| format!("opening {}", path.display()))?.map(|info| info.entries))
}

pub struct Map<K, V> {
    fd: OwnedFd,
    name: &'static str,
    entries: u32,
    /// How many values a key has: one, or one for each CPU.
    copies: usize,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub(super) fn open(folder: &Path, name: &'static str) -> Result<Self> {
        let path = folder.join(name);
        let fd = sys::open_pin(&path).with_context(|| format!("opening {}", path.display()))?;
        let info: Info = sys::info(fd.as_fd())?;
        ensure!(
            (info.key_size as usize, info.value_size as usize) == (size_of::<K>(), size_of::<V>()),
            "{} does not have this release's layout: `ulb-agent cleanup` removes it, and all associations",
            path.display()
        );
        let copies = if info.kind == PER_CPU_ARRAY { super::load::possible_cpus()? } else { 1 };
        ensure!(copies == 1 || size_of::<V>().is_multiple_of(8), "the kernel would pad the values of {name}");
        Ok(Self { fd, name, entries: info.entries, copies, types: PhantomData })
    }

    /// How many entries there is room for.
    pub fn length(&self) -> u32 {
        self.entries
    }

    /// The key's values: one for each CPU in a per-CPU map. None if the key is missing.
    pub fn get_all(&self, key: &K) -> Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.copies];
        // SAFETY: `open` checked the sizes, and `values` has room for every copy.
        let result = unsafe { self.call(Command::MapLookup, key, values.as_mut_ptr() as u64) };
        let found = sys::found(result).with_context(|| format!("reading {}", self.name))?;
        Ok(if found.is_some() { values } else { Vec::new() })
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        Ok(self.get_all(key)?.pop())
    }

    pub fn put(&self, key: &K, value: &V) -> Result<()> {
        let values = vec![*value; self.copies];
        // SAFETY: `open` checked the sizes, and `values` holds every copy.
        unsafe { self.call(Command::MapUpdate, key, values.as_ptr() as u64) }
            .with_context(|| format!("writing to {}", self.name))
    }

    /// Puts the value, or with none removes the key. Not for arrays.
    pub fn set(&self, key: &K, value: Option<&V>) -> Result<()> {
        let Some(value) = value else {
            // SAFETY: `open` checked the key's size.
            let result = unsafe { self.call(Command::MapDelete, key, 0) };
            return sys::found(result).map(drop).with_context(|| format!("removing from {}", self.name));
        };
        self.put(key, value)
    }

    pub fn keys(&self) -> Result<Vec<K>> {
        let mut keys: Vec<K> = Vec::new();
        loop {
            let mut next = K::zeroed();
            let last = keys.last().map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: `open` checked the key's size, and a null key asks for the first.
            let result = unsafe { self.call(Command::MapNextKey, last, (&raw mut next) as u64) };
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

    /// # Safety
    /// `key` and `value` point to what `command` takes.
    unsafe fn call(&self, command: Command, key: *const K, value: u64) -> io::Result<()> {
        let mut attributes = [sys::number(self.fd.as_fd()).into(), key as u64, value];
        // SAFETY: the caller's promise.
        unsafe { sys::bpf(command, &mut attributes) }.map(drop)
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
                used.push((first + index as u32, bytemuck::pod_read_unaligned(bytemuck::cast_slice(&entry))));
            }
            Ok(())
        })?;
        Ok(used)
    }

    /// Maps an array a part at a time, so that it doesn't count as the agent's own memory. `visit`
    /// gets the index of the part's first entry.
    pub fn for_each_window(&self, mut visit: impl FnMut(u32, &[AtomicU64]) -> Result<()>) -> Result<()> {
        // Any number of entries that is a multiple of 8,192 starts on a page, even one of 64 KiB.
        const WINDOW: u32 = 8192;
        for first in (0..self.entries).step_by(WINDOW as usize) {
            visit(first, self.map(first, WINDOW.min(self.entries - first))?.words())?;
        }
        Ok(())
    }

    pub fn map_all(&self) -> Result<Mapping> {
        self.map(0, self.entries)
    }

    fn map(&self, first: u32, count: u32) -> Result<Mapping> {
        const { assert!(size_of::<V>().is_multiple_of(8)) };
        let bytes = NonZero::new(count as usize * size_of::<V>()).context("an empty map")?;
        let (access, offset) =
            (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, i64::from(first) * size_of::<V>() as i64);
        // SAFETY: a new mapping, at an address of the kernel's choosing.
        let start = unsafe { mmap(None, bytes, access, MapFlags::MAP_SHARED, &self.fd, offset) }
            .with_context(|| format!("mapping {}", self.name))?;
        Ok(Mapping { start: start.cast(), words: bytes.get() / 8 })
    }
}

/// Memory that the kernel programs use at the same time.
pub struct Mapping {
    start: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: it gives out nothing but atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: mapped until `drop`, and any bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.words) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: ours, and no borrow of it is left.
        let _ = unsafe { munmap(self.start.cast(), self.words * 8) };
    }
}
