//! The limit on each source's packets: one table of clocks for all groups, of a fixed size.
//!
//! Each packet moves its source's clock ahead of the real time. A slot names its source, so no source pays for
//! another's packets. A new source takes the slot whose clock is furthest behind, so those that send too much stay.

use crate::table::{Key, Secret};
use crate::{Address, GroupId, Port, Prefix};

pub const BUCKETS: u32 = 1 << 15;
pub const SLOTS: usize = 4;

/// One cache line.
#[repr(C)]
pub struct ClockBucket {
    /// Each slot's [`source_hash`].
    pub sources: [u64; SLOTS],
    /// In nanoseconds.
    pub clocks: [u64; SLOTS],
}

/// A group's key in the trie `CLIENT_RATES`. The value is the nanoseconds between one source's packets.
pub const fn key(group: GroupId) -> Prefix {
    Prefix::new(group as u32, Address([0; 2]), false, 0)
}

/// An IPv6 host can choose any address in its /64, so all of those are one source.
#[inline(always)]
pub const fn source_hash(group: GroupId, client: Address, secret: &Secret) -> u64 {
    let source = if client.is_v4() { client } else { Address([client.0[0], 0]) };
    Key::<3>::association(group, source, Port::NONE).hash(secret)
}

#[inline(always)]
pub const fn bucket_of(source_hash: u64) -> u32 {
    (source_hash >> (u64::BITS - BUCKETS.ilog2())) as u32
}
