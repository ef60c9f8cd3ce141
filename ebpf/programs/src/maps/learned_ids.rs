//! The maps of learned ids. A family's large one exists only while a balancer uses it, so it lies behind a pointer.

use core::mem::offset_of;

use aya_ebpf::helpers::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::GroupId;
use ulb_layout::learned_ids::{
    HELD, INDEX_ENTRIES, IdBucket, IdCounters, IdRow, LearnedId, SlotNumber, cache,
};
use ulb_layout::snat::PoolKey;
use ulb_layout::table::SLOTS;

use super::{Trie, inner_value, longest_match};
use crate::atomic::Word;
use crate::verifier::opaque;

// Each is really an array of one map, as those of SNAT are.
#[map]
static LEARNED_IDS_V4_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static LEARNED_IDS_V6_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static HELD_IDS_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static ID_COUNTERS: Trie<IdCounters, { size_of::<PoolKey>() - 4 }> = Trie::pinned(1, 0);

#[repr(usize)]
pub enum IdEvent {
    Learned = offset_of!(IdCounters, learned),
    Contested = offset_of!(IdCounters, contested),
    Unindexed = offset_of!(IdCounters, unindexed),
    Steered = offset_of!(IdCounters, steered),
}

#[inline(always)]
pub fn count(group: GroupId, event: IdEvent) {
    if let Some(counters) = longest_match(&ID_COUNTERS, &PoolKey::new(group)) {
        // SAFETY: an aligned word of a map's value, which is never read through the reference.
        unsafe { Word::new((&raw const *counters).cast_mut().byte_add(event as usize).cast()) }.add(1);
    }
}

/// This CPU's place in the cache for the association with this hash.
#[inline(always)]
pub fn cache_word(hash: u64) -> Option<Word> {
    // SAFETY: the helper takes nothing, and the map's value is one aligned word.
    unsafe { Some(Word::new(inner_value(&HELD_IDS_AT, cache::place(hash, bpf_get_smp_processor_id()))?)) }
}

/// Other CPUs write to a bucket, so no reference to one is made.
#[derive(Clone, Copy)]
pub struct IdBucketRef(*mut IdBucket);

impl IdBucketRef {
    #[inline(always)]
    pub fn at(is_v4: bool, bucket: u32) -> Option<Self> {
        // The verifier wants each call to be for one map.
        let pointer = if is_v4 {
            inner_value(&LEARNED_IDS_V4_AT, bucket)
        } else {
            inner_value(&LEARNED_IDS_V6_AT, bucket)
        };
        pointer.map(Self)
    }

    #[inline(always)]
    pub fn row(self, place: usize) -> RowRef {
        // SAFETY: within the map's value.
        RowRef(unsafe { (&raw mut (*self.0).rows).cast::<IdRow>().add(place % SLOTS) })
    }

    /// Starts to fetch the rows' two cache lines. Their misses then overlap the association's.
    #[inline(always)]
    pub fn prefetch(self) {
        for place in [0, SLOTS - 1] {
            // SAFETY: a row's first word.
            unsafe { Word::new(self.row(place).0.cast()) }.load();
        }
    }

    #[inline(always)]
    pub fn index_entry(self, place: usize) -> Word {
        // SAFETY: an aligned word of the map's value.
        unsafe { Word::new((&raw mut (*self.0).index).cast::<u64>().add(place % INDEX_ENTRIES)) }
    }
}

#[derive(Clone, Copy)]
pub struct RowRef(*mut IdRow);

impl RowRef {
    #[inline(always)]
    pub fn of(slot: SlotNumber) -> Option<Self> {
        Some(IdBucketRef::at(slot.is_v4(), slot.bucket())?.row(opaque(slot.0) as usize))
    }

    #[inline(always)]
    pub fn read(self) -> IdRow {
        // SAFETY: a part of a map's value, in which any bytes are valid.
        unsafe { self.0.read() }
    }

    /// The ids move back by one place, so they are written from the last, and a reader misses none that stays. If two
    /// CPUs write at once, an id may be lost until the client's next packet.
    #[inline(always)]
    pub fn write(self, row: IdRow) {
        // SAFETY: parts of a map's value. The row is `HELD` ids and one more word.
        unsafe {
            for place in (0..HELD).rev() {
                self.0.cast::<LearnedId>().add(place).write_volatile(row.ids[place]);
            }
            self.0.cast::<u64>().add(HELD).write_volatile(bytemuck::cast::<_, [u64; HELD + 1]>(row)[HELD]);
        }
    }
}
