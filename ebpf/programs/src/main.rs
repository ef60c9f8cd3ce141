//! ulb's kernel programs.
//!
//! XDP does the common work. What it can't send it passes on unchanged, and the TC program on the
//! same interface takes it up with the kernel's help. Both ask the same modules what to do:
//! [`client`] for a client's packet, [`reply`] for a backend's.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod atomic;
mod checksum;
mod client;
mod frontend;
mod hand_off;
mod maps;
mod observe;
mod opaque;
mod own_flow;
mod packet;
mod reply;
mod route;
mod table;
mod tc;
mod xdp;

use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

/// On each uplink.
#[xdp]
fn ulb_xdp(ctx: XdpContext) -> u32 {
    xdp::uplink(xdp::Frame::new(ctx))
}

/// On each uplink's ingress, for what XDP left.
#[classifier]
fn ulb_uplink_in(ctx: TcContext) -> i32 {
    tc::run::<tc::UplinkIngress>(ctx)
}

/// On each uplink's egress, while a VIP or a backend has the host's own address.
#[classifier]
fn ulb_uplink_out(ctx: TcContext) -> i32 {
    tc::run::<tc::UplinkEgress>(ctx)
}

/// On the ingress of each interface that routes to a local pod.
#[classifier]
fn ulb_reply(ctx: TcContext) -> i32 {
    tc::run::<tc::PodIngress>(ctx)
}

/// On the ingress of the agent's VXLAN device.
#[classifier]
fn ulb_hand_off(ctx: TcContext) -> i32 {
    tc::run::<tc::HandOffIngress>(ctx)
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this.
#[panic_handler]
#[expect(clippy::empty_loop, reason = "never runs")]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
