//! The frame that XDP is given, behind checks of its bounds.

use core::cell::{Cell, UnsafeCell};
use core::marker::PhantomData;

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers;
use aya_ebpf::programs::XdpContext;
use bytemuck::Pod;
use ulb_decide::{PacketContext, PacketFlags};
use ulb_layout::MacPair;
use ulb_layout::connection_id::PEEK;

use super::action::XdpAction;
use crate::ethernet::ETHERNET;
use crate::fib::ProgramContext;
use crate::ip::IpHeader;
use crate::maps::HostRef;
use crate::verifier::{bounded, opaque_u64};

/// Views of its bytes borrow it, so none outlives [`Self::adjust_head`].
#[repr(transparent)]
pub struct Frame(UnsafeCell<xdp_md>);

// SAFETY: only `from_context` makes a reference to one.
unsafe impl ProgramContext for Frame {}

/// `N` bytes of a frame. Like a reference to a [`Cell`], any copy of this may write to them.
#[derive(Clone, Copy)]
pub struct Bytes<'a, const N: usize>(*mut u8, PhantomData<&'a [Cell<u8>]>);

pub type EthernetHeader<'a> = Bytes<'a, ETHERNET>;

impl Frame {
    /// # Safety
    /// `context` is the one that the kernel gave the running program.
    #[inline(always)]
    pub unsafe fn from_context(context: &mut XdpContext) -> &mut Self {
        // SAFETY: by the contract, and `Self` is a transparent wrapper.
        unsafe { &mut *context.ctx.cast() }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        // SAFETY: a `Frame` is the kernel's context for this run.
        unsafe { ((*self.0.get()).data as usize, (*self.0.get()).data_end as usize) }
    }

    #[inline(always)]
    pub fn ifindex(&self) -> u32 {
        // SAFETY: a `Frame` is the kernel's context for this run.
        unsafe { (*self.0.get()).ingress_ifindex }
    }

    /// The length of the whole frame. A jumbo frame has more parts than the linear one that [`Self::bytes`] sees.
    #[inline(always)]
    fn length(&self) -> u64 {
        // SAFETY: a `Frame` is the kernel's context for this run.
        unsafe { helpers::bpf_xdp_get_buff_len(self.0.get()) }
    }

    /// How many bytes lie from the IP header to the end of the frame's linear part.
    #[inline(always)]
    pub fn linear_length_from<const F: usize>(&self, ip: IpHeader<F>) -> u32 {
        // Linux 6.1 rejects a program that keeps half of a pointer, as the compiler would.
        opaque_u64((self.bounds().1 - ip.bytes().as_ptr() as usize) as u64) as u32
    }

    /// Fills in the context for the plain UDP packet in the Ethernet frame that starts at `offset`.
    #[inline(always)]
    pub fn describe<const F: usize>(&self, ip: IpHeader<F>, offset: usize, packet: &mut PacketContext) {
        let mut flags = ip.check_plain_udp(self.linear_length_from(ip));
        if flags.contains(PacketFlags::MALFORMED) {
            // It may be a jumbo frame, whose length only a helper knows.
            flags = ip.check_plain_udp(self.length() as u32 - (offset + ETHERNET) as u32);
        }
        packet.reset(flags);
        packet.flow = ip.flow();
    }

    /// Gives the context the start of the payload.
    #[inline(always)]
    pub fn peek_at_payload<const F: usize>(&self, ip: IpHeader<F>, packet: &mut PacketContext) {
        let (offset, into) =
            ((ETHERNET + IpHeader::<F>::WITH_UDP) as u32, packet.payload.as_mut_ptr().cast());
        let Some(length) = bounded::<PEEK>(ip.payload_length().min(PEEK as u32)) else { return };
        // SAFETY: the context has room for `PEEK` bytes, and the helper checks the frame.
        if unsafe { helpers::bpf_xdp_load_bytes(self.0.get(), offset, into, length as u32) } == 0 {
            packet.payload_length = ip.payload_length();
        }
    }

    #[inline(always)]
    fn at(&self, offset: usize, length: usize) -> Option<*mut u8> {
        let (start, end) = self.bounds();
        // Both are constants, so the first test costs nothing. It keeps the sum from wrapping.
        (offset.max(length) <= usize::from(u16::MAX) && start + offset + length <= end)
            .then_some((start + offset) as *mut u8)
    }

