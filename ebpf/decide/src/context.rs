//! A packet as the decisions see it: of either family, on any hook.

use bitflags::bitflags;
use ulb_layout::connection_id::PEEK;
use ulb_layout::{Address, BackendId, Endpoint, Flow, FrontendId};

#[repr(C)]
#[derive(Clone, Debug, Default)]
pub struct PacketContext {
    pub flow: Flow,
    /// The start of the payload. It is filled in only for a frontend that reads connection ids.
    pub payload: [u8; PEEK],
    pub payload_length: u32,
    pub flags: PacketFlags,
    /// How many datagrams follow the first in a GSO packet. It is filled in only for a frontend with a client rate.
    pub more_datagrams: u32,

    // The decision fills in the rest. An id is 0 until it is known.
    /// The node to hand the packet to. For [`Verdict::AskHome`], the client's home.
    pub next_node: Address,
    /// Under SNAT, what a client's packet gets as its source.
    pub mapped: Endpoint,
    pub frontend: FrontendId,
    pub backend: BackendId,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketFlags(u32);

bitflags! {
    impl PacketFlags: u32 {
        /// Its lengths contradict each other, or its IPv4 header checksum is wrong.
        const MALFORMED = 1;
        /// Its TTL or hop limit does not allow another hop.
        const TTL_EXCEEDED = 1 << 1;
        /// It is an ICMP error, which follows an association but neither makes nor refreshes one.
        const ICMP_ERROR = 1 << 2;
        /// XDP may have decided on it already, and left it for TC to send.
        const SEEN_BY_XDP = 1 << 3;
        /// Another node handed it off to this one, which therefore decides as the client's home.
        const FROM_TUNNEL = 1 << 4;
        /// It is a backend's packet, and a reply record has named its frontend.
        const HAS_REPLY_RECORD = 1 << 5;
        /// A record of its backend for this client is revoked, so it goes on only if the client is still theirs.
        const REVOKED = 1 << 6;
        /// This node or one of its pods sent it to the VIP.
        const FROM_THIS_NODE = 1 << 7;
        /// A backend sent it from its own port to another's of the same group, and this node has given it the VIP as its
        /// source.
        const HAIRPIN = 1 << 14;
        /// It is to or from one of a backend's own ports, which decides the second half of the decision.
        const OWN_PORT = 1 << 15;
    }
}

impl PacketContext {
    /// Clears the previous packet's results, since the kernel programs keep one context for each CPU. The
    /// caller sets the flow.
    #[inline(always)]
    pub fn reset(&mut self, flags: PacketFlags) {
        (self.flags, self.payload_length, self.frontend, self.backend) = (flags, 0, 0, 0);
    }

    /// The backend, once one is known.
    #[inline(always)]
    pub const fn known_backend(&self) -> Option<BackendId> {
        if self.backend == 0 { None } else { Some(self.backend) }
    }

    /// Whether any of `flags` is set.
    #[inline(always)]
    pub const fn is(&self, flags: PacketFlags) -> bool {
        self.flags.intersects(flags)
    }
}

/// What to do with a packet. The details are in its context, because a BPF function returns one number.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The packet is not ulb's, and goes on unchanged.
    Pass,
    /// The drop has been counted.
    Drop,
    /// Send a client's packet to the context's backend, or a backend's from the context's frontend.
    Forward,
    /// Hand the packet to the client's home, which decides.
    AskHome,
    /// Copy an ICMP error to each of the frontend's backends, since no association names one.
    FanOut,
    /// Drop the packet, and send an ICMP "time exceeded" error.
    TtlExceeded,
    /// The second half of the decision must run. The halves are separate BPF functions, because together
    /// they would not fit the stack.
    Undecided,
}
