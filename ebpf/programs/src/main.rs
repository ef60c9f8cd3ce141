//! ulb's kernel programs.
//!
//! [`xdp`] forwards the common packets. It leaves the rest unchanged to the [`tc`] program on the same
//! interface, which has the kernel's help. Both ask the same code what to do: [`client`] for a client's
//! packet, and [`reply`] for a backend's.
//!
//! An *association* ties a client to a backend. Only one node, the client's *home*, may make it. A *hand-off*
//! is a packet that one node encapsulates for another. Time is in *ticks*: seconds that the agent counts.
//!
//! A function named `ulb_*` is global: the verifier checks it once, and not at each call. Its arguments
//! are numbers and references, and it returns a number.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod association;
mod atomic;
mod client;
mod client_rate;
mod ethernet;
mod fib;
mod frontend;
mod hand_off;
mod helpers;
mod home;
mod ip;
mod learned_ids;
mod loads;
mod maps;
mod merge;
mod named_by;
mod observe;
mod own_client;
mod own_flow;
mod own_ports;
mod pick;
mod rate;
mod recent;
mod reply;
mod reply_record;
mod reply_source;
mod snat;
mod switches;
mod table;
mod tc;
mod verifier;
mod xdp;

use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

/// On each uplink. The macro wraps this function, and a call would cost each packet time and stack.
#[xdp]
#[inline(always)]
fn ulb_xdp(ctx: XdpContext) -> u32 {
    // SAFETY: this is the program's entry.
    unsafe { xdp::run(ctx) }
}

/// The same, where a frame may not fit one page.
#[xdp(frags)]
#[inline(always)]
fn ulb_xdp_jumbo(ctx: XdpContext) -> u32 {
    // SAFETY: this is the program's entry.
    unsafe { xdp::run(ctx) }
}

/// On each uplink's ingress, for what XDP left.
#[classifier]
fn ulb_uplink_in(ctx: TcContext) -> i32 {
    // SAFETY: this is the program's entry.
    unsafe { tc::run(ctx, tc::uplink_in) }
}

/// On each uplink's egress, for replies that have had no reverse NAT yet, this node's own packets to VIPs,
/// and packets that would loop. Also on other interfaces by which a reply may leave.
#[classifier]
fn ulb_uplink_out(ctx: TcContext) -> i32 {
    // SAFETY: this is the program's entry.
    unsafe { tc::run(ctx, tc::uplink_out) }
}

/// On the ingress of each interface that routes to a local pod, for the reverse NAT of its replies.
#[classifier]
fn ulb_reply(ctx: TcContext) -> i32 {
    // SAFETY: this is the program's entry.
    unsafe { tc::run(ctx, tc::from_pod) }
}

/// On the egress of those interfaces. It undoes conntrack's change of a client's port, and notes clients
/// that reach the pod without ulb. It does the latter too on the ingress of an interface that is no uplink.
#[classifier]
fn ulb_to_pod(ctx: TcContext) -> i32 {
    // SAFETY: this is the program's entry.
    unsafe { tc::run(ctx, tc::to_pod) }
}

/// On the ingress of the agent's VXLAN device, for the hand-offs that XDP left.
#[classifier]
fn ulb_hand_off(ctx: TcContext) -> i32 {
    // SAFETY: this is the program's entry.
    unsafe { tc::run(ctx, tc::from_tunnel) }
}

/// Holds a hook's old place while the agent moves the hook to the front of its chain.
#[classifier]
fn ulb_stand_in(_: TcContext) -> i32 {
    aya_ebpf::bindings::TC_ACT_UNSPEC
}

/// Attached nowhere: the agent runs it to change the tables.
#[classifier]
fn ulb_merge_batch(ctx: TcContext) -> i32 {
    // SAFETY: the kernel gave this context.
    merge::batch(unsafe { tc::Skb::from_context(&ctx) })
}

/// Attached nowhere: the agent runs it to give associations their learned ids.
#[classifier]
fn ulb_merge_ids(ctx: TcContext) -> i32 {
    // SAFETY: the kernel gave this context.
    learned_ids::merge_batch(unsafe { tc::Skb::from_context(&ctx) })
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects a program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
