//! Path MTU discovery for IPv6 hand-offs. When a router between two nodes says that one was too big, the
//! kernel learns the path MTU from that, and the inner packet's sender is told, as RFC 2473 asks of a tunnel.

use ulb_layout::DropReason;
use ulb_layout::hand_off::{OVERHEAD_V6, Purpose, VXLAN_HEADER};

use super::action::TcAction;
use super::context::{Kind, SkbContext};
use super::headers::{ulb_read_headers, with_ip_header};
use super::icmp::{self, IcmpError};
use super::skb::{Mark, Skb};
use crate::ethernet::{ETHER_TYPE_V4, ETHERNET};
use crate::hand_off::TunnelHeader;
use crate::ip::{MIN_MTU_V6, PROTOCOL_UDP, UDP};
use crate::maps::HostRef;
use crate::observe;
use crate::verifier::non_null;

/// Whether the ICMP error in the context is such a "too big".
#[inline(always)]
pub fn is_about_a_hand_off(host: HostRef, ctx: &SkbContext) -> bool {
    !ctx.headers.v4
        && ctx.headers.is_too_big()
        && ctx.packet.flow.source.port() == host.hand_off().port
        && ctx.datagram.destination == host.hand_off().address_v6
}

/// Gives the kernel a clone of the error, and turns the error itself into one for the inner packet's sender.
#[inline(always)]
pub fn relay_to_sender(skb: &Skb, ctx: &mut SkbContext) -> TcAction {
    skb.set_mark(Mark::DELIVERED);
    skb.clone_to_ingress(ctx.ingress);
    skb.set_mark(Mark::NONE);
    let mut mtu = 0_u32;
    if !skb.load(ctx.headers.transport + 4, &mut mtu) || !ulb_parse_quoted_hand_off(skb, ctx) {
        return TcAction::Drop;
    }
    observe::drop(&mut ctx.packet, DropReason::TooBig);
    icmp::ulb_send_error(skb, ctx, IcmpError::TooBig, u32::from_be(mtu).max(MIN_MTU_V6) - OVERHEAD_V6)
}

/// Makes the context describe the inner packet of the quoted hand-off. Returns whether a node signed that.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_parse_quoted_hand_off(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return false };
    let Some(mut header) = parse_inner_packet(skb, ctx) else {
        // It was a later fragment or an ICMP error, about which no error may be sent.
        observe::drop(&mut ctx.packet, DropReason::TooBig);
        return false;
    };
    ctx.packet.frontend = header.frontend(host, &ctx.packet.flow).map_or(0, |frontend| frontend.id);
    ctx.packet.backend = header.backend().map_or(0, |backend| backend.id);
    ctx.forwarding.has_proxy_header = header.purpose() == Some(Purpose::Deliver);
    header.verify(&mut ctx.packet)
}

#[inline(always)]
fn parse_inner_packet(skb: &Skb, ctx: &mut SkbContext) -> Option<TunnelHeader> {
    let frame = ctx.quoted.transport + (UDP + VXLAN_HEADER) as u32;
    let (mut vni, mut ether_type, macs) = (0_u32, 0_u16, skb.macs(frame)?);
    (skb.load(frame - 4, &mut vni) && skb.load(frame + 12, &mut ether_type)).then_some(())?;
    (ctx.headers.v4, ctx.headers.start) = (ether_type == ETHER_TYPE_V4, frame + ETHERNET as u32);
    ulb_read_headers(skb, &mut ctx.headers).then_some(())?;
    (ctx.headers.protocol == PROTOCOL_UDP && !ctx.headers.is_later_fragment()).then_some(())?;
    ctx.packet.flow = with_ip_header!(ctx.headers, |ip| ip.flow());
    ctx.datagram.source = ctx.packet.flow.source.address;
    ctx.datagram.destination = ctx.packet.flow.destination.address;
    (ctx.kind, ctx.length) = (Kind::Udp, ctx.length.checked_sub(frame)?);
    Some(TunnelHeader::parse(u32::from_be(vni) >> 8, macs))
}
