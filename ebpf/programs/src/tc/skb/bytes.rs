//! Reading, changing and resizing the packet. Offsets count from the start of the frame.

use core::cell::Cell;

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_NET;
use aya_ebpf::bindings::{
    BPF_F_INVALIDATE_HASH, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
};
use aya_ebpf::helpers;
use bytemuck::Pod;
use ulb_layout::{MacPair, Port};

use super::fields::Skb;
use crate::ethernet::ETHERNET;
use crate::ip::End;
use crate::ip::checksum::fold;
use crate::verifier::bounded;

impl Skb {
    /// # Safety
    /// `length` bytes at `into` may be overwritten with any values.
    #[inline(always)]
    unsafe fn load_raw(&self, offset: u32, into: *mut u8, length: usize) -> bool {
        // SAFETY: by the contract. The helper checks the offset.
        unsafe { helpers::bpf_skb_load_bytes(self.as_ptr().cast(), offset, into.cast(), length as u32) == 0 }
    }

    /// # Safety
    /// `length` bytes at `from` can be read.
    #[inline(always)]
    unsafe fn store_raw(&self, offset: u32, from: *const u8, length: usize, flags: u32) -> bool {
        // SAFETY: by the contract. The helper checks the offset.
        unsafe {
            helpers::bpf_skb_store_bytes(self.as_ptr(), offset, from.cast(), length as u32, flags.into()) == 0
        }
    }

    #[inline(always)]
    fn store_bytes(&self, offset: u32, from: &[u8], flags: u32) -> bool {
        // SAFETY: a slice.
        unsafe { self.store_raw(offset, from.as_ptr(), from.len(), flags) }
    }

    #[inline(always)]
    pub fn load<T: Pod>(&self, offset: u32, into: &mut T) -> bool {
        // SAFETY: any bytes are a valid `T`.
        unsafe { self.load_raw(offset, (&raw mut *into).cast(), size_of::<T>()) }
    }

    /// For bytes behind the Ethernet header, at an even offset. It keeps right the sum over the whole packet
    /// that a card may have given the kernel (`CHECKSUM_COMPLETE`).
    #[inline(always)]
    pub fn store<T: Pod>(&self, offset: u32, from: &T) -> bool {
        self.store_bytes(offset, bytemuck::bytes_of(from), BPF_F_RECOMPUTE_CSUM)
    }

    /// For bytes that no such sum covers, as in the Ethernet header.
    #[inline(always)]
    pub fn store_unsummed<T: Pod>(&self, offset: u32, from: &T) -> bool {
        self.store_bytes(offset, bytemuck::bytes_of(from), 0)
    }

    /// As [`Self::load`], into a copy of a header.
    #[inline(always)]
    pub fn load_header(&self, offset: u32, into: &[Cell<u8>]) -> bool {
        // SAFETY: cells may be written through a shared reference.
        unsafe { self.load_raw(offset, into.as_ptr().cast_mut().cast(), into.len()) }
    }

    /// As [`Self::store`], from a copy of a header.
    #[inline(always)]
    pub fn store_header(&self, offset: u32, from: &[Cell<u8>]) -> bool {
        // SAFETY: a slice.
        unsafe { self.store_raw(offset, from.as_ptr().cast(), from.len(), BPF_F_RECOMPUTE_CSUM) }
    }

    /// Fills the first `length` bytes of `into`. Fails unless `length` is from 1 to `N`.
    #[inline(always)]
    pub fn load_prefix<const N: usize>(&self, offset: u32, into: &mut [u8; N], length: u32) -> bool {
        // SAFETY: a reference.
        unsafe { self.load_prefix_raw(offset, into, length) }
    }

    /// # Safety
    /// `into` can be written.
    #[inline(always)]
    pub unsafe fn load_prefix_raw<const N: usize>(
        &self,
        offset: u32,
        into: *mut [u8; N],
        length: u32,
    ) -> bool {
        // SAFETY: by the contract, and the length is at most `N`.
        bounded::<N>(length).is_some_and(|length| unsafe { self.load_raw(offset, into.cast(), length) })
    }

    /// As [`Self::store`], for the first `length` bytes of `from`. Fails unless `length` is from 1 to `N`.
    #[inline(always)]
    pub fn store_prefix<const N: usize>(&self, offset: u32, from: &[u8; N], length: u32) -> bool {
        // SAFETY: a reference.
        unsafe { self.store_prefix_raw(offset, from, length) }
    }

    /// # Safety
    /// `from` can be read.
    #[inline(always)]
    pub unsafe fn store_prefix_raw<const N: usize>(
        &self,
        offset: u32,
        from: *const [u8; N],
        length: u32,
    ) -> bool {
        let Some(length) = bounded::<N>(length) else { return false };
        // SAFETY: by the contract, and the length is at most `N`.
        unsafe { self.store_raw(offset, from.cast(), length, BPF_F_RECOMPUTE_CSUM) }
    }

