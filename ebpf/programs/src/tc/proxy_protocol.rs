//! The PROXY header: putting it into a client's datagram, and taking it out of an ICMP error's quote.
//!
//! The node that chooses the backend adds the header, so a hand-off for delivery has it already.

use ulb_layout::{FrontendFlags, proxy_protocol};

use super::context::{Kind, SkbContext};
use super::skb::Skb;
use crate::ethernet::ETHERNET;
use crate::ip::checksum::{self, fold, minus};
use crate::ip::{IpHeader, MIN_MTU_V6, UDP, V4, V6};
use crate::maps;
use crate::verifier::non_null;

const LONGEST_PACKET: u32 = u16::MAX as u32;

#[repr(u32)]
pub enum Insertion {
    Done,
    /// The datagram's length would not fit its field. No lower MTU would help.
    TooLong,
    Failed,
}

/// The length of the header that the packet has had since before it came to this node, or 0.
#[inline(always)]
pub fn length_in(ctx: &SkbContext) -> u32 {
    let has_header = ctx.forwarding.has_proxy_header
        && maps::frontend(ctx.packet.frontend).is_some_and(|it| it.has(FrontendFlags::PROXY_PROTOCOL));
    if has_header { proxy_protocol::length(ctx.headers.v4) } else { 0 }
}

/// Adds the header to a whole datagram or a first fragment, or moves a later fragment to make room for it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_add_proxy_header(skb: &Skb, ctx: &mut SkbContext) -> Insertion {
    let Some(ctx) = non_null(ctx) else { return Insertion::Failed };
    if ctx.headers.v4 { add::<V4>(skb, ctx) } else { add::<V6>(skb, ctx) }
}

#[inline(always)]
fn add<const F: usize>(skb: &Skb, ctx: &mut SkbContext) -> Insertion {
    let is_later = ctx.kind == Kind::LaterFragment;
    // IPv6's length leaves out its own header.
    let headers = if F == V4 { ctx.headers_length() } else { UDP as u32 };
    let length =
        if is_later { ctx.headers.fragment.into() } else { headers + ctx.headers.ip::<F>().payload_length() };
    if length + IpHeader::<F>::PROXY as u32 > LONGEST_PACKET {
        return Insertion::TooLong;
    }
    let is_done = if is_later { move_fragment::<F>(skb, ctx) } else { insert::<F>(skb, ctx) };
    if is_done { Insertion::Done } else { Insertion::Failed }
}

#[inline(always)]
fn move_fragment<const F: usize>(skb: &Skb, ctx: &SkbContext) -> bool {
    let length = IpHeader::<F>::PROXY;
    if F == V6 {
        // The fragment header ends with the offset and the id.
        return skb.store(ctx.headers.data - 6, &(ctx.headers.fragment + length as u16).to_be());
    }
    let ip = ctx.headers.ip::<F>();
    ip.advance_fragment_offset(length as i16);
    skb.store_header(ctx.headers.start, ip.ip_bytes())
}

/// The payload moves, and not the headers, because the kernel has noted where an offloaded checksum lies.
#[inline(always)]
fn insert<const F: usize>(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let (length, udp) = (IpHeader::<F>::PROXY as u32, ctx.headers.transport);
    let payload = ctx.length.wrapping_sub(ctx.headers_length());
    let Some(room) = ctx.buffer.at_offset(length) else { return false };
    if payload != 0 && !skb.load_prefix(udp + UDP as u32, room, payload) {
        return false;
    }
    let ip = ctx.headers.ip::<F>();
    let header = proxy_protocol::header(F == V4, &ip.flow());
    for (index, word) in header.into_iter().take(length as usize / 8).enumerate() {
        (ctx.buffer.words[2 * index], ctx.buffer.words[2 * index + 1]) = (word as u32, (word >> 32) as u32);
    }
    ip.grow(length as i16);
    let longer = !fold(ip.grow_udp(length as i16));
    let gained = fold(checksum::sum(&header) + u64::from(longer));
    ctx.length += length;
    skb.resize(ctx.length)
        && skb.store_header(ctx.headers.start, ip.ip_bytes())
        && skb.store_header(udp + 4, &ip.transport_bytes()[4..6])
        && skb.store_prefix(udp + UDP as u32, ctx.buffer.at::<0>(), length + payload)
        && skb.add_to_udp_checksum(udp, longer, gained)
}

/// Makes an ICMP error about a datagram with the header into one about the datagram that the client sent.
/// Returns whether the kernel made the changes.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_hide_proxy_header(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    if ctx.headers.v4 { hide::<V4>(skb, ctx) } else { hide::<V6>(skb, ctx) }
}

#[inline(always)]
fn hide<const F: usize>(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let mut detail = 0_u32;
    if !skb.load(ctx.headers.transport + 4, &mut detail)
        || ctx.headers.is_too_big() && !lower_mtu::<F>(skb, ctx, detail)
    {
        return false;
    }
    // An error with extensions (RFC 4884) gives its quote's length, and they must stay where they are.
    let has_extensions = detail.to_le_bytes()[usize::from(F == V4)] != 0;
    let quoted = (ETHERNET as u32 + ctx.length).saturating_sub(ctx.quoted.transport + UDP as u32);
    has_extensions || quoted < IpHeader::<F>::PROXY as u32 || cut_from_quote::<F>(skb, ctx, quoted)
}

/// `detail` is the second word of a "too big" error.
#[inline(always)]
fn lower_mtu<const F: usize>(skb: &Skb, ctx: &SkbContext, detail: u32) -> bool {
    let old = (detail >> 16) as u16;
    let mtu = u16::from_be(old).saturating_sub(IpHeader::<F>::PROXY as u16);
    let new = if F == V4 { mtu } else { mtu.max(MIN_MTU_V6 as u16) }.to_be();
    skb.store(ctx.headers.transport + 6, &new)
        && skb.update_checksum(ctx.headers.transport + 2, u64::from(old) + u64::from(!new))
}

/// `quoted` is how much of the payload the quote has.
#[inline(always)]
fn cut_from_quote<const F: usize>(skb: &Skb, ctx: &mut SkbContext, quoted: u32) -> bool {
    let (length, payload) = (IpHeader::<F>::PROXY as u32, ctx.quoted.transport + UDP as u32);
    if !skb.load_prefix(payload, ctx.buffer.at::<0>(), quoted) {
        return false;
    }
    let sum = ctx.buffer.words[..length as usize / 4].iter().map(|word| u64::from(*word)).sum();
    let (before, ip, inner) = (ctx.quoted.sum(), ctx.headers.ip::<F>(), ctx.quoted.ip::<F>());
    inner.exclude_proxy_header(sum);
    ip.grow(-(length as i16));
    // ICMPv6's checksum covers the length too.
    let shorter = if F == V4 { 0 } else { u64::from((length as u16).to_be()) };
    let lost = sum + shorter + before + minus(ctx.quoted.sum());
    ctx.length -= length;
    let Some(rest) = ctx.buffer.at_offset(length) else { return false };
    skb.resize(ctx.length)
        && (quoted == length || skb.store_prefix(payload, rest, quoted - length))
        && skb.store_header(ctx.headers.start, ip.ip_bytes())
        && skb.store_header(ctx.quoted.start, inner.ip_bytes())
        && skb.store_header(ctx.quoted.transport, inner.transport_bytes())
        && skb.update_checksum(ctx.headers.transport + 2, lost)
}
