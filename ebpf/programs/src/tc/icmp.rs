//! The ICMP messages that ulb makes. Each is built in the skb of the packet that caused it.

use ulb_layout::{Address, Endpoint, Flow, Port};

use super::action::TcAction;
use super::context::{Hook, Kind, SkbContext};
use super::fan_out::Label;
use super::proxy_protocol;
use super::skb::{Mark, Skb};
use crate::ethernet::ETHERNET;
use crate::fib::{FibLookup, FibResult};
use crate::ip::checksum::fold;
use crate::ip::{DEFAULT_TTL, IpHeader, MIN_MTU_V6, PROTOCOL_ICMP_V4, PROTOCOL_ICMP_V6, V4, V6};
use crate::maps::{self, HostRef, IcmpClock};
use crate::own_client::own_interface;
use crate::rate;
use crate::verifier::{Done, non_null};

/// The kernel's own defaults: 1,000 errors a second, and 50 at once.
const INTERVAL: u64 = 1_000_000;
const BURST: u64 = 50 * INTERVAL;
/// The ICMP header's length.
const HEADER: u32 = 8;
/// What fits in 576 and in 1,280 bytes (RFC 1812, RFC 4443).
const LONGEST_QUOTE_V4: u32 = 548;
const LONGEST_QUOTE_V6: u32 = 1232;

#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum IcmpError {
    TimeExceeded,
    TooBig,
}

/// Sends an error to the packet's sender. `mtu` is for [`IcmpError::TooBig`]. The error comes from the
/// packet's destination, because that address is sure to pass the sender's `rp_filter`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_send_error(skb: &Skb, ctx: &mut SkbContext, error: IcmpError, mtu: u32) -> TcAction {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return TcAction::Drop };
    let mtu = mtu.saturating_sub(proxy_protocol::length_in(ctx));
    let (clock, type_and_code, mtu) = match (error, ctx.headers.v4) {
        (IcmpError::TimeExceeded, true) => (host.icmp_clock(IcmpClock::TimeExceeded), [11, 0], 0),
        (IcmpError::TimeExceeded, false) => (host.icmp_clock(IcmpClock::TimeExceeded), [3, 0], 0),
        (IcmpError::TooBig, true) => (host.icmp_clock(IcmpClock::TooBig), [3, 4], mtu),
        (IcmpError::TooBig, false) => (host.icmp_clock(IcmpClock::TooBig), [2, 0], mtu.max(MIN_MTU_V6)),
    };
    if ctx.kind != Kind::Udp || !is_unicast(ctx.datagram.source) || !rate::admits(clock, INTERVAL, BURST) {
        return TcAction::Drop;
    }
    (ctx.buffer.words[0], ctx.buffer.words[1]) = (u16::from_le_bytes(type_and_code).into(), mtu.to_be());
    let quote = ctx.length.min(if ctx.headers.v4 { LONGEST_QUOTE_V4 } else { LONGEST_QUOTE_V6 });
    set_addresses(ctx, ctx.datagram.destination, ctx.datagram.source);
    if !skb.load_prefix(ctx.headers.start, ctx.buffer.at::<{ HEADER as usize }>(), quote)
        || !ulb_build_message(skb, ctx, HEADER + quote, DEFAULT_TTL.into())
    {
        return TcAction::Drop;
    }
    let is_for_a_vip =
        maps::frontend(ctx.packet.frontend).is_some_and(|it| it.address == ctx.datagram.source);
    match ctx.hook {
        Hook::UplinkOut => skb.set_mark(Mark::DELIVERED),
        // The packet was a reply that had had its reverse NAT. The error must be translated as a router's is.
        Hook::UplinkIn | Hook::Tunnel if is_for_a_vip => {
            if ctx.packet.backend != 0 && !Label::only(ctx.packet.backend).put_on(skb) {
                return TcAction::Drop;
            }
        }
        _ => return ulb_send_routed(skb, ctx),
    }
    skb.redirect_to_ingress(ctx.ingress)
}

