//! Which clients were found to hold which id in the present tick. Rows lie far apart, so reading one costs a busy
//! client's packet a TLB miss, and this cache saves that. Each entry ends with its tick, so nothing has to empty it.

use super::LearnedId;

/// CPUs have parts of their own, so that they seldom write to one cache line.
const PARTS: u32 = 16;
const PART_BITS: u32 = 14;
pub const WORDS: u32 = PARTS << PART_BITS;

/// `hash` is that of the association's key.
#[inline(always)]
pub const fn place(hash: u64, cpu: u32) -> u32 {
    (cpu % PARTS) << PART_BITS | (hash >> (u64::BITS - PART_BITS)) as u32
}

/// The tick is spread over the word, so that no client's next id is likely to make up for the next tick.
#[inline(always)]
pub const fn entry(hash: u64, id: LearnedId, tick: u32) -> u64 {
    hash ^ id.word() ^ (tick as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
