//! The `HOST` map's one entry. Programs on all CPUs and the agent write to it, so no reference to the
//! whole entry is ever made.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::table::Secret;
use ulb_layout::{
    Address, BackendId, Features, FrontendId, GROUP_SLOTS, GroupId, HandOffSettings, Host, MacPair, Port,
    TraceMask, Uplink, hint_slot, owner_hint_slot,
};

use crate::atomic::Word;

#[map]
static HOST: Array<Host> = Array::pinned(1, BPF_F_MMAPABLE);

/// Each kind of ICMP error has a rate limit of its own.
#[derive(Clone, Copy)]
pub enum IcmpClock {
    TimeExceeded,
    TooBig,
    CopiesOfTooBig,
    OtherCopies,
}

#[derive(Clone, Copy)]
pub struct HostRef(*mut Host);

/// Reads or borrows a field that only the agent writes.
macro_rules! setting {
    ($host:expr, $($field:tt)+) => {
        // SAFETY: a `HostRef` points at the map's value, which outlives the program.
        unsafe { &(*$host.0).$($field)+ }
    };
}

/// A 64-bit field that programs write too.
macro_rules! word {
    ($host:expr, $($field:tt)+) => {
        // SAFETY: a `HostRef` points at the map's value, and the field is an aligned word of it.
        unsafe { Word::new((&raw mut (*$host.0).$($field)+).cast()) }
    };
}

impl HostRef {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        HOST.get_ptr_mut(0).map(Self)
    }

    #[inline(always)]
    pub fn tick(self) -> u32 {
        *setting!(self, tick)
    }

    /// Whether the tick has changed at most three times since `tick`. A delivery can wait that long for a
    /// pod's MAC address. It is not in seconds, because a new agent moves the tick on by all the time that no
    /// agent ran.
    #[inline(always)]
    pub fn is_just_now(self, tick: u32) -> bool {
        tick >= (*setting!(self, earlier_ticks[2])).min(self.tick())
    }

    #[inline(always)]
    pub fn has(self, feature: Features) -> bool {
        setting!(self, features).contains(feature)
    }

    /// Whether the agent reads `CHANGES`.
    #[inline(always)]
    pub fn is_reporting(self) -> bool {
        *setting!(self, reporting) != 0
    }

    #[inline(always)]
    pub fn trace_mask(self) -> TraceMask {
        *setting!(self, trace_mask)
    }

    #[inline(always)]
    pub fn traced_groups(self) -> [GroupId; 2] {
        *setting!(self, trace.groups)
    }

    #[inline(always)]
    pub fn secret(self) -> &'static Secret {
        setting!(self, secret)
    }

    #[inline(always)]
    pub fn hand_off(self) -> &'static HandOffSettings {
        setting!(self, hand_off)
    }

    #[inline(always)]
    pub fn uplink(self, ifindex: u32) -> Option<&'static Uplink> {
        let uplink = setting!(self, uplinks[Uplink::slot(ifindex)]);
        (uplink.ifindex == ifindex).then_some(uplink)
    }

    /// 1 if the group is within its share of the table, else 0.
    #[inline(always)]
    pub fn shielded(self, group: GroupId) -> u8 {
        setting!(self, shielded[usize::from(group) % GROUP_SLOTS]) & 1
    }

    #[inline(always)]
    pub fn hint(self, vip: Address, port: Port) -> FrontendId {
        // SAFETY: the map's value outlives the program.
        unsafe { (&raw const (*self.0).hints[hint_slot(vip, port)]).read_volatile() }
    }

    #[inline(always)]
    pub fn set_hint(self, vip: Address, port: Port, id: FrontendId) {
        // SAFETY: the map's value outlives the program, and any id is a valid hint.
        unsafe { (&raw mut (*self.0).hints[hint_slot(vip, port)]).write_volatile(id) }
    }

    #[inline(always)]
    pub fn owner_hint(self, group: GroupId, server_id: u16) -> BackendId {
        // SAFETY: the map's value outlives the program.
        unsafe { (&raw const (*self.0).hints[owner_hint_slot(group, server_id)]).read_volatile() }
    }

    #[inline(always)]
    pub fn set_owner_hint(self, group: GroupId, server_id: u16, id: BackendId) {
        // SAFETY: the map's value outlives the program, and any id is a valid hint.
        unsafe { (&raw mut (*self.0).hints[owner_hint_slot(group, server_id)]).write_volatile(id) }
    }

    /// Whether a packet for this neighbour should go by the kernel, which then checks that the MAC
    /// address still holds. That is so once in eight ticks.
    #[inline(always)]
    pub fn is_time_to_confirm(self, macs: &MacPair) -> bool {
        let slot = (macs[0] ^ macs[1] << 16).wrapping_mul(0x61c8_8647) >> 24;
        let now = (self.tick() >> 3) as u8 | 0x80;
        // SAFETY: a byte of the map's value. If two CPUs race, both packets go by the kernel.
        unsafe {
            let last = &raw mut (*self.0).confirmed[slot as usize];
            last.read() != now && last.replace(now) != 0
        }
    }

    #[inline(always)]
    pub fn lock(self, hash: u64) -> Word {
        word!(self, locks[(hash >> 32) as usize % Host::LOCKS])
    }

    #[inline(always)]
    pub fn lost_changes(self) -> Word {
        word!(self, lost_changes)
    }

    #[inline(always)]
    pub fn icmp_clock(self, clock: IcmpClock) -> Word {
        word!(self, icmp_clocks[clock as usize])
    }

    #[inline(always)]
    pub fn early_fragments(self) -> Word {
        word!(self, early_fragments)
    }

    #[inline(always)]
    pub fn last_early_fragment_at(self) -> Word {
        word!(self, last_early_fragment_at)
    }

    #[inline(always)]
    pub fn trace_budget(self) -> Word {
        word!(self, trace.budget)
    }
}
