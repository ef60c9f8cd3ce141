//! Running the shared decisions on a TC hook, and turning their verdict into a forwarding.

use ulb_decide::{PacketFlags, Verdict};
use ulb_layout::connection_id::PEEK;
use ulb_layout::{Decision, Features, Frontend, FrontendFlags, UplinkMode};

use super::context::{Kind, SkbContext};
use super::forwarding::Operation;
use super::headers::with_ip_header;
use super::skb::{Mark, Skb};
use super::{fan_out, own_clients, snat};
use crate::ip::UDP;
use crate::maps::{self, HostRef};
use crate::reply::{self, Origin};
use crate::verifier::{Done, non_null};
use crate::{client, frontend, home, observe, own_ports, reply_record, reply_source};

#[inline(always)]
pub fn from_uplink(skb: &Skb, host: HostRef, ctx: &mut SkbContext) {
    let vip = ctx.packet.flow.destination;
    if let Some(frontend) = frontend::lookup(host, vip.address, vip.port())
        && !own_ports::reply::is_from_outside_server(frontend, &mut ctx.packet)
    {
        let has_xdp = host.uplink(skb.ifindex()).is_some_and(|uplink| uplink.mode != UplinkMode::NO_XDP);
        let suits_xdp = with_ip_header!(ctx.headers, |ip| ip.is_plain_udp() && !ip.checksum_may_be_partial());
        let is_turned = ctx.mark.is_turned();
        ctx.packet.flags.set(PacketFlags::SEEN_BY_XDP, has_xdp && suits_xdp && !is_turned);
        ctx.packet.flags.set(PacketFlags::FROM_THIS_NODE, is_turned);
        ctx.packet.flags.set(PacketFlags::HAIRPIN, ctx.mark == Mark::HAIRPIN);
        ctx.packet.frontend = frontend.id;
        if ctx.mark == Mark::LABELLED && ctx.kind == Kind::IcmpError {
            fan_out::ulb_follow_label(skb, ctx);
            snat::ulb_add_mapping(ctx);
        } else {
            for_frontend(skb, ctx, &frontend);
        }
        ctx.forwarding.is_own = is_turned;
    } else if host.has(Features::OUTSIDE_SERVERS) {
        let verdict = reply::decide(&mut ctx.packet, Origin::Uplink, ctx.ingress);
        ulb_choose_reply_path(ctx, verdict, false);
    }
    if ctx.forwarding.operation == Operation::Pass && ctx.kind == Kind::Udp {
        note_untouched(host, ctx);
    }
}

#[inline(always)]
fn note_untouched(host: HostRef, ctx: &mut SkbContext) {
    if host.has(Features::OWN_ADDRESS) {
        reply_record::ulb_note_bypass(&mut ctx.packet.flow);
    }
    // A packet for a local backend is most likely one that XDP has just delivered, and traced.
    if host.trace_mask().wants(Decision::Untouched.code())
        && frontend::local_backend(host, &ctx.packet.flow.destination).is_none()
    {
        observe::trace(host, Decision::Untouched, || ctx.packet.flow, 0, 0);
    }
}

#[inline(always)]
pub fn leaving_by_uplink(skb: &Skb, host: HostRef, ctx: &mut SkbContext) {
    let origin = if skb.is_locally_generated() { Origin::Host } else { Origin::Forwarded };
    if skb.is_locally_generated() && host.has(Features::OWN_ADDRESS) {
        reply_source::ulb_use_backends_address(&mut ctx.packet.flow);
    }
    from_local_backend(ctx, origin, skb.ingress_ifindex());
    if ctx.forwarding.operation == Operation::Pass {
        ctx.packet.flow.source.address = ctx.datagram.source;
        own_clients::ulb_decide_on_departure(ctx);
    }
}

#[inline(always)]
pub fn from_pod(skb: &Skb, ctx: &mut SkbContext) {
    from_local_backend(ctx, Origin::Pod, skb.ifindex());
    if ctx.forwarding.operation == Operation::Pass && own_clients::is_for_this_node(ctx) {
        own_clients::ulb_decide_on_departure(ctx);
    }
}

