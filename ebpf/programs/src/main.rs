//! ulb's kernel programs.
//!
//! XDP does the common work. What it can't send it passes on unchanged, and the TC program on the
//! same interface takes it up with the kernel's help. Both ask the same modules what to do:
//! [`client`] for a client's packet, [`reply`] for a backend's.
//!
//! A function named `ulb_*` is global: the verifier checks it once, and not at each call. It takes
//! numbers and pointers, and returns a number.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod atomic;
mod checksum;
mod client;
mod frontend;
mod hand_off;
mod home;
mod job;
mod maps;
mod merge;
mod observe;
mod opaque;
mod own_flow;
mod packet;
mod pick;
mod rate;
mod reply;
mod route;
mod table;
mod tc;
mod xdp;

use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

use self::tc::{NEXT, Skb};

/// On each uplink.
#[xdp]
fn ulb_xdp(ctx: XdpContext) -> u32 {
    xdp::uplink(xdp::Frame::new(ctx))
}

/// The same, where a frame may not fit one page.
#[xdp(frags)]
fn ulb_xdp_jumbo(ctx: XdpContext) -> u32 {
    xdp::uplink(xdp::Frame::new(ctx))
}

/// On each uplink's ingress, for what XDP left.
#[classifier]
fn ulb_uplink_in(ctx: TcContext) -> i32 {
    tc::uplink_in(Skb(ctx.skb.skb)).unwrap_or(NEXT)
}

/// On each uplink's egress, for what the host itself sends, and what it would send in a circle.
#[classifier]
fn ulb_uplink_out(ctx: TcContext) -> i32 {
    tc::uplink_out(Skb(ctx.skb.skb)).unwrap_or(NEXT)
}

/// On the ingress of each interface that routes to a local pod.
#[classifier]
fn ulb_reply(ctx: TcContext) -> i32 {
    tc::from_pod(Skb(ctx.skb.skb)).unwrap_or(NEXT)
}

/// On the egress of those interfaces. It only watches.
#[classifier]
fn ulb_to_pod(ctx: TcContext) -> i32 {
    tc::to_pod(Skb(ctx.skb.skb)).unwrap_or(NEXT)
}

/// On the ingress of the agent's VXLAN device.
#[classifier]
fn ulb_hand_off(ctx: TcContext) -> i32 {
    tc::hand_off(Skb(ctx.skb.skb))
}

/// Attached nowhere: the agent runs it.
#[classifier]
fn ulb_merge_batch(ctx: TcContext) -> i32 {
    merge::batch(Skb(ctx.skb.skb))
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