/// Cuts the end off an ICMPv6 error's quote, so that the error fits `mtu`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_shorten_quote(skb: &Skb, ctx: &mut SkbContext, mtu: u32) -> Done {
    let Some(ctx) = non_null(ctx) else { return Done::Done };
    let kept = mtu & !1;
    let cut = ctx.length.saturating_sub(kept);
    if skb.load_prefix(ETHERNET as u32 + kept, ctx.buffer.at::<0>(), cut) && skb.resize(kept) {
        // The checksum covers the length too.
        let lost = ctx.buffer.sum(cut) + u64::from((cut as u16).to_be());
        skb.update_checksum(ctx.headers.transport + 2, lost);
        let ip = ctx.headers.ip::<V6>();
        ip.set_total_length(kept as u16);
        skb.store_header(ETHERNET as u32, ip.ip_bytes());
        ctx.length = kept;
    }
    Done::Done
}

#[inline(always)]
fn is_unicast(address: Address) -> bool {
    if address.is_v4() {
        matches!(address.v4_word() as u8, 1..=126 | 128..=223)
    } else {
        address.0[0] as u8 != 0xff
    }
}

/// Sets the addresses that [`ulb_build_message`] writes.
#[inline(always)]
pub fn set_addresses(ctx: &mut SkbContext, from: Address, to: Address) {
    ctx.packet.flow =
        Flow { source: Endpoint::new(from, Port::NONE), destination: Endpoint::new(to, Port::NONE) };
}

/// Replaces the packet by the ICMP message in the buffer, whose checksum field must be 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_build_message(skb: &Skb, ctx: &mut SkbContext, length: u32, ttl: u32) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let sum = ctx.buffer.sum(length);
    ctx.cancel_checksum_offload(skb)
        && if ctx.headers.v4 {
            write_message::<V4>(skb, ctx, sum, length, ttl as u8)
        } else {
            write_message::<V6>(skb, ctx, sum, length, ttl as u8)
        }
}

#[inline(always)]
fn write_message<const F: usize>(
    skb: &Skb,
    ctx: &mut SkbContext,
    mut sum: u64,
    length: u32,
    ttl: u8,
) -> bool {
    let addresses = [ctx.packet.flow.source.address, ctx.packet.flow.destination.address];
    let protocol = if F == V4 { PROTOCOL_ICMP_V4 } else { PROTOCOL_ICMP_V6 };
    if F == V6 {
        sum += IpHeader::<F>::sum_of(addresses[0]) + IpHeader::<F>::sum_of(addresses[1]);
        sum += u64::from((length as u16).to_be()) + u64::from(u16::from(protocol).to_be());
    }
    ctx.buffer.words[0] |= u32::from(!fold(sum)) << 16;
    let ip = ctx.headers.ip::<F>();
    ip.build(addresses, length as u16, [protocol, ttl, 0], 0);
    skb.set_ether_type(IpHeader::<F>::ETHER_TYPE)
        && skb.resize(IpHeader::<F>::LENGTH as u32 + length)
        && skb.store_header(ETHERNET as u32, ip.ip_bytes())
        && skb.store_prefix((ETHERNET + IpHeader::<F>::LENGTH) as u32, ctx.buffer.at::<0>(), length)
}

/// Sends the packet toward its flow's destination. With no route, it leaves where it came in.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_send_routed(skb: &Skb, ctx: &mut SkbContext) -> TcAction {
    let Some(ctx) = non_null(ctx) else { return TcAction::Drop };
    let Flow { source, destination } = &ctx.packet.flow;
    let mut route = FibLookup::new(source.address, source.port(), destination, ctx.ingress, 1);
    match route.run(skb, destination.address) {
        FibResult::Resolved | FibResult::NoNeighbour => {
            skb.redirect_to_neighbour(route.ifindex(), route.neighbour())
        }
        FibResult::NoRoute if own_interface(&destination.address).is_some() => skb.redirect_to_host(),
        FibResult::TooBig | FibResult::NoRoute => skb.redirect_to_neighbour(ctx.ingress, None),
    }
}
