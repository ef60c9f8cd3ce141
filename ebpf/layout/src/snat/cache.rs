//! A cache of both hash maps, since a lookup in one costs half as much as all the rest of a packet.
//!
//! Each line is a seqlock. A program locks it *before* it looks in the hash map, and the agent empties it *after* it has
//! changed that map, as soon as it is unlocked. So no line outlasts its entries.
//!
//! A reply also needs its client's association, which would be a second wait for memory. So a holder comes with an
//! [`AssociationCopy`]. Whoever ends an association, or changes its backend or frontend, then advances its key's *epoch*,
//! which outdates the copy. Many keys share an epoch, so that all epochs stay in the CPU's cache.

use bytemuck::{Pod, Zeroable};

use super::PortKey;
use crate::table::{Key, Value};
use crate::{Address, FrontendId, Port};

const MAPPING_LINES: u32 = 1 << 16;
/// More, since each holds fewer entries.
const HOLDER_LINES: u32 = 1 << 17;
/// Those of the mappings come first.
pub const LINES: u32 = MAPPING_LINES + HOLDER_LINES;
/// They follow the lines, a word each.
pub const EPOCHS: usize = 1024;
/// The array's length, in lines.
pub const LENGTH: u32 = LINES + (EPOCHS / CacheLine::WORDS) as u32;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct CacheLine {
    /// As many as fit, the latest first. A mapping is an association's key and a [`CachedPort`]. A holder is the same
    /// two in the other order, and an [`AssociationCopy`]. Zeroes match no key.
    pub entries: [u64; CacheLine::ENTRY_WORDS],
    pub stamp: Stamp,
}

impl CacheLine {
    pub const ENTRY_WORDS: usize = 7;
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

/// An association's backend and frontend, and the epoch that was read before them.
#[derive(Clone, Copy)]
pub struct AssociationCopy(pub u64);

impl AssociationCopy {
    #[inline(always)]
    pub const fn new(association: Value, epoch: u64) -> Self {
        Self(Value::new(association.backend(), association.frontend(), 0, false).0 | epoch << 32)
    }

    /// The association without its tick, unless the copy is outdated.
    #[inline(always)]
    pub const fn at(self, epoch: u64) -> Option<Value> {
        if (self.0 >> 32) as u32 == epoch as u32 { Some(Value(self.0 as u32 as u64)) } else { None }
    }

    /// Whether this change of an association outdates its copies.
    #[inline(always)]
    pub const fn is_outdated_by(old: Value, new: Value) -> bool {
        Self::new(old, 0).0 != Self::new(new, 0).0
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
    line_among(MAPPING_LINES, spread(high ^ low) ^ rest)
}

/// The ports that one server has of one address never share a line.
#[inline(always)]
pub const fn line_of_holder(port: &PortKey) -> u32 {
    let first = line_among(HOLDER_LINES, port.server.0[1] ^ spread(port.mapped.address.0[1]));
    MAPPING_LINES + (first + port.mapped.port().0 as u32) % HOLDER_LINES
}

/// The number of the epoch for a key as its table has it.
#[inline(always)]
pub const fn epoch_of<const W: usize>(client: &Key<W>) -> usize {
    let address = if W == 1 { 0 } else { client.0[0] ^ client.0[W / 2] };
    (spread(spread(address) ^ client.0[W - 1]) >> (u64::BITS - EPOCHS.ilog2())) as usize
}

/// It needs no secret: a sender that aims at a line only causes misses.
#[inline(always)]
const fn spread(word: u64) -> u64 {
    (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline(always)]
const fn line_among(lines: u32, word: u64) -> u32 {
    (spread(word) >> (u64::BITS - lines.ilog2())) as u32
}
