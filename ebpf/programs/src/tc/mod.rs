//! The TC programs. Each parses its packet into an [`SkbContext`], decides on a
//! [`forwarding::Forwarding`], and has [`forward`] carry that out.

mod action;
mod buffer;
mod context;
mod decap;
mod decide;
mod delivery;
mod fan_out;
mod forward;
mod forwarding;
mod fragmenter;
mod fragments;
mod gso;
mod headers;
mod hold;
mod icmp;
mod nat;
mod neighbour;
mod own_clients;
mod parse;
mod path_mtu;
mod ping;
mod pod_veth;
mod proxy_protocol;
mod skb;
mod snat;
mod stats;
mod untranslated;

use aya_ebpf::programs::TcContext;
use ulb_decide::PacketFlags;
use ulb_layout::{DropReason, Features, LOOPBACK, UplinkMode, VipFlags};

use self::action::TcAction;
use self::context::{Hook, Kind, SkbContext, SkbContextSlot};
use self::delivery::Resumed;
use self::forwarding::Operation;
use self::parse::parse;
use self::skb::Mark;
pub use self::skb::Skb;
use crate::ethernet::ETHER_TYPE_ARP;
use crate::maps::{self, HostRef};
use crate::{observe, own_flow, reply_record};

/// # Safety
/// Only a program's entry may call this, with the context that the kernel gave it.
#[inline(always)]
pub unsafe fn run(context: TcContext, hook: impl FnOnce(&Skb, SkbContextSlot) -> TcAction) -> i32 {
    // SAFETY: by this function's contract.
    let (skb, slot) = unsafe { (Skb::from_context(&context), SkbContextSlot::of_this_cpu()) };
    hook(skb, slot).code()
}

#[inline(always)]
pub fn uplink_in(skb: &Skb, slot: SkbContextSlot) -> TcAction {
    let Some(host) = HostRef::get() else { return TcAction::Next };
    let mark = skb.take_mark();
    if mark == Mark::DELIVERED {
        if let Some(ctx) = parse(skb, slot, Hook::UplinkIn, mark) {
            note_arrival(skb, host, ctx);
        }
        return TcAction::Next.or_drop(skb.take_as_for_this_host());
    }
    if mark.is_turned() || mark == Mark::DECIDED {
        skb.take_as_for_this_host();
    }
    if skb.is_for_another_host() {
        return TcAction::Next;
    }
    if skb.ether_type() == ETHER_TYPE_ARP {
        return slot.take().map_or(TcAction::Next, |ctx| neighbour::handle_arp(skb, host, &mut ctx.buffer));
    }
    let Some(ctx) = parse(skb, slot, Hook::UplinkIn, mark) else { return TcAction::Next };
    match ctx.kind {
        Kind::Other => TcAction::Next,
        Kind::IcmpQuery if skb.is_for_this_host() && ping::may_be_request(host, ctx) => {
            handle(skb, ctx, |ctx| ctx.set_operation(Operation::AnswerPing))
        }
        Kind::IcmpQuery if ctx.headers.v4 => TcAction::Next,
        Kind::IcmpQuery => neighbour::handle_ndp(skb, host, ctx),
        _ if !skb.is_for_this_host() => TcAction::Next,
        Kind::IcmpError if path_mtu::is_about_a_hand_off(host, ctx) => path_mtu::relay_to_sender(skb, ctx),
        _ => from_uplink(skb, host, ctx),
    }
}

#[inline(always)]
fn from_uplink(skb: &Skb, host: HostRef, ctx: &mut SkbContext) -> TcAction {
    let may_be_delivered = ctx.kind == Kind::Udp
        && host.has(Features::LOCAL_BACKENDS)
        && !ctx.headers.is_fragment()
        && !ctx.mark.is_turned()
        && host.uplink(skb.ifindex()).is_some_and(|uplink| uplink.mode != UplinkMode::NO_XDP);
    let resumed = if may_be_delivered { delivery::ulb_resume_delivery(skb, ctx) } else { Resumed::Undecided };
    match resumed {
        Resumed::ToStack => return TcAction::Next,
        Resumed::Redirected => return TcAction::Redirect,
        Resumed::Dropped => return TcAction::Drop,
        Resumed::NoDelivery | Resumed::Undecided => {}
    }
    let action = handle(skb, ctx, |ctx| decide::from_uplink(skb, host, ctx));
    if resumed == Resumed::NoDelivery && ctx.forwarding.operation == Operation::Pass {
        ctx.last_stamp = delivery::ulb_note_other_arrival(&mut ctx.packet.flow);
    } else if action == TcAction::Next {
        note_arrival(skb, host, ctx);
    }
    action
}

#[inline(always)]
fn note_arrival(skb: &Skb, host: HostRef, ctx: &mut SkbContext) {
    if ctx.kind == Kind::Udp && host.has(Features::LOCAL_BACKENDS) {
        ctx.last_stamp = delivery::ulb_note_arrival(skb, &mut ctx.packet.flow);
    }
}

