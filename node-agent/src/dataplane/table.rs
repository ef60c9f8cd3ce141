//! The agent's side of a table of associations or reply records, which the programs change concurrently.

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result};
use ulb_layout::scan::used_entries;
use ulb_layout::spill::TableId;
use ulb_layout::table::{Bucket, CANDIDATES, Geometry, Key, SLOTS, Secret, Value};

use super::map::Map;
use super::sizes::TABLES;
use super::spills;
use super::table_copy::{Copier, TableCopy};
use super::tables::Gate;

/// So many buckets tell how full a table is to within a few percent, since the hash spreads its entries evenly.
const SAMPLE: u32 = 512;

/// What a sweep does with an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepAction {
    Keep,
    Remove,
    Replace(Value),
}

type Buckets<const W: usize> = Map<u32, Bucket<W>>;

/// While it is resized, some of its entries are in its spill table. Every method covers those too, unless it says otherwise.
pub struct Table<const W: usize> {
    id: TableId,
    parts: RwLock<Parts<W>>,
    gate: Gate,
}

#[derive(Clone)]
pub(super) struct Parts<const W: usize> {
    own: Arc<Buckets<W>>,
    spill: Option<Arc<Buckets<W>>>,
}

impl<const W: usize> Parts<W> {
    fn open(folder: &Path, id: TableId) -> Result<Self> {
        let name = spills::NAMES[id as usize];
        let spill = folder.join(name).exists().then(|| Map::open(folder, name).map(Arc::new)).transpose()?;
        Ok(Self { own: Arc::new(Map::open(folder, TABLES[id as usize])?), spill })
    }

    fn both(&self) -> impl Iterator<Item = &Arc<Buckets<W>>> {
        std::iter::once(&self.own).chain(&self.spill)
    }

    /// Calls `visit` for every entry, with its slot's number. The numbers ascend, and the spill table's follow the table's own.
    pub fn walk(&self, mut visit: impl FnMut(u32, &Key<W>, Value) -> Result<()>) -> Result<()> {
        let firsts = [0, self.own.length() * SLOTS as u32];
        let mut maps = self.both().zip(firsts);
        maps.try_for_each(|(map, first)| {
            walk_map(map, |number, key, value| visit(first + number, key, value))
        })
    }
}

impl<const W: usize> Table<W> {
    pub(super) fn open(folder: &Path, id: TableId, gate: &Gate) -> Result<Self> {
        Ok(Self { id, parts: RwLock::new(Parts::open(folder, id)?), gate: gate.clone() })
    }

    pub(super) fn parts(&self) -> Parts<W> {
        self.parts.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Without the spill table.
    pub(super) fn own(&self) -> Arc<Buckets<W>> {
        self.parts().own
    }

    pub fn geometry(&self) -> Geometry {
        Geometry::of_table(self.own().length())
    }

    pub fn find(&self, key: &Key<W>, secret: &Secret) -> Result<Option<Value>> {
        let found = self.parts().both().find_map(|map| find_in(map, key, secret).transpose()).transpose()?;
        Ok(found.map(|(_, value)| value))
    }

    /// The same, after the slot's number, and without the spill table.
    pub(super) fn find_slot(&self, key: &Key<W>, secret: &Secret) -> Result<Option<(u32, Value)>> {
        find_in(&self.own(), key, secret)
    }

    /// Calls `visit` for every entry, and stops at its first error. `visit` may block: a resize does not wait, and
    /// the walk then goes on over the replaced maps, which keep their entries.
    pub fn walk(&self, mut visit: impl FnMut(&Key<W>, Value) -> Result<()>) -> Result<()> {
        let parts = {
            let _shared = self.gate.share();
            self.parts()
        };
        parts.walk(|_, key, value| visit(key, value))
    }

    /// Does what `decide` says with each entry, and calls `removed` after each removal. If a packet changes
    /// an entry meanwhile, `decide` sees it again. Only one sweep may run at a time.
    pub fn sweep(
        &self,
        mut decide: impl FnMut(&Key<W>, Value) -> SweepAction,
        mut removed: impl FnMut(&Key<W>, Value),
    ) -> Result<()> {
        let _shared = self.gate.share();
        let mut sweep_window = |_, words: &[AtomicU64]| {
            for (_, slot) in used_entries(words, W + 1) {
                if slot[W].load(Relaxed) == Value::WIPING.0 {
                    wipe(slot);
                }
                while let Some((key, value)) = read(slot) {
                    let new = match decide(&key, value) {
                        SweepAction::Keep => break,
                        SweepAction::Remove => Value::WIPING,
                        SweepAction::Replace(new) => new,
                    };
                    if slot[W].compare_exchange(value.0, new.0, AcqRel, Relaxed).is_ok() {
                        if new == Value::WIPING {
                            wipe(slot);
                            removed(&key, value);
                        }
                        break;
                    }
                }
            }
            Ok(())
        };
        self.parts().both().try_for_each(|map| map.for_each_window(&mut sweep_window))
    }
}

/// What resizing asks of a table, whatever its keys.
pub trait AnyTable {
    fn capacity(&self) -> u32;
    /// About how many entries it has. This takes microseconds.
    fn estimate(&self) -> Result<u32>;
    /// Whether it has a spill table, and that holds as much as its capacity.
    fn is_spill_full(&self) -> Result<bool>;
    fn is_empty(&self) -> Result<bool>;
    /// From now on, the table and its spill table are those that are pinned in `folder`.
    fn reopen(&self, folder: &Path) -> Result<()>;
    /// A copy into the table of the same name in `folder`, without the spill table.
    fn copy_into(&self, folder: &Path, secret: Secret) -> Result<Box<dyn TableCopy>>;
    fn copy_from_spill(&self, secret: Secret) -> Result<Box<dyn TableCopy>>;
}

impl<const W: usize> AnyTable for Table<W> {
    fn capacity(&self) -> u32 {
        self.geometry().capacity()
    }

