//! Following a delivery through the kernel's stack, from the uplink to the pod's interface.
//!
//! If an older conntrack entry has the addresses and ports of a delivery's reply, the kernel gives the client
//! another port on the way. So the true port travels with the packet, in its flow hash, and is put back after
//! netfilter. The hash is the one field of 32 bits that lasts that far and that no other program owns.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_decide::PacketFlags;
use ulb_layout::table::{Key, Value};
use ulb_layout::{Delivery, Endpoint, Flow, Frontend, Location, Port, PortStamp};

use super::action::TcAction;
use super::context::SkbContext;
use super::skb::Skb;
use super::{nat, pod_veth};
use crate::ip::End;
use crate::maps::{self, HostRef};
use crate::recent::Recent;
use crate::verifier::non_null;
use crate::{own_client, reply_record};

/// Its one entry is the last tick at which a delivery reached a pod from one of the host's addresses.
#[map]
static MASQUERADED_AT: Array<u64> = Array::pinned(1, 0);

/// What became of a packet that XDP may have delivered.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
pub enum Resumed {
    /// ulb has not just delivered any packet of its flow.
    NoDelivery,
    /// It needs the whole decision.
    Undecided,
    ToStack,
    Redirected,
    Dropped,
}

/// Takes up a plain datagram that has come through XDP. If its reply record is fresh, XDP has done its DNAT.
/// At most, a client that has just used the VIP has sent the same packet to the pod's own address.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_resume_delivery(skb: &Skb, ctx: &mut SkbContext) -> Resumed {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return Resumed::Undecided };
    if let Some(recent) = Recent::of(host, &ctx.packet.flow.source) {
        recent.prefetch();
    }
    let record = reply_record::of_delivery(&mut ctx.packet.flow);
    let Some(frontend) = maps::frontend(record.frontend()) else { return Resumed::NoDelivery };
    // The address of a backend on the host's network may be a VIP too.
    let Some(backend) =
        maps::backend(record.backend()).filter(|it| matches!(it.location(), Location::Local(Some(_))))
    else {
        return Resumed::Undecided;
    };
    note_delivery(host, &ctx.packet.flow, &frontend, record);
    // The stack sends the errors about a packet whose TTL a hand-off has used up.
    if backend.redirect().is_none()
        || ctx.packet.is(PacketFlags::TTL_EXCEEDED | PacketFlags::MALFORMED)
        || backend.is_too_big_to_redirect(ctx.wire_length(skb))
    {
        ctx.last_stamp = stamp(skb, host, &ctx.packet.flow);
        return Resumed::ToStack;
    }
    (ctx.packet.frontend, ctx.packet.backend) = (frontend.id, backend.id);
    if pod_veth::enter_after_xdp(skb, ctx) == TcAction::Redirect {
        Resumed::Redirected
    } else {
        Resumed::Dropped
    }
}

/// Notes a datagram that goes from an uplink to a pod or the kernel's stack, after any DNAT. Returns its stamp if
/// it is a delivery, and else 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_note_arrival(skb: &Skb, flow: &mut Flow) -> u32 {
    let (Some(flow), Some(host)) = (non_null(flow), HostRef::get()) else { return 0 };
    let record = reply_record::of_delivery(flow);
    let Some(frontend) = maps::frontend(record.frontend()) else { return ulb_note_other_arrival(flow) };
    note_delivery(host, flow, &frontend, record);
    stamp(skb, host, flow)
}

/// As [`ulb_note_arrival`], for a datagram that is no delivery.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_note_other_arrival(flow: &mut Flow) -> u32 {
    // Tunnels between nodes use so many source ports that they would take every slot.
    if let (Some(flow), Some(host)) = (non_null(flow), HostRef::get())
        && maps::get(&maps::NODES, &flow.source.address).is_none()
        && let Some(recent) = Recent::of(host, &flow.source)
    {
        recent.note_other_traffic(host);
    }
    0
}

#[inline(always)]
fn note_delivery(host: HostRef, flow: &Flow, frontend: &Frontend, record: Value) {
    let delivery = Delivery::new(record.backend(), flow.destination.port(), record.tick());
    if let Some(recent) = Recent::of(host, &flow.source) {
        recent.note_delivery(delivery);
    }
    if frontend.client_port_mask == 0
        && let Some(of_address) = Recent::with_port(host, &flow.source, Port::NONE)
    {
        of_address.note_delivery(delivery);
    }
}

#[inline(always)]
fn stamp(skb: &Skb, host: HostRef, flow: &Flow) -> u32 {
    let PortStamp(stamp) = PortStamp::new(flow.source.port(), salt(host, flow));
    skb.set_flow_hash(stamp);
    stamp
}

/// Whether ulb has delivered this datagram, which is about to reach a pod. If so, it has the client's true
/// port afterwards.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_finish_delivery(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return false };
    let flow = &mut ctx.packet.flow;
    let Some(port) = PortStamp(skb.flow_hash()).port(salt(host, flow)) else { return false };
    let seen = flow.source.port();
    if port == seen {
        return true;
    }
    // Another flow's hash can look like a stamp, but then it names no client.
    flow.source = Endpoint::new(flow.source.address, port);
    if reply_record::of_delivery(flow).backend() == 0 {
        flow.source = Endpoint::new(flow.source.address, seen);
        return false;
    }
    let client = flow.source;
    nat::rewrite(skb, ctx, End::Source, client, 0)
}

/// Looks at a datagram for a pod whose stamp does not fit its flow. The stack mostly passes a delivery on at
/// once, so one that was masqueraded still has this CPU's last stamp.
#[inline(always)]
pub fn note_masquerade(skb: &Skb, ctx: &SkbContext) {
    if ctx.last_stamp != 0
        && ctx.last_stamp == skb.flow_hash()
        && own_client::own_interface(&ctx.packet.flow.source.address).is_some()
        && let (Some(host), Some(last)) = (HostRef::get(), maps::word(&MASQUERADED_AT, 0))
        && last.load() != u64::from(host.tick())
    {
        last.store_release(host.tick().into());
    }
}

#[inline(always)]
fn salt(host: HostRef, Flow { source, destination }: &Flow) -> u32 {
    let key = Key::reply_record(destination.address, destination.port(), source.address, Port::NONE);
    (key.hash(host.secret()) >> 32) as u32
}
