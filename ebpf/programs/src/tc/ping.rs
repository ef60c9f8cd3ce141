//! Answering a ping to a VIP that this host announces. Each fragment of the request becomes one of the reply.

use ulb_layout::VipFlags;

use super::action::TcAction;
use super::context::SkbContext;
use super::headers::with_ip_header;
use super::neighbour;
use super::skb::Skb;
use crate::ethernet::{ETHERNET, swap_macs};
use crate::ip::DEFAULT_TTL;
use crate::ip::checksum::minus;
use crate::maps::{self, HostRef};
use crate::verifier::non_null;

/// The ICMP types of an echo request and of its reply.
#[inline(always)]
fn echo_types(ctx: &SkbContext) -> [u8; 2] {
    if ctx.headers.v4 { [8, 0] } else { [128, 129] }
}

/// Whether the ICMP query in the context may be a ping to answer. A later fragment does not show its type,
/// and follows its first. A ping from a VIP is not answered, because the reply could come back here.
#[inline(always)]
pub fn may_be_request(host: HostRef, ctx: &SkbContext) -> bool {
    (ctx.headers.is_later_fragment() || ctx.headers.type_and_code() == [echo_types(ctx)[0], 0])
        && maps::vip(&ctx.datagram.destination)
            .is_some_and(|vip| vip.flags.contains(VipFlags::ROUTED) || neighbour::is_announcing(host, &vip))
        && maps::vip(&ctx.datagram.source).is_none()
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_answer_ping(skb: &Skb, ctx: &mut SkbContext) -> TcAction {
    let Some(ctx) = non_null(ctx) else { return TcAction::Drop };
    let ([request, reply], icmp) = (echo_types(ctx), ctx.headers.transport);
    let is_built = with_ip_header!(ctx.headers, |ip| {
        ip.swap_addresses(DEFAULT_TTL);
        skb.store_header(ETHERNET as u32, ip.ip_bytes())
    }) && (ctx.headers.is_later_fragment()
        || skb.store(icmp, &reply)
            && skb.update_checksum(icmp + 2, u64::from(request) + minus(reply.into())));
    if is_built && skb.macs(0).is_some_and(|macs| skb.set_macs(swap_macs(macs))) {
        skb.redirect(skb.ifindex())
    } else {
        TcAction::Drop
    }
}
