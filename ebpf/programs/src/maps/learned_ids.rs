//! The maps of learned ids. A family's large one exists only while a balancer uses it, so it lies behind a pointer.

use core::mem::offset_of;

use aya_ebpf::helpers::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::GroupId;
use ulb_layout::learned_ids::{HELD, INDEX_ENTRIES, IdBucket, IdCounters, IdRow, SlotNumber, cache};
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
        RowRef(unsafe {
            (&raw mut (*self.0).rows).cast::<u64>().add(IdRow::places_in_bucket(place % SLOTS)[0])
        })
    }

    /// Starts to fetch the rows' latest ids. That miss then overlaps the association's.
    #[inline(always)]
    pub fn prefetch(self) {
        // SAFETY: a row's first word.
        unsafe { Word::new(self.row(0).0) }.load();
    }

    #[inline(always)]
    pub fn index_entry(self, place: usize) -> Word {
        // SAFETY: an aligned word of the map's value.
        unsafe { Word::new((&raw mut (*self.0).index).cast::<u64>().add(place % INDEX_ENTRIES)) }
    }
}

/// It points at the row's first word. The others lie as far from that as in the bucket's first row.
#[derive(Clone, Copy)]
pub struct RowRef(*mut u64);

impl RowRef {
    #[inline(always)]
    pub fn of(slot: SlotNumber) -> Option<Self> {
        Some(IdBucketRef::at(slot.is_v4(), slot.bucket())?.row(opaque(slot.0) as usize))
    }

    #[inline(always)]
    pub fn read(self) -> IdRow {
        // SAFETY: words of a map's value.
        IdRow::read(0, |word| unsafe { self.0.add(word).read() })
    }

    /// The ids move back by one place, so they are written from the last, and a reader misses none that stays. If two
    /// CPUs write at once, an id may be lost until the client's next packet.
    #[inline(always)]
    pub fn write(self, row: IdRow) {
        let (places, words) = (IdRow::places_in_bucket(0), bytemuck::cast::<_, [u64; HELD + 1]>(row));
        // SAFETY: words of a map's value.
        let write = |word: usize| unsafe { self.0.add(places[word]).write_volatile(words[word]) };
        (0..HELD).rev().for_each(write);
        write(HELD);
    }
}
