//! The skb's metadata.

use core::cell::{Cell, UnsafeCell};

use aya_ebpf::programs::TcContext;
use aya_ebpf::{bindings, helpers};
use ulb_layout::held::Replay;

use crate::ethernet::ETHERNET;
use crate::fib::ProgramContext;

const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;
const VLAN_ID: u32 = 0xfff;

/// It must have the kernel's name, by which the verifier knows a global function's context argument.
#[expect(non_camel_case_types, reason = "the verifier looks for this name")]
#[repr(transparent)]
pub struct __sk_buff(UnsafeCell<bindings::__sk_buff>);

pub type Skb = __sk_buff;

// SAFETY: only `from_context` makes a reference to one.
unsafe impl ProgramContext for Skb {}

/// The verifier accepts only whole loads from the context, with the offset in the instruction. The compiler
/// would compute the address of a field that is read often ahead of its loads.
macro_rules! wide_field {
    ($skb:expr, $field:ident) => {{
        let value: u64;
        // SAFETY: an `Skb` is the kernel's context for this run, and all of the fields read here have 32 bits.
        unsafe {
            core::arch::asm!(
                "{value} = *(u32 *)({skb} + {offset})",
                value = lateout(reg) value,
                skb = in(reg) $skb.as_ptr(),
                offset = const core::mem::offset_of!(bindings::__sk_buff, $field),
                options(nostack, readonly),
            );
        }
        value
    }};
}

macro_rules! field {
    ($skb:expr, $field:ident) => {
        wide_field!($skb, $field) as u32
    };
}

impl Skb {
    /// # Safety
    /// `context` is the one that the kernel gave the running program.
    #[inline(always)]
    pub unsafe fn from_context(context: &TcContext) -> &Self {
        // SAFETY: by the contract, and `Self` is a transparent wrapper.
        unsafe { &*context.skb.skb.cast() }
    }

    #[inline(always)]
    pub(super) fn as_ptr(&self) -> *mut bindings::__sk_buff {
        self.0.get()
    }

    /// Copies the `N` words behind the Ethernet header, if they lie in the skb's linear part. This calls no helper.
    #[inline(always)]
    pub fn peek_at_ip<const N: usize>(&self, into: &[Cell<u32>]) -> bool {
        // The verifier turns these two loads into those of pointers.
        let (start, end) = (wide_field!(self, data) as usize, wide_field!(self, data_end) as usize);
        if start + ETHERNET + 4 * N > end {
            return false;
        }
        for (index, word) in into.iter().take(N).enumerate() {
            // SAFETY: within the bounds that were just checked.
            word.set(unsafe { ((start + ETHERNET) as *const u32).add(index).read_unaligned() });
        }
        true
    }

    /// 0 for a VLAN's frame, which belongs to another interface. A tag with the id 0 gives only a priority.
    #[inline(always)]
    pub fn ether_type(&self) -> u16 {
        let is_of_a_vlan = self.has_vlan_tag() && field!(self, vlan_tci) & VLAN_ID != 0;
        if is_of_a_vlan { 0 } else { field!(self, protocol) as u16 }
    }

    #[inline(always)]
    fn has_vlan_tag(&self) -> bool {
        field!(self, vlan_present) != 0
    }

    /// The kernel, too, removes a priority tag before it forwards a packet.
    #[inline(always)]
    pub fn remove_vlan_tag(&self) {
        if self.has_vlan_tag() {
            // SAFETY: the helper takes any packet.
            unsafe { helpers::bpf_skb_vlan_pop(self.as_ptr()) };
        }
    }

    #[inline(always)]
    pub fn is_for_this_host(&self) -> bool {
        field!(self, pkt_type) == PACKET_HOST
    }

    #[inline(always)]
    pub fn is_for_another_host(&self) -> bool {
        field!(self, pkt_type) == PACKET_OTHERHOST
    }

    /// Makes the kernel accept the packet, whatever its destination MAC address is.
    #[inline(always)]
    pub fn take_as_for_this_host(&self) -> bool {
        // SAFETY: the helper checks the type.
        unsafe { helpers::bpf_skb_change_type(self.as_ptr(), PACKET_HOST) == 0 }
    }

    /// The interface of the hook that is running.
    #[inline(always)]
    pub fn ifindex(&self) -> u32 {
        field!(self, ifindex)
    }

    #[inline(always)]
    pub fn ingress_ifindex(&self) -> u32 {
        field!(self, ingress_ifindex)
    }

    #[inline(always)]
    pub fn is_locally_generated(&self) -> bool {
        self.ingress_ifindex() == 0
    }

    /// How many bytes lie behind the Ethernet header.
    #[inline(always)]
    pub fn received(&self) -> u32 {
        field!(self, len) - ETHERNET as u32
    }

    /// The payload of each segment of a GSO packet. 0 for any other packet.
    #[inline(always)]
    pub fn gso_size(&self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    pub fn segments(&self) -> u32 {
        if self.gso_size() == 0 { 1 } else { field!(self, gso_segs) }
    }

    /// The hash by which the kernel spreads flows over CPUs and links. 0 if it has none yet.
    #[inline(always)]
    pub fn flow_hash(&self) -> u32 {
        field!(self, hash)
    }

    #[inline(always)]
    pub fn set_flow_hash(&self, hash: u32) {
        // SAFETY: the helper takes any hash.
        unsafe { helpers::bpf_set_hash(self.as_ptr(), hash) };
    }

    /// `None` unless the agent has held this hand-off, and sent it again.
    #[inline(always)]
    pub fn replay(&self) -> Option<Replay> {
        Replay::of_priority(field!(self, priority))
    }

    /// Whether an ARP or NDP frame on its way out is the agent's, and not the kernel's.
    #[inline(always)]
    pub fn is_agents(&self) -> bool {
        field!(self, priority) == ulb_layout::AGENTS_PRIORITY
    }

    #[inline(always)]
    pub(super) fn tc_index(&self) -> u32 {
        field!(self, tc_index)
    }

    #[inline(always)]
    pub(super) fn set_tc_index(&self, value: u32) {
        // SAFETY: an `Skb` is the kernel's context for this run, and programs may write this field.
        unsafe { (&raw mut (*self.as_ptr()).tc_index).write_volatile(value) }
    }
}
