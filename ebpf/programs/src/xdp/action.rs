//! What the XDP program does with a frame.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX};

/// The low byte of each is the kernel's code for it.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
pub enum XdpAction {
    /// The frame is unchanged and uncounted. Either it is not ulb's, or it needs the kernel's help, and the
    /// TC program on the same interface takes it up.
    LeaveToTc = XDP_PASS,
    /// The packet has had its DNAT, and TC redirects it into the pod or lets the kernel's stack route it.
    Deliver = 0x100 | XDP_PASS,
    /// Whoever chooses this counts the drop, unless a helper that can't fail has failed.
    Drop = XDP_DROP,
    /// Out of the interface that it came in on.
    Transmit = XDP_TX,
    /// Out of the interface that `bpf_redirect` was given.
    Redirect = XDP_REDIRECT,
}

impl XdpAction {
    #[inline(always)]
    pub fn code(self) -> u32 {
        self as u32 & 0xff
    }
}