    /// The MAC addresses of the Ethernet header at `offset`.
    #[inline(always)]
    pub fn macs(&self, offset: u32) -> Option<MacPair> {
        // In 64-bit words, because the compiler clears eight bytes at once, and the stack takes only aligned access.
        let mut words = [0_u64; 2];
        // SAFETY: the words have the room, and any bytes are valid in them.
        let is_loaded = unsafe { self.load_raw(offset, words.as_mut_ptr().cast(), size_of::<MacPair>()) };
        is_loaded.then_some([words[0] as u32, (words[0] >> 32) as u32, words[1] as u32])
    }

    #[inline(always)]
    pub fn set_macs(&self, [first, middle, last]: MacPair) -> bool {
        let words = [u64::from(first) | u64::from(middle) << 32, last.into()];
        self.store_bytes(0, &bytemuck::bytes_of(&words)[..size_of::<MacPair>()], 0)
    }

    /// `mac` is in the low six bytes.
    #[inline(always)]
    pub fn set_destination_mac(&self, mac: u64) -> bool {
        self.store_bytes(0, &bytemuck::bytes_of(&mac)[..6], 0)
    }

    /// Changes a port of the UDP header at `offset`, and its checksum. `gained` is by how much the sum of the
    /// pseudo-header rose.
    #[inline(always)]
    pub fn rewrite_udp(&self, offset: u32, end: End, [old, new]: [Port; 2], gained: u16) -> bool {
        let port = offset + if end == End::Source { 0 } else { 2 };
        self.replace_in_udp_checksum(offset, 0, gained, BPF_F_PSEUDO_HDR)
            && (old == new
                || self.replace_in_udp_checksum(offset, old.0, new.0, size_of::<Port>() as u32)
                    && self.store_bytes(port, bytemuck::bytes_of(&new), BPF_F_INVALIDATE_HASH))
    }

    /// Updates the checksum of the UDP header at `offset`, by how much the sums of the pseudo-header and of the
    /// datagram rose. A partial checksum takes only the first.
    #[inline(always)]
    pub fn add_to_udp_checksum(&self, offset: u32, pseudo_header: u16, datagram: u16) -> bool {
        self.replace_in_udp_checksum(offset, 0, pseudo_header, BPF_F_PSEUDO_HDR)
            && self.replace_in_udp_checksum(offset, 0, datagram, 0)
    }

    #[inline(always)]
    fn replace_in_udp_checksum(&self, offset: u32, from: u16, to: u16, flags: u32) -> bool {
        let flags = u64::from(flags | BPF_F_MARK_MANGLED_0);
        // SAFETY: the helper checks the offset.
        unsafe { helpers::bpf_l4_csum_replace(self.as_ptr(), offset + 6, from.into(), to.into(), flags) == 0 }
    }

    /// Updates the complete checksum at `offset`. `lost` is by how much the sum of its bytes fell.
    #[inline(always)]
    pub fn update_checksum(&self, offset: u32, lost: u64) -> bool {
        let mut checksum = 0_u16;
        let is_loaded = self.load(offset, &mut checksum);
        checksum = fold(u64::from(checksum) + lost);
        is_loaded && self.store(offset, &checksum)
    }

    /// Leaves `length` bytes behind the Ethernet header. A GSO packet becomes an ordinary one.
    #[inline(always)]
    pub fn resize(&self, length: u32) -> bool {
        // SAFETY: the helper checks the length.
        unsafe { helpers::bpf_skb_change_tail(self.as_ptr(), ETHERNET as u32 + length, 0) == 0 }
    }

    /// Resizes the skb for another IP packet. The kernel won't shorten it to less than the offset of the
    /// present packet's `transport` header, so a shorter packet is padded.
    #[inline(always)]
    pub fn reuse_for(&self, length: u32, transport: u32) -> bool {
        self.resize(length.max(transport - ETHERNET as u32))
    }

    /// Clears `CHECKSUM_PARTIAL`, and destroys the packet's bytes. No helper does just that, but the kernel
    /// clears it when more bytes are cut out than lie before the checksum.
    #[inline(always)]
    pub fn cancel_checksum_offload(&self, transport: u32) -> bool {
        let cut = transport + 2;
        // SAFETY: the helper checks the length.
        let cut_out =
            || unsafe { helpers::bpf_skb_adjust_room(self.as_ptr(), -(cut as i32), BPF_ADJ_ROOM_NET, 0) };
        self.resize(2 * cut) && cut_out() == 0
    }

    /// Call this before the skb is reused for a packet that may be of the other family.
    #[inline(always)]
    pub fn set_ether_type(&self, ether_type: u16) -> bool {
        // SAFETY: the helper checks both types.
        let change = || unsafe { helpers::bpf_skb_change_proto(self.as_ptr(), ether_type, 0) };
        self.ether_type() == ether_type || change() == 0 && self.store_unsummed(12, &ether_type)
    }
}
