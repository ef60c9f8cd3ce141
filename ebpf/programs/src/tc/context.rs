//! All that a TC program knows of its packet. It is too big for the stack, so each CPU has one in a map.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use ulb_decide::PacketContext;
use ulb_layout::Address;

use super::buffer::Buffer;
use super::forwarding::{Forwarding, Operation};
use super::headers::{Headers, with_ip_header};
use super::skb::{Mark, Skb};
use crate::ethernet::ETHERNET;
use crate::ip::UDP;

#[map]
static SKB_CONTEXT: PerCpuArray<PerCpu> = PerCpuArray::with_max_entries(1, 0);

#[repr(transparent)]
struct PerCpu(SkbContext);

// SAFETY: each CPU has a copy of its own, and reaches no other.
unsafe impl Sync for PerCpu {}

#[repr(C)]
pub struct SkbContext {
    /// The part that the decisions see.
    pub packet: PacketContext,
    pub forwarding: Forwarding,
    pub datagram: DatagramId,
    pub headers: Headers,
    /// The headers of the packet that an ICMP error quotes.
    pub quoted: Headers,
    /// The IP packet's length, by its header.
    pub length: u32,
    /// The interface on whose ingress a packet is injected, to go through these programs again.
    pub ingress: u32,
    /// The flow hash that this CPU's last delivery was given. It outlasts the program's run.
    pub last_stamp: u32,
    pub mark: Mark,
    pub kind: Kind,
    pub hook: Hook,
    /// For a packet that is redirected into a pod: whether it may be a GSO packet, or lack its checksum.
    pub is_offloaded: bool,
    pub buffer: Buffer,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    UplinkIn,
    UplinkOut,
    FromPod,
    ToPod,
    /// The ingress of the VXLAN device.
    Tunnel,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Other,
    /// A whole datagram, a GSO packet, or a first fragment.
    Udp,
    /// A fragment of a datagram that is not the first. Its flow has no ports.
    LaterFragment,
    /// An ICMP error about a datagram. Its flow is that of an answer to the datagram.
    IcmpError,
    /// Any other ICMP message, or a fragment of one.
    IcmpQuery,
}

impl Kind {
    #[inline(always)]
    pub fn may_be_reply(self) -> bool {
        matches!(self, Self::Udp | Self::LaterFragment | Self::IcmpError)
    }
}

/// What all fragments of a datagram have in common.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DatagramId {
    pub source: Address,
    pub destination: Address,
    /// The protocol and the IP id. For a datagram that is not fragmented, its two ports instead.
    pub id: u64,
}

/// The right to use this CPU's context.
pub struct SkbContextSlot(());

impl SkbContextSlot {
    /// # Safety
    /// Call it once in a program's run. Only the egress hook can run within another program, on the clone that
    /// [`Skb::clone_arp_to_egress`] sends, and it must not call [`Self::take`] for an ARP reply.
    #[inline(always)]
    pub unsafe fn of_this_cpu() -> Self {
        Self(())
    }

    #[inline(always)]
    pub fn take(self) -> Option<&'static mut SkbContext> {
        // SAFETY: this CPU's own, and the one slot is used up. The map starts as zeroes, which are valid for
        // each field.
        Some(unsafe { &mut (*SKB_CONTEXT.get_ptr_mut(0)?).0 })
    }
}

impl SkbContext {
    /// Settles the forwarding, with the frontend, backend and next node that the decision found.
    #[inline(always)]
    pub fn set_operation(&mut self, operation: Operation) {
        let PacketContext { next_node: node, frontend, backend, .. } = self.packet;
        self.forwarding = Forwarding { node, frontend, backend, operation, ..Forwarding::default() };
    }

    /// Gives the datagram the id that its fragments with this IP id will have.
    #[inline(always)]
    pub fn set_fragment_id(&mut self, id: u32) {
        self.datagram.id = u64::from(self.headers.protocol) << 32 | u64::from(id);
    }

    /// The length of the IP packet on the wire. For a GSO packet, that of each segment.
    #[inline(always)]
    pub fn wire_length(&self, skb: &Skb) -> u32 {
        match skb.gso_size() {
            0 => self.length,
            segment => segment + self.headers_length(),
        }
    }

    /// From the start of the IP header to the end of the UDP header.
    #[inline(always)]
    pub fn headers_length(&self) -> u32 {
        self.headers.transport - ETHERNET as u32 + UDP as u32
    }

    #[inline(always)]
    pub fn checksum_may_be_partial(&self) -> bool {
        self.kind == Kind::Udp
            && !self.headers.is_fragment()
            && with_ip_header!(self.headers, |ip| ip.checksum_may_be_partial())
    }

    /// Call this before the skb is reused for another packet, whose checksum the kernel must not touch.
    #[inline(always)]
    pub fn cancel_checksum_offload(&self, skb: &Skb) -> bool {
        !self.checksum_may_be_partial() || skb.cancel_checksum_offload(self.headers.transport)
    }
}