#[inline(always)]
fn from_local_backend(ctx: &mut SkbContext, origin: Origin, came_by: u32) {
    let verdict = reply::decide(&mut ctx.packet, origin, came_by);
    if verdict != Verdict::Pass {
        ulb_choose_reply_path(ctx, verdict, false);
    }
}

/// Decides on a packet to the context's frontend.
#[inline(always)]
pub fn for_frontend(skb: &Skb, ctx: &mut SkbContext, frontend: &Frontend) {
    if frontend.has(FrontendFlags::SNAT_ADDRESS) {
        snat::ulb_decide_for_snat_address(ctx);
        return;
    }
    if frontend.has(FrontendFlags::CLIENT_RATE) {
        ctx.packet.more_datagrams = skb.segments().saturating_sub(1);
    }
    ulb_decide_for_client(skb, ctx);
    if frontend.has(FrontendFlags::SNAT) {
        snat::ulb_add_mapping(ctx);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_decide_for_client(skb: &Skb, ctx: &mut SkbContext) -> Done {
    let Some(ctx) = non_null(ctx) else { return Done::Done };
    if ctx.kind == Kind::Udp
        && maps::frontend(ctx.packet.frontend)
            .is_some_and(|it| it.has(FrontendFlags::CONNECTION_ID | FrontendFlags::LEARNS_IDS))
    {
        peek_at_payload(skb, ctx);
    }
    let verdict = client::decide(&mut ctx.packet);
    ctx.set_operation(operation(verdict, Operation::ToBackend, Operation::ClientToHome));
    Done::Done
}

#[inline(always)]
fn peek_at_payload(skb: &Skb, ctx: &mut SkbContext) {
    // The UDP length covers later fragments or segments too, so it is cut to what is here.
    let length = with_ip_header!(ctx.headers, |ip| ip.payload_length());
    let length = length.min(ctx.wire_length(skb).saturating_sub(ctx.headers_length()));
    if skb.load_prefix(ctx.headers.transport + UDP as u32, &mut ctx.packet.payload, length.min(PEEK as u32)) {
        ctx.packet.payload_length = length;
    }
}

/// Settles the forwarding of a backend's packet that has this verdict. `was_relayed` says that another node
/// has handed the reply to this one to send.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_choose_reply_path(ctx: &mut SkbContext, verdict: Verdict, was_relayed: bool) -> Done {
    let Some(ctx) = non_null(ctx) else { return Done::Done };
    let mut path = Operation::ToClient;
    if verdict == Verdict::Forward
        && let Some(frontend) = maps::frontend(ctx.packet.frontend)
    {
        let client = &ctx.packet.flow.destination;
        // A port of the VIP is its owner's, even if the sender has a socket with that number too.
        if own_ports::reply::is_hairpin(&frontend, client) {
            path = Operation::Hairpin;
        } else if own_clients::is_reply_to_itself(&frontend, &ctx.packet.flow) {
            path = Operation::ToItself;
        } else if let Some(node) = own_clients::reply_node(&frontend, client)
            .or_else(|| home::reply_node(frontend, client, was_relayed))
        {
            (path, ctx.packet.next_node) = (Operation::ToClientViaNode, node);
        }
    }
    ctx.set_operation(operation(verdict, path, Operation::BackendToHome));
    ctx.forwarding.is_counted = was_relayed;
    Done::Done
}

#[inline(always)]
pub fn operation(verdict: Verdict, forward: Operation, ask_home: Operation) -> Operation {
    match verdict {
        Verdict::Pass | Verdict::Undecided => Operation::Pass,
        Verdict::Drop => Operation::Drop,
        Verdict::TtlExceeded => Operation::TtlExceeded,
        Verdict::Forward => forward,
        Verdict::AskHome => ask_home,
        Verdict::FanOut => Operation::FanOut,
    }
}