    #[inline(always)]
    pub fn bytes<const N: usize>(&self, offset: usize) -> Option<Bytes<'_, N>> {
        Some(Bytes(self.at(offset, N)?, PhantomData))
    }

    /// The Ethernet header at `offset`, and the IP and UDP headers behind it.
    #[inline(always)]
    pub fn headers<const F: usize>(&self, offset: usize) -> Option<(EthernetHeader<'_>, IpHeader<'_, F>)> {
        let start = self.at(offset, ETHERNET + IpHeader::<F>::WITH_UDP)?;
        // SAFETY: the bounds were just checked, and hold while the frame is borrowed.
        Some((Bytes(start, PhantomData), unsafe { IpHeader::new(start.add(ETHERNET)) }))
    }

    /// Moves the frame's start forward, or for a negative `bytes` back into the headroom.
    #[inline(always)]
    pub fn adjust_head(&mut self, bytes: i32) -> bool {
        // SAFETY: the helper checks the room.
        unsafe { helpers::bpf_xdp_adjust_head(self.0.get(), bytes) == 0 }
    }

    /// Whether XDP can send this frame on that interface. A redirect drops a frame of several parts in
    /// silence, on Linux 6.1 and toward drivers that send no such frames.
    #[inline(always)]
    pub fn can_leave_by(&self, host: HostRef, ifindex: u32) -> bool {
        let mode = |ifindex| host.uplink(ifindex).map(|uplink| uplink.mode).unwrap_or_default();
        ifindex == self.ifindex() || mode(ifindex) == mode(self.ifindex()) && self.is_linear()
    }

    /// 0 if there is no such interface.
    #[inline(always)]
    pub fn mtu_of(&self, ifindex: u32) -> u32 {
        let mut mtu = 0;
        // SAFETY: the helper takes any interface index, and writes one word.
        unsafe { helpers::bpf_check_mtu(self.0.get().cast(), ifindex, &raw mut mtu, 0, 0) };
        mtu
    }

    #[inline(always)]
    fn is_linear(&self) -> bool {
        let (start, end) = self.bounds();
        opaque_u64((end - start) as u64) == self.length()
    }

    #[inline(always)]
    pub fn leave_by(&self, ifindex: u32) -> XdpAction {
        if ifindex == self.ifindex() {
            return XdpAction::Transmit;
        }
        // SAFETY: the helper takes any interface index. It fails only for flags that it does not know.
        unsafe { helpers::bpf_redirect(ifindex, 0) };
        XdpAction::Redirect
    }
}

impl<const N: usize> Bytes<'_, N> {
    #[inline(always)]
    pub fn read<T: Pod, const OFFSET: usize>(self) -> T {
        const { assert!(OFFSET + size_of::<T>() <= N) };
        // SAFETY: within the checked bounds, and any bytes are a valid `T`.
        unsafe { self.0.add(OFFSET).cast::<T>().read_unaligned() }
    }

    #[inline(always)]
    pub fn write<T: Pod, const OFFSET: usize>(self, value: T) {
        const { assert!(OFFSET + size_of::<T>() <= N) };
        // SAFETY: within the checked bounds.
        unsafe { self.0.add(OFFSET).cast::<T>().write_unaligned(value) }
    }
}

impl EthernetHeader<'_> {
    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        self.read::<u16, 12>()
    }

    /// `mac` is in the low six bytes.
    #[inline(always)]
    pub fn is_for(self, mac: u64) -> bool {
        (self.read::<u64, 0>() ^ mac) << 16 == 0
    }

    #[inline(always)]
    pub fn macs(self) -> MacPair {
        [self.read::<u32, 0>(), self.read::<u32, 4>(), self.read::<u32, 8>()]
    }

    #[inline(always)]
    pub fn set_macs(self, macs: &MacPair) {
        self.write::<u32, 0>(macs[0]);
        self.write::<u32, 4>(macs[1]);
        self.write::<u32, 8>(macs[2]);
    }

    #[inline(always)]
    pub fn set(self, macs: &MacPair, ether_type: u16) {
        self.set_macs(macs);
        self.write::<u16, 12>(ether_type);
    }
}
