//! What the programs count and trace.

use bytemuck::{Pod, Zeroable};
use strum::{IntoStaticStr, VariantArray};

use crate::{BackendId, Endpoint, FrontendId, GroupId, Port};

/// Per CPU, by backend. Bytes are those of the IP packet.
///
/// A client's packet is counted on its ingress node, and a backend's where it is rewritten, so the
/// sum over all nodes counts each packet once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct BackendCounters {
    pub packets_to: u64,
    pub bytes_to: u64,
    pub packets_from: u64,
    pub bytes_from: u64,
    /// How many ICMP "port unreachable" errors the backend sent to clients.
    pub port_unreachable: u64,
}

/// The key in `CLOSED_PORTS`. The value is the tick of the backend's last "port unreachable" error for it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct ClosedPort {
    pub backend: BackendId,
    pub port: Port,
}

/// Per CPU, by group. Group 0 takes the drops that belong to no balancer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct GroupCounters {
    /// Associations that took a new slot.
    pub made: u64,
    /// Associations of this group that gave way to another.
    pub evicted: u64,
    /// Associations that the merge program removed.
    pub removed: u64,
    /// Where this CPU is in the group's lookup table, when each packet gets its own pick.
    pub turn: u64,
    /// By [`DropReason`].
    pub drops: [u64; 20],
}

/// By group: the associations that the agent removed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Swept {
    /// Those removed because the group was over its limit.
    pub trimmed: u64,
    pub others: u64,
}

/// The numbers index pinned counters, so a new reason goes last. The names are public.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
pub enum DropReason {
    /// No backend takes new clients.
    #[strum(serialize = "no_backend")]
    NoBackend,
    /// The client's backend lacks the port that it asked for, or no backend owns that port.
    #[strum(serialize = "no_backend_port")]
    NoBackendPort,
    /// The client is in none of `sourceRanges`, or a packet to a backend's own port has the VIP as its forged source.
    #[strum(serialize = "source_range")]
    SourceRange,
    /// The lengths in the headers contradict the frame or each other, or IPv4's header checksum is wrong.
    #[strum(serialize = "malformed")]
    Malformed,
    /// The TTL or hop limit ran out.
    #[strum(serialize = "ttl_expired")]
    Expired,
    #[strum(serialize = "no_route")]
    NoRoute,
    /// A backend wrote to a client that belongs to another.
    #[strum(serialize = "wrong_backend")]
    WrongBackend,
    /// Another CPU held the client's place in the table for too long.
    #[strum(serialize = "table_busy")]
    TableBusy,
    #[strum(serialize = "hand_off_not_from_node")]
    HandOffNotFromNode,
    #[strum(serialize = "hand_off_bad_tag")]
    HandOffBadTag,
    /// A hand-off of an unknown format, or for a backend or frontend that this node doesn't have.
    #[strum(serialize = "hand_off_unknown_target")]
    HandOffUnknownTarget,
    /// The kernel could not change the packet, as when memory runs out.
    #[strum(serialize = "kernel_error")]
    KernelError,
    /// The client's backend is gone for now, and `holdFor` keeps its place.
    #[strum(serialize = "backend_absent")]
    BackendAbsent,
    /// Past `newClientsPerSecond`.
    #[strum(serialize = "new_client_rate")]
    NewClientRate,
    /// Too big for the path's MTU. The sender is told.
    #[strum(serialize = "too_big")]
    TooBig,
    /// A packet for a VIP that nothing on the node takes, and that would come back if it were forwarded.
    #[strum(serialize = "unclaimed")]
    Unclaimed,
    /// An ICMP error for a group with no associations, past the rate at which those are copied.
    #[strum(serialize = "icmp_rate")]
    IcmpRate,
    /// This node has no free SNAT port for the client's backend.
    #[strum(serialize = "no_snat_port")]
    NoSnatPort,
    /// A packet for a SNAT address, on a port that no client of its sender has.
    #[strum(serialize = "no_snat_mapping")]
    NoSnatMapping,
    /// Past `limits.perClient`.
    #[strum(serialize = "client_rate")]
    ClientRate,
}

const _: () = assert!(
    core::mem::offset_of!(GroupCounters, drops) + 8 * DropReason::ALL.len() <= size_of::<GroupCounters>(),
    "each reason needs a counter"
);

impl DropReason {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// As metrics, logs and JSON spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Its [`TraceEvent::code`].
    #[inline(always)]
    pub const fn code(self) -> u32 {
        8 + self as u32
    }
}

/// What became of a packet that was not dropped. The names are public.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
pub enum Decision {
    /// A UDP packet on an uplink that is not ulb's.
    #[strum(serialize = "untouched")]
    Untouched,
    /// Sent on to an outside server.
    #[strum(serialize = "forwarded")]
    Forwarded,
    /// Delivered to a pod on this node.
    #[strum(serialize = "delivered")]
    Delivered,
    /// Encapsulated and sent to the backend node.
    #[strum(serialize = "handed_off")]
    HandedOff,
    /// A backend's packet, which now leaves from the VIP.
    #[strum(serialize = "replied")]
    Replied,
    /// Sent to the client's home, which decides.
    #[strum(serialize = "passed_on")]
    PassedOn,
    /// Its connection id, or an association that holds it, named the backend. What became of it follows in another event.
    #[strum(serialize = "steered_by_id")]
    SteeredById,
    /// The backend's answer was an ICMP "port unreachable" error, which now leaves from the VIP.
    #[strum(serialize = "port_closed")]
    PortClosed,
    /// Follows [`Self::Delivered`] if the packet enters its pod past the kernel's stack. It has had its DNAT.
    #[strum(serialize = "redirected")]
    Redirected = 30,
    /// Its port is one backend's own. What became of it follows in another event. The codes from 8 on are the drops'.
    #[strum(serialize = "steered_by_port")]
    SteeredByPort = 31,
}

impl Decision {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// As metrics, logs and JSON spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Its [`TraceEvent::code`].
    #[inline(always)]
    pub const fn code(self) -> u32 {
        self as u32
    }
}

/// The decisions and drop reasons to trace. The default is none.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TraceMask(u32);

impl TraceMask {
    /// Whether events with this [`TraceEvent::code`] are wanted.
    #[inline(always)]
    pub const fn wants(self, code: u32) -> bool {
        code < u32::BITS && self.0 & 1 << code != 0
    }

    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl From<Decision> for TraceMask {
    fn from(decision: Decision) -> Self {
        Self(1 << decision.code())
    }
}

impl From<DropReason> for TraceMask {
    fn from(reason: DropReason) -> Self {
        Self(1 << reason.code())
    }
}

/// The union.
impl FromIterator<Self> for TraceMask {
    fn from_iter<I: IntoIterator<Item = Self>>(masks: I) -> Self {
        Self(masks.into_iter().fold(0, |union, mask| union | mask.0))
    }
}

/// A packet as it arrived, and what became of it. Ids that don't apply are 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct TraceEvent {
    pub source: Endpoint,
    pub destination: Endpoint,
    pub group: GroupId,
    pub frontend: FrontendId,
    pub backend: BackendId,
    pub code: u16,
}

impl TraceEvent {
    /// `None` for a code of a later release.
    pub fn outcome(&self) -> Option<Result<Decision, DropReason>> {
        let code = u32::from(self.code);
        let decision = Decision::ALL.iter().copied().find(|decision| decision.code() == code);
        decision.map(Ok).or(DropReason::ALL.iter().copied().find(|reason| reason.code() == code).map(Err))
    }
}
