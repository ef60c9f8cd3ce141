//! The agent's side of a table of associations or reply records, which the programs change concurrently.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use anyhow::Result;
use ulb_layout::scan::used_entries;
use ulb_layout::table::{Bucket, CANDIDATES, Geometry, Key, SLOTS, Secret, Value};

use super::map::Map;

/// What a sweep does with an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepAction {
    Keep,
    Remove,
    Replace(Value),
}

pub struct Table<const W: usize>(pub(super) Map<u32, Bucket<W>>);

impl<const W: usize> Table<W> {
    pub fn geometry(&self) -> Geometry {
        Geometry::of_table(self.0.length())
    }

    pub fn find(&self, key: &Key<W>, secret: &Secret) -> Result<Option<Value>> {
        Ok(self.find_slot(key, secret)?.map(|(_, value)| value))
    }

    /// The same, after the slot's number.
    pub(super) fn find_slot(&self, key: &Key<W>, secret: &Secret) -> Result<Option<(u32, Value)>> {
        for candidate in 0..CANDIDATES {
            let bucket = self.geometry().bucket(key.hash(secret), candidate);
            let mut slots = (bucket * SLOTS as u32..).zip(self.0.get(&bucket)?.into_iter().flatten());
            if let Some((number, slot)) =
                slots.find(|(_, slot)| slot.key == *key && slot.value.backend() != 0)
            {
                return Ok(Some((number, slot.value)));
            }
        }
        Ok(None)
    }

    /// Calls `visit` for every entry, and stops at its first error.
    pub fn walk(&self, mut visit: impl FnMut(&Key<W>, Value) -> Result<()>) -> Result<()> {
        self.walk_slots(|_, key, value| visit(key, value))
    }

    /// The same, with each slot's number. The numbers ascend.
    pub fn walk_slots(&self, mut visit: impl FnMut(u32, &Key<W>, Value) -> Result<()>) -> Result<()> {
        self.0.for_each_window(|bucket, words| {
            used_entries(words, W + 1)
                .filter_map(|(index, slot)| Some((bucket * SLOTS as u32 + index as u32, read(slot)?)))
                .try_for_each(|(number, (key, value))| visit(number, &key, value))
        })
    }

    /// Does what `decide` says with each entry, and calls `removed` after each removal. If a packet changes
    /// an entry meanwhile, `decide` sees it again. Only one sweep may run at a time.
    pub fn sweep(
        &self,
        mut decide: impl FnMut(&Key<W>, Value) -> SweepAction,
        mut removed: impl FnMut(&Key<W>, Value),
    ) -> Result<()> {
        self.0.for_each_window(|_, words| {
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
        })
    }
}

/// The slot's entry, if it holds one.
fn read<const W: usize>(slot: &[AtomicU64]) -> Option<(Key<W>, Value)> {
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