#[inline(always)]
pub fn uplink_out(skb: &Skb, slot: SkbContextSlot) -> TcAction {
    let Some(host) = HostRef::get() else { return TcAction::Next };
    if skb.take_mark() == Mark::SENT {
        return TcAction::Next;
    }
    if skb.ether_type() == ETHER_TYPE_ARP {
        return neighbour::answer_own_arp(skb, host, slot);
    }
    let Some(ctx) = parse(skb, slot, Hook::UplinkOut, Mark::NONE) else { return TcAction::Next };
    if ctx.kind == Kind::IcmpQuery && !ctx.headers.v4 {
        let action = neighbour::handle_ndp(skb, host, ctx);
        if action != TcAction::Next {
            return action;
        }
    }
    let is_from_this_node = skb.is_locally_generated() || host.uplink(skb.ingress_ifindex()).is_none();
    if is_from_this_node && ctx.kind.may_be_reply() {
        // The kernel has routed the packet, so it loses no hop here.
        ctx.packet.flags.remove(PacketFlags::TTL_EXCEEDED);
        let action = handle(skb, ctx, |ctx| decide::leaving_by_uplink(skb, host, ctx));
        if ctx.forwarding.operation != Operation::Pass {
            return action;
        }
        if ctx.kind == Kind::Udp && host.has(Features::LOCAL_BACKENDS) && skb.ifindex() != LOOPBACK {
            untranslated::ulb_check_departure(skb, ctx);
        }
    }
    if ctx.kind == Kind::Udp && host.has(Features::OWN_ADDRESS) {
        own_flow::note(host, &mut ctx.packet.flow);
    }
    if !would_loop(skb, host, ctx) {
        return TcAction::Next;
    }
    // A later fragment is not counted, because a copy of it is held, and may yet be delivered.
    if !ctx.headers.is_later_fragment() {
        observe::drop(&mut ctx.packet, DropReason::Unclaimed);
    }
    TcAction::Drop
}

/// Whether the kernel is forwarding a packet for a VIP to a router that would send it back.
#[inline(always)]
fn would_loop(skb: &Skb, host: HostRef, ctx: &SkbContext) -> bool {
    !skb.is_locally_generated()
        && host.uplink(skb.ingress_ifindex()).is_some()
        && maps::vip(&ctx.datagram.destination).is_some_and(|vip| vip.flags.contains(VipFlags::WOULD_LOOP))
}

#[inline(always)]
pub fn from_pod(skb: &Skb, slot: SkbContextSlot) -> TcAction {
    let Some(ctx) = parse(skb, slot, Hook::FromPod, skb.take_mark()).filter(|ctx| ctx.kind.may_be_reply())
    else {
        return TcAction::Next;
    };
    let action = handle(skb, ctx, |ctx| decide::from_pod(skb, ctx));
    if action == TcAction::Next && ctx.kind == Kind::Udp {
        untranslated::ulb_note_bystander(ctx);
    }
    action
}

#[inline(always)]
pub fn to_pod(skb: &Skb, slot: SkbContextSlot) -> TcAction {
    if let Some(ctx) = parse(skb, slot, Hook::ToPod, Mark::NONE)
        && ctx.kind == Kind::Udp
        && !delivery::ulb_finish_delivery(skb, ctx)
    {
        delivery::note_masquerade(skb, ctx);
        reply_record::ulb_note_bypass(&mut ctx.packet.flow);
    }
    TcAction::Next
}

/// No packet may pass here: once decapsulated, it would bypass the firewall's rules for the uplink.
#[inline(always)]
pub fn from_tunnel(skb: &Skb, slot: SkbContextSlot) -> TcAction {
    let Some(host) = HostRef::get() else { return TcAction::Drop };
    let Some(ctx) = parse(skb, slot, Hook::Tunnel, Mark::NONE) else { return TcAction::Drop };
    decap::decide(skb, host, ctx);
    match forward::ulb_forward(skb, ctx) {
        TcAction::Next => TcAction::Drop,
        action => action,
    }
}

/// Decides, and forwards. All fragments of a datagram follow the decision on its first.
#[inline(always)]
fn handle(skb: &Skb, ctx: &mut SkbContext, decide: impl FnOnce(&mut SkbContext)) -> TcAction {
    if ctx.headers.is_later_fragment() || ctx.mark == Mark::DECIDED {
        fragments::ulb_follow_first(skb, ctx);
        // The first fragment may have come back from the client's home, with the header. This one has not.
        ctx.forwarding.has_proxy_header &= ctx.mark == Mark::DECIDED;
    } else {
        decide(ctx);
        if ctx.headers.is_fragment() {
            fragments::ulb_track_first(skb, ctx);
        }
    }
    match ctx.forwarding.operation {
        Operation::Pass => TcAction::Next,
        _ => forward::ulb_forward(skb, ctx),
    }
}
