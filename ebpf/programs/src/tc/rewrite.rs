//! Changing one end of a packet's flow, with every checksum kept right.

use aya_ebpf::bindings::__sk_buff;
use ulb_layout::{Address, Endpoint, Port};

use super::Skb;
use super::headers::with_packet;
use super::work::{Kind, Work};
use crate::checksum::{fold, minus};
use crate::opaque::given;
use crate::packet::{End, Packet, UDP, V4};

/// Also takes `hops` off the TTL, and keeps the job's flow in step. Returns whether the kernel let it.
///
/// Each end has its own copy of the code, so that all offsets are constants.
#[inline(always)]
pub fn change_end(skb: Skb, work: &mut Work, end: End, address: Address, port: Port, hops: u32) -> bool {
    let to = Endpoint::new(address, if work.kind == Kind::Piece { Port::NONE } else { port });
    let done = match end {
        End::Source => {
            work.job.flow.source = to;
            ulb_rewrite_source(skb.0, work, hops)
        }
        End::Destination => {
            work.job.flow.destination = to;
            ulb_rewrite_destination(skb.0, work, hops)
        }
    };
    done != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_rewrite_source(skb: *mut __sk_buff, work: &mut Work, hops: u32) -> u32 {
    let (Some(work), skb) = (given(work), Skb(skb)) else { return 0 };
    let to = work.job.flow.source;
    with_packet!(work.headers, |packet| rewrite(skb, work, packet, End::Source, &to, hops as u8)).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_rewrite_destination(skb: *mut __sk_buff, work: &mut Work, hops: u32) -> u32 {
    let (Some(work), skb) = (given(work), Skb(skb)) else { return 0 };
    let to = work.job.flow.destination;
    with_packet!(work.headers, |packet| rewrite(skb, work, packet, End::Destination, &to, hops as u8)).into()
}

#[inline(always)]
fn rewrite<const F: usize>(
    skb: Skb,
    work: &mut Work,
    packet: Packet<F>,
    end: End,
    to: &Endpoint,
    hops: u8,
) -> bool {
    let lost = packet.rewrite_ip(end, to.address, hops);
    skb.store_at(work.headers.start, packet.as_ptr(), Packet::<F>::IP)
        && match work.kind {
            Kind::Udp => {
                skb.rewrite_udp(work.headers.transport, end, [packet.port(end), to.port()], !fold(lost))
            }
            // Only ICMPv6's checksum covers the addresses.
            Kind::Error => rewrite_quote::<F>(skb, work, end.other(), to, if F == V4 { 0 } else { lost }),
            _ => true,
        }
}

#[inline(always)]
fn rewrite_quote<const F: usize>(skb: Skb, work: &mut Work, end: End, to: &Endpoint, lost: u64) -> bool {
    let (before, quoted) = (work.quoted.sum(), work.quoted.packet::<F>());
    quoted.rewrite(end, to.address, to.port(), 0);
    skb.store_at(work.quoted.start, quoted.as_ptr(), Packet::<F>::IP)
        && skb.store_at(work.quoted.transport, quoted.transport(), UDP)
        && skb.mend_checksum(work.headers.transport + 2, lost + before + minus(work.quoted.sum()))
}
