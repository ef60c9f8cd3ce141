//! A backend group: one address family of a balancer. It owns frontends, backends and associations.

use core::num::NonZeroU64;

use bytemuck::{Pod, Zeroable};

use crate::connection_id::IdFormat;
use crate::{Address, BackendId, GroupId, Port, mix};

/// An entry of zeroes is free.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct BackendGroup {
    /// A digest of the balancer's UID and the family, by which a restarted agent knows the group.
    /// It also seeds the hash of Maglev, which every node must compute alike.
    pub identity: u64,
    /// The length of the group's lookup table in `PICKS`. 0 while no backend takes new clients.
    pub picks: u32,
    pub scheduler: Scheduler,
    /// Nanoseconds between new clients, on average. 0 for no limit.
    pub admission_interval: u32,
    pub connection_id: IdFormat,
}

/// How a new client's place in the lookup table is chosen.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Scheduler(u32);

impl Scheduler {
    pub const MAGLEV: Self = Self(0);
    pub const ROUND_ROBIN: Self = Self(1);
    const LEAST: u32 = 2;

    /// Picks by the group's [`crate::loads`], or as round robin does while there are none. `digest` is of the
    /// backends that take new clients.
    pub const fn least_associations(digest: u32) -> Self {
        Self(digest << 2 | Self::LEAST)
    }

    #[inline(always)]
    pub const fn is_least_associations(self) -> bool {
        self.0 & 3 == Self::LEAST
    }
}

impl BackendGroup {
    /// A new client's place in the lookup table. `take_turn` is called for round robin only, and counts the
    /// clients that came before. `None` while no backend takes new clients.
    #[inline(always)]
    pub fn pick_index(
        &self,
        client: Address,
        port: Port,
        take_turn: impl FnOnce() -> Option<u64>,
    ) -> Option<usize> {
        let picks = NonZeroU64::new(self.picks.into())?;
        let index = match self.scheduler {
            Scheduler::MAGLEV => {
                let hash = mix(mix(mix(self.identity ^ client.0[0]) ^ client.0[1]) ^ u64::from(port.0));
                ((hash >> 32) * picks.get()) >> 32
            }
            _ => take_turn()? % picks,
        };
        Some(index as usize)
    }
}

pub const PICKS_PER_PAGE: usize = 256;

/// The value in `PICKS`: a part of a group's lookup table, or of its roster.
pub type Page = [BackendId; PICKS_PER_PAGE];

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct PageKey {
    pub group: GroupId,
    pub page: u16,
}

impl PageKey {
    /// The first page of the roster. A group that keeps no associations lists its backends there: their
    /// count, the id of each, and then zeroes.
    pub const ROSTER: u16 = 1 << 15;

    /// The page that holds entry `index` of the lookup table, and the entry's place in it.
    #[inline(always)]
    pub const fn of_pick(group: GroupId, index: usize) -> (Self, usize) {
        (Self { group, page: (index / PICKS_PER_PAGE) as u16 }, index % PICKS_PER_PAGE)
    }

    /// As [`Self::of_pick`], for the roster.
    #[inline(always)]
    pub const fn of_roster(group: GroupId, index: u16) -> (Self, usize) {
        Self::of_pick(group, Self::ROSTER as usize * PICKS_PER_PAGE + index as usize)
    }
}
