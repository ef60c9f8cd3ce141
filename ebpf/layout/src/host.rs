//! The one entry of the `HOST` map: all that a packet needs besides its own balancer, behind a
//! single lookup.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::table::Secret;
use crate::{Address, FrontendId, GroupId, Port, TraceMask};

pub const UPLINK_SLOTS: usize = 1024;
pub const HINTS: usize = 1 << 14;
pub const GROUP_SLOTS: usize = 1 << 14;
const LOCKS: usize = 1 << 12;
/// The loopback interface has this index in every network namespace.
pub const LOOPBACK: u32 = 1;
/// The kernel's `TC_PRIO_CONTROL`. The agent's ARP and NDP frames have it, and the kernel's own don't.
pub const AGENTS_PRIORITY: u32 = 7;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Host {
    /// See [`crate::table::tick`]. The agent keeps it, so that no packet reads a clock.
    pub tick: u32,
    pub trace_mask: TraceMask,
    pub features: Features,
    /// 1 while the agent reads `CHANGES`, else 0.
    pub reporting: u32,
    pub secret: Secret,
    pub hand_off: HandOffSettings,
    /// By interface index, modulo the length.
    pub uplinks: [Uplink; UPLINK_SLOTS],
    /// The frontend last found at each [`hint_slot`]. Only a cache, which the programs fill and check.
    /// It also holds the backend last found at each [`owner_hint_slot`].
    pub hints: [FrontendId; HINTS],
    /// By group: 1 while it is within its share of the table, which shields it from other groups' clients.
    pub shielded: [u8; GROUP_SLOTS],
    /// Taken by hash while a key is inserted, so that two CPUs never insert one key twice.
    pub locks: [u64; LOCKS],
    pub trace: Trace,
    /// Reports that `CHANGES` had no room for.
    pub lost_changes: u64,
    /// The rate limits of the ICMP errors that the programs make, and of those that they copy.
    pub icmp_clocks: [u64; 4],
    /// How many fragments have been held because they came before their datagram's first.
    pub early_fragments: u64,
    /// When the last of them was held, in nanoseconds.
    pub last_early_fragment_at: u64,
    /// The ticks before this one, the latest first. Time leaps between two when no agent runs.
    pub earlier_ticks: [u32; 4],
    /// By a hash of a neighbour's MAC address: when a packet for it last went by the kernel.
    pub confirmed: [u8; 256],
}

impl Host {
    pub const LOCKS: usize = LOCKS;
}

/// What any balancer on the host uses. The programs skip the lookups for the rest.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Features(u32);

bitflags! {
    impl Features: u32 {
        const OUTSIDE_SERVERS = 1;
        const PORT_RANGES = 1 << 1;
        /// A VIP or a backend has the host's own address.
        const OWN_ADDRESS = 1 << 2;
        /// A backend runs on this host.
        const LOCAL_BACKENDS = 1 << 3;
        /// A frontend gives each backend its own ports.
        const OWN_PORTS = 1 << 8;
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct HandOffSettings {
    /// The first key signs. Both are accepted.
    pub keys: [[u64; 2]; 2],
    pub address_v4: Address,
    pub address_v6: Address,
    /// The VXLAN device.
    pub ifindex: u32,
    /// [`Port::NONE`] on a single host.
    pub port: Port,
    pub reserved: u16,
}

impl core::fmt::Debug for HandOffSettings {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("HandOffSettings").field("port", &self.port).finish_non_exhaustive()
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Uplink {
    /// The MAC address, in the first six bytes.
    pub mac: u64,
    pub ifindex: u32,
    pub mode: UplinkMode,
}

/// XDP redirects only between uplinks of one mode: native XDP can redirect only to an interface that runs it too.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct UplinkMode(u32);

impl UplinkMode {
    pub const NATIVE: Self = Self(1);
    pub const GENERIC: Self = Self(2);
    /// TC does all the work.
    pub const NO_XDP: Self = Self(3);

    /// Native XDP whose driver can't redirect. No other interface has this mode.
    pub const fn native_alone(ifindex: u32) -> Self {
        Self(1 << 31 | ifindex)
    }
}

impl Uplink {
    #[inline(always)]
    pub const fn slot(ifindex: u32) -> usize {
        ifindex as usize % UPLINK_SLOTS
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Trace {
    /// Events left until the agent refills this, so a trace stops by itself when the agent does.
    pub budget: i64,
    /// Trace only these groups, unless the first is 0.
    pub groups: [GroupId; 2],
    pub reserved: u32,
}

/// A VIP's ports lie side by side, so that a range takes few cache lines.
#[inline(always)]
pub const fn hint_slot(vip: Address, port: Port) -> usize {
    let first = u32::from_be(vip.v4_word()).wrapping_mul(0x61c8_8647) >> (32 - HINTS.ilog2());
    (first as usize + port.number() as usize) % HINTS
}

/// Spreads a group's server ids evenly, so that they don't share slots.
#[inline(always)]
pub const fn owner_hint_slot(group: GroupId, server_id: u16) -> usize {
    let word = (group as u32) << 16 | server_id as u32;
    (word.wrapping_mul(0x61c8_8647) >> (32 - HINTS.ilog2())) as usize
}
