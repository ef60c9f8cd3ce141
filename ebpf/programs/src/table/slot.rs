//! One slot of a table, which other CPUs and the agent may change at any moment.

use core::ptr::NonNull;

use ulb_layout::GroupId;
use ulb_layout::table::{self, Key, SLOTS, Value};

use crate::atomic::Word;

/// It is not null, so that an `Option` of it fits the one register that a BPF function returns.
#[derive(Clone, Copy)]
pub struct SlotRef<const W: usize>(NonNull<table::Slot<W>>);

#[derive(Clone, Copy)]
pub(super) struct BucketRef<const W: usize>(NonNull<table::Slot<W>>);

impl<const W: usize> BucketRef<W> {
    /// # Safety
    /// `bucket` is null, or the value of a map of buckets with keys of `W` words.
    #[inline(always)]
    pub unsafe fn new(bucket: *mut table::Bucket<W>) -> Option<Self> {
        NonNull::new(bucket.cast()).map(Self)
    }

    #[inline(always)]
    pub fn slot(self, index: usize) -> SlotRef<W> {
        // SAFETY: a bucket has `SLOTS` slots.
        SlotRef(unsafe { self.0.add(index % SLOTS) })
    }

    #[inline(always)]
    pub fn slots(self) -> impl Iterator<Item = SlotRef<W>> {
        (0..SLOTS).map(move |index| self.slot(index))
    }

    /// Starts to fetch the bucket's second cache line, if it has one. That miss then overlaps the first's.
    #[inline(always)]
    pub fn prefetched(self) -> Self {
        if W > 1 {
            self.slot(SLOTS - 1).value();
        }
        self
    }

    /// The slot that has this key, and its place.
    #[inline(always)]
    pub fn find(self, key: &Key<W>) -> Option<(usize, SlotRef<W>)> {
        self.slots().enumerate().find(|(_, slot)| slot.has_key(key))
    }
}

impl<const W: usize> SlotRef<W> {
    /// The key's words come first, and then the value.
    #[inline(always)]
    fn word(self, index: usize) -> Word {
        // SAFETY: a slot is `W + 1` aligned words in a map's value.
        unsafe { Word::new(self.0.as_ptr().cast::<u64>().add(index.min(W))) }
    }

    #[inline(always)]
    pub(super) fn value(self) -> Value {
        Value(self.word(W).load())
    }

    #[inline(always)]
    pub(super) fn key(self) -> Key<W> {
        Key(core::array::from_fn(|index| self.word(index).load()))
    }

    /// The group in an association's key.
    #[inline(always)]
    pub(super) fn group(self) -> GroupId {
        Key([self.word(W - 1).load()]).group()
    }

    #[inline(always)]
    pub(super) fn has_key(self, key: &Key<W>) -> bool {
        self.word(W - 1).load() == key.0[W - 1]
            && (W == 1 || self.word(1).load() == key.0[1] && self.word(0).load() == key.0[0])
    }

    /// Whether it has an entry with this key.
    #[inline(always)]
    pub(super) fn holds(self, key: &Key<W>) -> bool {
        self.has_key(key) && self.value().backend() != 0
    }

    /// The value, if the slot still has `key` after the value was read. Its backend may be 0.
    #[inline(always)]
    pub(super) fn read(self, key: &Key<W>) -> Option<Value> {
        let value = self.word(W).load();
        // SAFETY: the slot's own address, which is not null.
        let afterwards = Self(unsafe { NonNull::new_unchecked(self.word(0).after(value).as_ptr().cast()) });
        afterwards.has_key(key).then_some(Value(value))
    }

    /// Fails if another CPU or the agent has changed the value meanwhile.
    #[inline(always)]
    pub fn update(self, old: Value, new: Value) -> bool {
        self.word(W).compare_and_swap(old.0, new.0)
    }

    /// Writes a slot that this CPU has claimed.
    #[inline(always)]
    pub(super) fn fill(self, key: &Key<W>, value: Value) {
        for index in 0..W {
            self.word(index).store(key.0[index]);
        }
        self.word(W).store_release(value.0);
    }
}
