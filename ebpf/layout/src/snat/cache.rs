//! A cache of both hash maps, since a lookup in one costs half as much as all the rest of a packet.
//!
//! Each line is a seqlock. A program locks it *before* it looks in the hash map, and the agent empties it *after* it has
//! changed that map, as soon as it is unlocked. So no line outlasts its entries.

use bytemuck::{Pod, Zeroable};

use super::PortKey;
use crate::table::Key;
use crate::{Address, FrontendId, Port};

/// The first half holds mappings, and the second holders.
pub const LINES: u32 = 1 << 17;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct CacheLine {
    /// Three IPv4 entries, the latest first, or one of IPv6. Each is a key and its answer, of which one is an
    /// association's key and the other a [`CachedPort`]. Zeroes match no key.
    pub entries: [u64; CacheLine::ENTRY_WORDS],
    pub stamp: Stamp,
    pub reserved: u64,
}

impl CacheLine {
    pub const ENTRY_WORDS: usize = 6;
    pub const WORDS: usize = size_of::<Self>() / 8;
    /// The stamp's place among the words.
    pub const STAMP: usize = core::mem::offset_of!(Self, stamp) / 8;
}

/// A [`PortKey`], packed as an association's key is. A frontend's id stands for the SNAT address, so the agent empties
/// the cache before it gives that id to another address.
#[derive(Clone, Copy)]
pub struct CachedPort<const W: usize>(pub Key<W>);

impl<const W: usize> CachedPort<W> {
    #[inline(always)]
    pub const fn new(server: Address, address: FrontendId, port: Port) -> Self {
        Self(Key::association(address, server, port))
    }

    #[inline(always)]
    pub const fn server(self) -> Address {
        self.0.client().0
    }

    #[inline(always)]
    pub const fn address(self) -> FrontendId {
        self.0.group()
    }

    #[inline(always)]
    pub const fn port(self) -> Port {
        self.0.client().1
    }
}

/// The low half says how many words the line's keys have, and is 0 if it has none. The high half is a version, which
/// is odd while the line is locked.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Stamp(pub u64);

impl Stamp {
    const VERSION: u64 = 1 << 32;

    #[inline(always)]
    pub const fn has_keys_of(self, words: usize) -> bool {
        self.0 as u32 == words as u32
    }

    #[inline(always)]
    pub const fn is_locked(self) -> bool {
        self.0 & Self::VERSION != 0
    }

    #[inline(always)]
    pub const fn locked(self) -> Self {
        Self(self.0 & !(Self::VERSION - 1) | Self::VERSION)
    }

    #[inline(always)]
    pub const fn emptied(self) -> Self {
        Self(self.locked().0.wrapping_add(Self::VERSION))
    }

    #[inline(always)]
    pub const fn with_keys_of(self, words: usize) -> Self {
        Self(self.emptied().0 | words as u64)
    }
}

#[inline(always)]
pub const fn line_of_mapping(client: &Key<3>) -> u32 {
    let [high, low, rest] = client.0;
    line_in_half(spread(high ^ low) ^ rest)
}

#[inline(always)]
pub const fn line_of_holder(port: &PortKey) -> u32 {
    let addresses = spread(port.server.0[1] ^ spread(port.mapped.address.0[1]));
    LINES / 2 + line_in_half(addresses ^ port.mapped.port().0 as u64)
}

/// It needs no secret: a sender that aims at a line only causes misses.
#[inline(always)]
const fn spread(word: u64) -> u64 {
    (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline(always)]
const fn line_in_half(word: u64) -> u32 {
    (spread(word) >> (u64::BITS - (LINES / 2).ilog2())) as u32
}
