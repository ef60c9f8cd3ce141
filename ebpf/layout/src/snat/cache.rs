//! A direct-mapped cache of both hash maps, since a lookup in one costs half as much as all the rest of a packet.
//!
//! Each line is a seqlock. A program locks it *before* it looks in the hash map, and the agent empties it *after* it has
//! changed that map, as soon as it is unlocked. So no line outlasts its entry.

use bytemuck::{Pod, Zeroable};

use super::{MappingKey, PortKey};
use crate::table::Key;
use crate::{Address, FrontendId, Port};

/// Even lines hold mappings, and odd ones holders.
pub const LINES: u32 = 1 << 17;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct CacheLine {
    pub key: MappingKey,
    /// The SNAT address.
    pub address: Address,
    pub stamp: Stamp,
}

impl CacheLine {
    pub const WORDS: usize = size_of::<Self>() / 8;
    /// The stamp's place among the words.
    pub const STAMP: usize = core::mem::offset_of!(Self, stamp) / 8;
}

/// From the low end: the mapped port (16 bits), its frontend (16), and a version (32), which is odd while the line is locked.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Stamp(pub u64);

impl Stamp {
    const VERSION: u64 = 1 << 32;

    #[inline(always)]
    pub const fn port(self) -> Port {
        Port(self.0 as u16)
    }

    #[inline(always)]
    pub const fn frontend(self) -> FrontendId {
        (self.0 >> 16) as FrontendId
    }

    #[inline(always)]
    pub const fn is_filled(self) -> bool {
        self.port().0 != 0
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
    pub const fn filled(self, port: Port, frontend: FrontendId) -> Self {
        Self(self.emptied().0 | (frontend as u64) << 16 | port.0 as u64)
    }
}

#[inline(always)]
pub const fn line_of_mapping(client: &Key<3>) -> u32 {
    let [high, low, rest] = client.0;
    line(spread(high ^ low) ^ rest) & !1
}

#[inline(always)]
pub const fn line_of_holder(port: &PortKey) -> u32 {
    line(spread(port.server.0[1] ^ spread(port.mapped.address.0[1])) ^ port.mapped.port().0 as u64) | 1
}

/// It needs no secret: a sender that aims at a line only causes misses.
#[inline(always)]
const fn spread(word: u64) -> u64 {
    (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline(always)]
const fn line(word: u64) -> u32 {
    (spread(word) >> (64 - LINES.ilog2())) as u32
}
