//! Applies `limits.perClient`, with the table that `ulb_layout::client_rate` lays out.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_decide::PacketContext;
use ulb_layout::client_rate::{ClockBucket, SLOTS, bucket_of, source_hash};
use ulb_layout::{GROUP_SLOTS, Prefix};

use crate::atomic::Word;
use crate::maps::{self, HostRef, Trie};
use crate::rate::{self, SECOND};
use crate::verifier::non_null;

#[map]
static CLIENT_RATES: Trie<u64> = Trie::pinned(GROUP_SLOTS as u32, 0);
/// Really an array of one map, as in [`maps::snat`]. That map exists only while a group has a rate.
#[map]
static CLIENT_CLOCKS_AT: Array<u32> = Array::pinned(1, 0);

/// Whether the packet's source is within its rate. If so, it is charged. A second's worth may come at once.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_admit_packet(packet: &mut PacketContext) -> bool {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return true };
    let Some(frontend) = maps::frontend(packet.frontend) else { return true };
    let client = packet.flow.source.address;
    let Some(&interval) = maps::longest_match(&CLIENT_RATES, &Prefix::host(frontend.group.into(), client))
    else {
        return true;
    };
    let Some(clock) = clock_of(source_hash(frontend.group, client, host.secret())) else { return true };
    rate::admits(clock, interval * (1 + u64::from(packet.more_datagrams)), SECOND)
}

/// Two CPUs that take one slot at once only lose a packet's charge.
#[inline(always)]
fn clock_of(source: u64) -> Option<Word> {
    let bucket = BucketRef::at(bucket_of(source))?;
    let mut last = 0;
    for slot in 0..SLOTS {
        if bucket.source(slot).load() == source {
            return Some(bucket.clock(slot));
        }
        if bucket.clock(slot).load() < bucket.clock(last).load() {
            last = slot;
        }
    }
    // The clock goes first, so that the new source never meets the old one's.
    bucket.clock(last).store(0);
    bucket.source(last).store_release(source);
    Some(bucket.clock(last))
}

#[derive(Clone, Copy)]
struct BucketRef(*mut ClockBucket);

impl BucketRef {
    #[inline(always)]
    fn at(index: u32) -> Option<Self> {
        maps::inner_value(&CLIENT_CLOCKS_AT, index).map(Self)
    }

    #[inline(always)]
    fn source(self, slot: usize) -> Word {
        // SAFETY: an aligned word of a map's value.
        unsafe { Word::new(&raw mut (*self.0).sources[slot % SLOTS]) }
    }

    #[inline(always)]
    fn clock(self, slot: usize) -> Word {
        // SAFETY: an aligned word of a map's value.
        unsafe { Word::new(&raw mut (*self.0).clocks[slot % SLOTS]) }
    }
}
