//! Carrying out a decision in TC, where the kernel resolves, segments and fragments for us.

use ulb_layout::{Backend, Decision, DropReason, Frontend};

use super::skb::Skb;
use super::{DROP, NEXT};
use crate::hand_off::Envelope;
use crate::maps::{Entry, Host};
use crate::packet::{End, Packet};
use crate::route::{Route, Way};
use crate::{client, observe};

#[inline(always)]
pub fn drop<const F: usize>(packet: Packet<F>, reason: DropReason, frontend: u16, backend: u16) -> i32 {
    observe::dropped(packet, reason, frontend, backend);
    DROP
}

#[inline(always)]
pub fn deliver<const F: usize>(
    skb: Skb,
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
    first_seen: bool,
) -> i32 {
    let delivered = client::prepare_delivery(host, packet, frontend, backend).and_then(|port| {
        observe::delivered(host, packet, frontend.id, backend.id, first_seen);
        changed(skb.rewrite(packet, End::Destination, backend.address, port, 0))
    });
    delivered.map_or_else(|reason| drop(packet, reason, frontend.id, backend.id), |()| NEXT)
}

#[inline(always)]
pub fn to_outside_server<const F: usize>(
    skb: Skb,
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
) -> i32 {
    if backend.hop.ifindex == 0 {
        return drop(packet, DropReason::NoRoute, frontend.id, backend.id);
    }
    // Only the kernel's own forwarding fragments a packet, or tells the sender that it is too big.
    let direct = skb.wire_length(packet) <= backend.hop.mtu.into();
    let rewritten = client::prepare_delivery(host, packet, frontend, backend).and_then(|port| {
        observe::carried(host, packet, Decision::Forwarded, frontend.id, backend.id);
        changed(skb.rewrite(packet, End::Destination, backend.address, port, direct.into()))
    });
    match rewritten {
        Ok(()) if direct => skb.send_by(backend.hop.ifindex, None),
        Ok(()) => NEXT,
        Err(reason) => drop(packet, reason, frontend.id, backend.id),
    }
}

#[inline(always)]
pub fn hand_off<const F: usize>(
    skb: Skb,
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
) -> i32 {
    if backend.hop.ifindex == 0 {
        return drop(packet, DropReason::NoRoute, frontend.id, backend.id);
    }
    observe::carried(host, packet, Decision::HandedOff, frontend.id, backend.id);
    let macs = Envelope::sign(host, packet, &frontend, &backend).macs();
    packet.spend_hop();
    let settings = &host.hand_off;
    let local = if backend.node.is_v4() { settings.address_v4 } else { settings.address_v6 };
    if skb.store_ip(packet)
        && skb.store_macs(&macs, size_of_val(&macs))
        && let Some(action) =
            skb.tunnel(settings.ifindex, frontend.vni, local, backend.node, packet.traffic_class() & !0b11)
    {
        return action;
    }
    drop(packet, DropReason::KernelError, frontend.id, backend.id)
}

#[inline(always)]
pub fn to_client<const F: usize>(
    skb: Skb,
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
) -> i32 {
    if packet.is_expired() {
        return drop(packet, DropReason::Expired, frontend.id, backend.id);
    }
    let mut route = Route::to_client(packet, &frontend, skb.ifindex(), skb.wire_length(packet));
    let direct = match route.resolve(skb.context(), packet) {
        Way::None => return drop(packet, DropReason::NoRoute, frontend.id, backend.id),
        way => way != Way::TooBig,
    };
    observe::carried(host, packet, Decision::Replied, frontend.id, backend.id);
    if !skb.rewrite(packet, End::Source, frontend.address, frontend.port, direct.into()) {
        return drop(packet, DropReason::KernelError, frontend.id, backend.id);
    }
    if direct { skb.send_by(route.ifindex, route.neighbour()) } else { NEXT }
}

#[inline(always)]
fn changed(done: bool) -> Result<(), DropReason> {
    if done { Ok(()) } else { Err(DropReason::KernelError) }
}
