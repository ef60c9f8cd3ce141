//! The backends' loads, from which `LeastAssociations` picks.
//!
//! The agent sets each load from a count of the associations. The programs add their own picks, so they stay right
//! through a burst, and without the agent.

use bytemuck::{Pod, Zeroable};

use crate::{BackendId, GroupId, Scheduler};

/// A group with more parts goes by round robin.
pub const MAX_PARTS: u16 = 32;
/// With more, an entry would outgrow a page, and the kernel keeps a spare one for each CPU.
pub const PLACES: usize = 256;
/// The programs compare this many loads between two looks at [`Loads::used`].
pub const STRIDE: usize = 8;

/// The key of the trie `LOADS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct LoadKey {
    bits: u32,
    pub group: GroupId,
    part: u16,
    /// It changes with the backends that take new clients, so the programs never find outdated loads.
    scheduler: Scheduler,
}

impl LoadKey {
    #[inline(always)]
    pub const fn new(group: GroupId, scheduler: Scheduler, part: u16) -> Self {
        Self { bits: u64::BITS, group, part, scheduler }
    }
}

/// A part of a group: backends that compete for a fixed share of its new clients. Most groups have one part.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Loads {
    /// A client goes to the first part whose last point is at least the client's [`point`].
    pub last_point: u32,
    pub used: u32,
    /// Each load is shifted left, above its place, so that the least word also says where it is.
    pub words: [u64; PLACES],
    /// What a pick adds to each load.
    pub steps: [u32; PLACES],
    pub backends: [BackendId; PLACES],
}

impl Loads {
    /// Fills the unused places. If a flood without the agent takes all loads this far, round robin takes over.
    pub const UNUSED: u64 = 1 << 62;

    #[inline(always)]
    pub const fn word(load: u64, place: usize) -> u64 {
        load * PLACES as u64 + place as u64
    }

    #[inline(always)]
    pub const fn place_of(word: u64) -> Option<usize> {
        if word < Self::UNUSED { Some(word as usize % PLACES) } else { None }
    }

    /// The backend that the programs would pick.
    pub fn least(&self) -> Option<BackendId> {
        Some(self.backends[Self::place_of(*self.words.iter().min()?)?])
    }
}

/// Steps of the golden ratio spread any run of turns evenly.
#[inline(always)]
pub const fn point(turn: u64) -> u32 {
    (turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}
