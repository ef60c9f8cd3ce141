//! Deciding on a hand-off that the VXLAN device has decapsulated.

use ulb_decide::{PacketFlags, Verdict};
use ulb_layout::hand_off::Purpose;
use ulb_layout::held::Replay;
use ulb_layout::{Address, BackendId, DropReason, Endpoint};

use super::context::{Kind, SkbContext};
use super::decide::{for_frontend, ulb_choose_reply_path};
use super::forwarding::Operation;
use super::fragments;
use super::hold::ulb_hold;
use super::skb::Skb;
use crate::hand_off::{Acceptance, TunnelHeader, ulb_accept_hand_off};
use crate::maps::{self, HostRef};
use crate::own_client::ulb_is_own_client;
use crate::{observe, own_ports, reply};

#[inline(always)]
pub fn decide(skb: &Skb, host: HostRef, ctx: &mut SkbContext) {
    ctx.forwarding.operation = Operation::Drop;
    match read_tunnel_header(skb, host, ctx) {
        Err(reason) => _ = observe::drop(&mut ctx.packet, reason),
        Ok(mut header) if ctx.kind == Kind::LaterFragment => decide_on_later_fragment(skb, ctx, &mut header),
        Ok(mut header) => decide_by_purpose(skb, host, ctx, &mut header),
    }
}

/// Also leaves the sending node in the forwarding, and makes the frame look as if it came by the uplink.
#[inline(always)]
fn read_tunnel_header(skb: &Skb, host: HostRef, ctx: &mut SkbContext) -> Result<TunnelHeader, DropReason> {
    let (vni, sender) = skb.tunnel_key().ok_or(DropReason::KernelError)?;
    let macs = skb.macs(0).ok_or(DropReason::KernelError)?;
    ctx.forwarding.node = sender;
    let route = maps::get(&maps::NODES, &ctx.forwarding.node).filter(|route| route.exists());
    let uplink = route.and_then(|route| host.uplink(route.ifindex)).ok_or(DropReason::HandOffNotFromNode)?;
    if matches!(ctx.kind, Kind::Other | Kind::IcmpQuery) {
        return Err(DropReason::HandOffUnknownTarget);
    }
    // `rp_filter` would drop a client's packet that seems to come from the VXLAN device.
    ctx.ingress = uplink.ifindex;
    skb.set_destination_mac(uplink.mac).then(|| TunnelHeader::parse(vni, macs)).ok_or(DropReason::KernelError)
}

/// A later fragment shows no port, and so no frontend. It goes to the backend that the hand-off names, or
/// else where its datagram's first fragment went.
#[inline(always)]
fn decide_on_later_fragment(skb: &Skb, ctx: &mut SkbContext, header: &mut TunnelHeader) {
    if !header.verify(&mut ctx.packet) {
        return;
    }
    let is_delivery = header.purpose() == Some(Purpose::Deliver);
    match header.backend().filter(|backend| is_delivery && backend.is_local()) {
        Some(backend) => {
            deliver(ctx, backend.id);
            ctx.forwarding.is_own = fragments::is_own(&ctx.datagram);
        }
        None => {
            fragments::ulb_follow_first(skb, ctx);
            if is_delivery && ctx.forwarding.operation == Operation::Drop {
                ulb_hold(skb, ctx, header);
            }
        }
    }
    ctx.forwarding.has_proxy_header = is_delivery;
}

#[inline(always)]
fn decide_by_purpose(skb: &Skb, host: HostRef, ctx: &mut SkbContext, header: &mut TunnelHeader) {
    let is_too_late = skb.replay() == Some(Replay::Drop);
    let purpose = match ulb_accept_hand_off(header, &mut ctx.packet, &mut ctx.forwarding.node) {
        Acceptance::Dropped => return,
        Acceptance::UnknownPort => return hold_or_drop(skb, ctx, header, DropReason::NoBackendPort),
        Acceptance::Accepted if !is_too_late => header.purpose(),
        Acceptance::PickAgain if !is_too_late => Some(Purpose::FromClient),
        _ => return hold_or_drop(skb, ctx, header, DropReason::HandOffUnknownTarget),
    };
    ctx.packet.flags |= PacketFlags::FROM_TUNNEL;
    match purpose {
        Some(Purpose::Deliver) => deliver(ctx, ctx.packet.backend),
        Some(Purpose::FromClient) => {
            let Some(frontend) = maps::frontend(ctx.packet.frontend) else { return };
            for_frontend(skb, ctx, &frontend);
        }
        Some(Purpose::FromBackend) => decide_for_backend(ctx),
        Some(Purpose::Returned) => ctx.set_operation(Operation::Release),
        Some(Purpose::Reply) => {
            let is_spent = ctx.packet.is(PacketFlags::TTL_EXCEEDED);
            ulb_choose_reply_path(ctx, if is_spent { Verdict::TtlExceeded } else { Verdict::Forward }, true);
        }
        None => return,
    }
    if ctx.forwarding.operation == Operation::ToBackend {
        ctx.forwarding.is_own = ulb_is_own_client(&mut ctx.packet.flow.source) || is_hairpin(host, ctx);
        ctx.forwarding.has_proxy_header = header.purpose() == Some(Purpose::Deliver);
    }
    // Each fragment of a delivery names the backend itself, so the first seldom needs tracking.
    if ctx.headers.is_fragment() && (purpose != Some(Purpose::Deliver) || ctx.forwarding.is_own) {
        fragments::ulb_track_first(skb, ctx);
    }
}

/// No ingress node hands off a packet to a backend's own port whose source is the VIP, unless a backend sent it.
#[inline(always)]
fn is_hairpin(host: HostRef, ctx: &SkbContext) -> bool {
    own_ports::reply::has_own_ports(host, ctx.packet.frontend)
        && ctx.datagram.source == ctx.datagram.destination
}

#[inline(always)]
fn hold_or_drop(skb: &Skb, ctx: &mut SkbContext, header: &mut TunnelHeader, reason: DropReason) {
    if !ulb_hold(skb, ctx, header) {
        observe::drop(&mut ctx.packet, reason);
    }
}

/// This node is the home of the client to which another node's backend has written. The packet already has
/// the VIP as its source, so the backend's own address is put back while the decision runs.
#[inline(always)]
fn decide_for_backend(ctx: &mut SkbContext) {
    let (Some(frontend), Some(backend)) =
        (maps::frontend(ctx.packet.frontend), maps::backend(ctx.packet.backend))
    else {
        return;
    };
    let port = ctx.packet.flow.source.port();
    ctx.packet.flow.source =
        Endpoint::new(backend.address, backend.port_for(&frontend, port).unwrap_or_default());
    let verdict = reply::ulb_decide_by_association(&mut ctx.packet);
    ctx.packet.flow.source = Endpoint::new(frontend.address, port);
    if verdict == Verdict::Pass {
        ctx.packet.next_node = ctx.forwarding.node;
        ctx.set_operation(Operation::ReturnToNode);
    } else {
        ulb_choose_reply_path(ctx, verdict, false);
    }
}

#[inline(always)]
fn deliver(ctx: &mut SkbContext, backend: BackendId) {
    (ctx.packet.backend, ctx.packet.next_node) = (backend, Address::default());
    ctx.set_operation(Operation::ToBackend);
    ctx.forwarding.is_counted = true;
}