    fn estimate(&self) -> Result<u32> {
        self.parts().both().map(|map| estimate(map)).sum()
    }

    fn is_spill_full(&self) -> Result<bool> {
        let Some(spill) = self.parts().spill else { return Ok(false) };
        Ok(estimate(&spill)? >= Geometry::of_table(spill.length()).capacity())
    }

    fn is_empty(&self) -> Result<bool> {
        let mut is_empty = self.estimate()? == 0;
        if is_empty {
            self.walk(|_, _| {
                is_empty = false;
                Ok(())
            })?;
        }
        Ok(is_empty)
    }

    fn reopen(&self, folder: &Path) -> Result<()> {
        let mut parts = self.parts.write().unwrap_or_else(PoisonError::into_inner);
        *parts = Parts::open(folder, self.id)?;
        Ok(())
    }

    fn copy_into(&self, folder: &Path, secret: Secret) -> Result<Box<dyn TableCopy>> {
        Ok(Box::new(Copier::new(self.own(), &Map::open(folder, TABLES[self.id as usize])?, secret)?))
    }

    fn copy_from_spill(&self, secret: Secret) -> Result<Box<dyn TableCopy>> {
        let Parts { own, spill } = self.parts();
        Ok(Box::new(Copier::new(spill.context("a spill table is missing")?, &own, secret)?))
    }
}

fn estimate<const W: usize>(map: &Buckets<W>) -> Result<u32> {
    let buckets = Geometry::of_table(map.length()).main;
    let sampled = buckets.min(SAMPLE);
    let used = used_entries(map.map(0, sampled)?.words(), W + 1).count();
    Ok((used as u64 * u64::from(buckets) / u64::from(sampled)) as u32)
}

fn find_in<const W: usize>(map: &Buckets<W>, key: &Key<W>, secret: &Secret) -> Result<Option<(u32, Value)>> {
    let geometry = Geometry::of_table(map.length());
    for candidate in 0..CANDIDATES {
        let bucket = geometry.bucket(key.hash(secret), candidate);
        let mut slots = (bucket * SLOTS as u32..).zip(map.get(&bucket)?.into_iter().flatten());
        if let Some((number, slot)) = slots.find(|(_, slot)| slot.key == *key && slot.value.backend() != 0) {
            return Ok(Some((number, slot.value)));
        }
    }
    Ok(None)
}

/// Calls `visit` for every entry, with its slot's number. The numbers ascend.
pub(super) fn walk_map<const W: usize>(
    map: &Buckets<W>,
    mut visit: impl FnMut(u32, &Key<W>, Value) -> Result<()>,
) -> Result<()> {
    map.for_each_window(|bucket, words| {
        used_entries(words, W + 1)
            .filter_map(|(index, slot)| Some((bucket * SLOTS as u32 + index as u32, read(slot)?)))
            .try_for_each(|(number, (key, value))| visit(number, &key, value))
    })
}

/// The slot's entry, if it holds one.
pub(super) fn read<const W: usize>(slot: &[AtomicU64]) -> Option<(Key<W>, Value)> {
    loop {
        let value = Value(slot[W].load(Acquire));
        if value.backend() == 0 {
            return None;
        }
        let key = Key(std::array::from_fn(|index| slot[index].load(Acquire)));
        // A program that replaces the key swaps the value first.
        if slot[W].load(Acquire) == value.0 {
            return Some((key, value));
        }
    }
}

/// Clears the value last, so that the slot looks free only once its key is gone.
fn wipe(slot: &[AtomicU64]) {
    slot.iter().for_each(|word| word.store(0, Release));
}
