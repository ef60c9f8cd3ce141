//! Segmenting a GSO packet, so that its datagrams can be fragmented, or each get a PROXY header. Each pass takes
//! one segment, and injects a clone of the whole packet for the next pass.

use super::context::SkbContext;
use super::fragments;
use super::headers::with_ip_header;
use super::skb::{Mark, Skb};
use crate::ethernet::ETHERNET;
use crate::ip::checksum::fold;
use crate::ip::{UDP, V4};
use crate::verifier::non_null;

/// Puts the next datagram in the buffer, with a partial checksum. Returns its length, or 0 if the kernel failed.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_load_next_segment(skb: &Skb, ctx: &mut SkbContext) -> u32 {
    let Some(ctx) = non_null(ctx) else { return 0 };
    let payloads = ctx.headers.transport + UDP as u32;
    let taken = taken(skb, ctx);
    let left = (ctx.length + ETHERNET as u32).saturating_sub(payloads + taken);
    let size = left.min(skb.gso_size());
    if !skb.load_prefix(payloads + taken, ctx.buffer.at::<UDP>(), size) {
        return 0;
    }
    if size < left && skb.set_label(Mark::DECIDED, taken + size) {
        fragments::track(ctx);
        skb.clone_to_ingress(ctx.ingress);
    }
    let udp_header = with_ip_header!(ctx.headers, |ip| ip.build_segment((size + UDP as u32) as u16));
    (ctx.buffer.words[0], ctx.buffer.words[1]) = (udp_header[0], udp_header[1]);
    size + UDP as u32
}

/// Makes the skb its next datagram, and the context that datagram's. Returns whether the kernel made the changes.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_keep_next_segment(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    // As in the kernel's own segmenting, each datagram gets the next id.
    if ctx.headers.v4 {
        ctx.headers.ip::<V4>().advance_id(taken(skb, ctx).checked_div(skb.gso_size()).unwrap_or(0) as i16);
    }
    let (datagram, udp) = (ulb_load_next_segment(skb, ctx), ctx.headers.transport);
    skb.set_mark(Mark::NONE);
    // GRO may leave a packet whose checksum no card will complete. This much turns a partial one into the whole.
    let completion = fold(ctx.buffer.sum(datagram) + u64::from(ctx.buffer.words[1] >> 16));
    let length = udp - ETHERNET as u32 + datagram;
    let growth = length.wrapping_sub(core::mem::replace(&mut ctx.length, length)) as i16;
    skb.resize(length)
        && with_ip_header!(ctx.headers, |ip| {
            ip.grow(growth);
            skb.store_header(ctx.headers.start, ip.ip_bytes())
        })
        && skb.store_prefix(udp, ctx.buffer.at::<0>(), datagram)
        && skb.add_to_udp_checksum(udp, 0, completion)
}

/// How many bytes earlier passes have taken, which a clone's label says.
#[inline(always)]
fn taken(skb: &Skb, ctx: &SkbContext) -> u32 {
    if ctx.mark == Mark::DECIDED { skb.label().unwrap_or(0) } else { 0 }
}
