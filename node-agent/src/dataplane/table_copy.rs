//! Copying a table's entries into another, through memory, while the programs use both.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use anyhow::Result;
use ulb_layout::GroupId;
use ulb_layout::table::{Bucket, CANDIDATES, Geometry, Key, SLOTS, Secret, Value};

use super::map::{Map, Mapping};
use super::table::{read, walk_map};

/// Nothing may remove an entry from either table while this exists, since the other would bring it back.
pub trait TableCopy {
    /// Copies what is new or has changed since the last call. If the target is full, `evicted` gets the group of
    /// each entry that is lost.
    fn sync(&mut self, evicted: &dyn Fn(GroupId)) -> Result<()>;
}

pub(super) struct Copier<const W: usize> {
    source: Arc<Map<u32, Bucket<W>>>,
    target: Target<W>,
    /// The source's slots that have been copied, in order, and the values that they had.
    copied: Vec<(u32, Value)>,
}

struct Target<const W: usize> {
    memory: Mapping,
    geometry: Geometry,
    secret: Secret,
}

impl<const W: usize> Copier<W> {
    pub fn new(
        source: Arc<Map<u32, Bucket<W>>>,
        target: &Map<u32, Bucket<W>>,
        secret: Secret,
    ) -> Result<Self> {
        let target =
            Target { memory: target.map_all()?, geometry: Geometry::of_table(target.length()), secret };
        Ok(Self { source, target, copied: Vec::new() })
    }
}

impl<const W: usize> TableCopy for Copier<W> {
    fn sync(&mut self, evicted: &dyn Fn(GroupId)) -> Result<()> {
        let mut earlier = std::mem::take(&mut self.copied).into_iter().peekable();
        walk_map(&self.source, |number, key, value| {
            while earlier.next_if(|(slot, _)| *slot < number).is_some() {}
            let before = earlier.next_if(|(slot, _)| *slot == number).map(|(_, value)| value);
            if before != Some(value) && !self.target.update(key, before, value) {
                self.target.insert(key, value).into_iter().for_each(evicted);
            }
            self.copied.push((number, value));
            Ok(())
        })
    }
}

impl<const W: usize> Target<W> {
    fn slots(&self, key: &Key<W>) -> impl Iterator<Item = &[AtomicU64]> {
        let (hash, width) = (key.hash(&self.secret), SLOTS * (W + 1));
        (0..CANDIDATES).flat_map(move |candidate| {
            self.memory.words()[self.geometry.bucket(hash, candidate) as usize * width..][..width]
                .chunks_exact(W + 1)
        })
    }

    /// Returns whether the key is there. If a packet has changed its value since it was `before`, the later one stays.
    fn update(&self, key: &Key<W>, before: Option<Value>, value: Value) -> bool {
        let may_have_key = |slot: &&[AtomicU64]| slot[W - 1].load(Relaxed) == key.0[W - 1];
        let entry = |slot| read(slot).filter(|(found, _)| found == key).map(|(_, held)| (slot, held));
        let Some((slot, held)) = self.slots(key).filter(may_have_key).find_map(entry) else { return false };
        if before == Some(held) || value.tick() > held.tick() {
            // If this fails, a packet has just brought a later value.
            _ = slot[W].compare_exchange(held.0, value.0, AcqRel, Relaxed);
        }
        true
    }

    /// Takes the first free slot, or else the one that is worth least. Returns the group that loses an entry.
    fn insert(&self, key: &Key<W>, value: Value) -> Option<GroupId> {
        loop {
            let held = || self.slots(key).map(|slot| (slot, Value(slot[W].load(Acquire))));
            let free = held().find(|(_, old)| *old == Value::FREE);
            let chosen = free.or_else(|| {
                held().min_by_key(|(_, old)| old.worth()).filter(|it| it.1.worth() < value.worth())
            });
            let Some((slot, old)) = chosen else { return Some(key.group()) };
            let loser = Key([slot[W - 1].load(Acquire)]).group();
            // If the agent dies before it has filled the slot, the next one's sweep frees it.
            if slot[W].compare_exchange(old.0, Value::WIPING.0, AcqRel, Relaxed).is_ok() {
                slot.iter()
                    .zip(key.0.into_iter().chain([value.0]))
                    .for_each(|(word, new)| word.store(new, Release));
                return (old != Value::FREE).then_some(loser);
            }
        }
    }
}
