//! Fragments. Each goes its way alone, under the order that was given for the first. One that comes
//! before the first is copied, and comes again after it.

use aya_ebpf::bindings::{__sk_buff, BPF_NOEXIST};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use ulb_layout::{Endpoint, Port};

use super::Skb;
use super::headers::Headers;
use super::skb::Mark;
use super::work::{Action, Buffer, Datagram, Hook, Kind, LARGEST, Order, Work, ulb_sum};
use crate::checksum::fold;
use crate::maps::{self, Host};
use crate::opaque::{given, opaque};
use crate::packet::{ETHERNET, Packet, V4};
use crate::rate::nanoseconds;

/// In nanoseconds. Short, since a busy IPv4 sender soon uses an id again.
const LIFETIME: u64 = 3_000_000_000;
/// Enough for the largest datagram, backwards, at IPv4's customary least MTU of 576.
const PIECE_SLOTS: u32 = 128;
const MOST_PARTS: u32 = 32;

#[map]
static DATAGRAMS: LruHashMap<Datagram, State> = LruHashMap::with_max_entries(4096, 0);
#[map]
static PIECES: Array<Piece> = Array::with_max_entries(PIECE_SLOTS, 0);

#[repr(C)]
#[derive(Clone, Copy)]
struct State {
    order: Order,
    since: u64,
    /// 1 while pieces are held, and there is no order yet.
    waiting: u64,
}

#[repr(C)]
struct Piece {
    datagram: Datagram,
    since: u64,
    length: u32,
    packet: [u8; LARGEST],
}

/// The key is copied, as in [`maps::get`].
#[inline(always)]
fn any_state_of(&datagram: &Datagram) -> Option<&'static State> {
    // SAFETY: at worst the entry was just reused, and a piece follows another datagram's order.
    unsafe { DATAGRAMS.get(datagram) }
}

#[inline(always)]
fn state_of(datagram: &Datagram) -> Option<&'static State> {
    any_state_of(datagram).filter(|state| nanoseconds() - state.since < LIFETIME)
}

/// The map evicts to make room.
#[inline(always)]
fn keep(&datagram: &Datagram, state: &State, flags: u32) -> bool {
    DATAGRAMS.insert(datagram, state, flags.into()).is_ok()
}

/// Whether the datagram may be ulb's, as far as its addresses tell.
#[inline(always)]
fn may_be_ours(datagram: &Datagram) -> bool {
    maps::get(&maps::VIPS, &datagram.destination).is_some()
        || maps::get(&maps::SENDERS, &Endpoint::new(datagram.source, Port::NONE)).is_some()
}

/// Gives a fragment its datagram's order. With none yet it is left alone, since it may be another's.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_recall(skb: *mut __sk_buff, work: &mut Work) -> u32 {
    let Some(work) = given(work) else { return 0 };
    let state = state_of(&work.datagram);
    if let Some(state) = state.filter(|state| state.waiting == 0) {
        work.order = state.order;
        return 0;
    }
    // The host's own fragments are in order.
    let may_wait = work.hook == Hook::HandOff || work.hook != Hook::UplinkOut && may_be_ours(&work.datagram);
    if !may_wait || hold(Skb(skb), work).is_none() || state.is_some() {
        return 0;
    }
    let flags = if any_state_of(&work.datagram).is_some() { 0 } else { BPF_NOEXIST };
    let waiting = State { order: Order::default(), since: nanoseconds(), waiting: 1 };
    // If that fails, another CPU has just seen the first fragment.
    if !keep(&work.datagram, &waiting, flags)
        && let Some(state) = state_of(&work.datagram)
    {
        work.order = state.order;
    }
    0
}

#[inline(always)]
fn hold(skb: Skb, work: &Work) -> Option<()> {
    let slot = Host::get()?.pieces().add(1) as u32 % PIECE_SLOTS;
    // SAFETY: a map's value. If the ring comes round meanwhile, the UDP checksum finds the mix.
    let piece = unsafe { &mut *PIECES.get_ptr_mut(slot)? };
    piece.since = 0;
    skb.load_some(ETHERNET as u32, &mut piece.packet, work.length).then_some(())?;
    (piece.datagram, piece.length, piece.since) = (work.datagram, work.length, nanoseconds());
    Some(())
}

/// Keeps the order of a first fragment. If pieces were waiting for it, it and they come again, and
/// this packet, which carried them there, is used up.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_remember(context: *mut __sk_buff, work: &mut Work) -> u32 {
    let (Some(work), skb) = (given(work), Skb(context)) else { return 0 };
    if work.order.action == Action::LeaveAlone && !may_be_ours(&work.datagram) {
        return 0;
    }
    let were_waiting = state_of(&work.datagram).is_some_and(|state| state.waiting != 0);
    keep_order(work);
    if were_waiting && !matches!(work.order.action, Action::LeaveAlone | Action::Drop | Action::Expire) {
        skb.set_mark(Mark::DECIDED);
        skb.copy_to_ingress(work.entrance);
        for slot in 0..PIECE_SLOTS {
            ulb_replay(context, work, slot);
        }
        work.order.action = Action::Drop;
    }
    0
}

#[inline(always)]
fn keep_order(work: &Work) {
    keep(&work.datagram, &State { order: work.order, since: nanoseconds(), waiting: 0 }, 0);
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_replay(skb: *mut __sk_buff, work: &mut Work, slot: u32) -> u32 {
    let (Some(work), Some(piece), skb) = (given(work), PIECES.get_ptr_mut(slot), Skb(skb)) else { return 0 };
    // SAFETY: a map's value, as in `hold`.
    let piece = unsafe { &mut *piece };
    if piece.datagram == work.datagram && nanoseconds() - piece.since < LIFETIME {
        piece.since = 0;
        if skb.resize(piece.length) && skb.store_some(ETHERNET as u32, &piece.packet, piece.length) {
            skb.copy_to_ingress(work.entrance);
        }
    }
    0
}

/// Cuts an IPv4 packet into fragments that fit, which come again. Returns 0 if that is not allowed.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_split(context: *mut __sk_buff, work: &mut Work, mtu: u32) -> u32 {
    let (Some(work), Some(buffer), skb) = (given(work), Buffer::get(), Skb(context)) else { return 0 };
    let packet = work.headers.packet::<V4>();
    let length = (work.length + ETHERNET as u32).wrapping_sub(work.headers.transport);
    let step = mtu.saturating_sub(Packet::<V4>::IP as u32) & !7;
    let is_allowed = work.headers.v4 && packet.may_be_fragmented() && work.kind != Kind::Error;
    if !is_allowed
        || skb.segment_size() != 0
        || length > step * MOST_PARTS
        || !skb.load_some(work.headers.transport, buffer.at::<0>(), length)
    {
        return 0;
    }
    if !work.headers.is_fragment() && packet.checksum_may_be_unfinished() {
        let checksum = fold(u64::from(!fold(ulb_sum(buffer, length))) + 0xffff);
        buffer.0[1] = buffer.0[1] & 0xffff | u32::from(checksum) << 16;
    }
    if !skb.forget_offloads(work.headers.transport) {
        return 0;
    }
    keep_order(work);
    skb.set_mark(Mark::DECIDED);
    for start in (0..MOST_PARTS).map(|part| opaque(part) * step).take_while(|start| *start < length) {
        ulb_send_part(context, work, start, step.min(length - start), (start + step < length).into());
    }
    1
}

/// Sends `length` bytes of the buffer as a fragment, without the packet's IP options.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_send_part(
    skb: *mut __sk_buff,
    work: &mut Work,
    start: u32,
    length: u32,
    more: u32,
) -> u32 {
    let (Some(work), Some(buffer), skb) = (given(work), Buffer::get(), Skb(skb)) else { return 0 };
    let (header, fragment) = (Packet::<V4>::IP as u32, (work.headers.fragment + start as u16) | more as u16);
    let packet = work.headers.packet::<V4>();
    packet.make_fragment(length as u16, fragment >> 3 | (fragment & Headers::MORE) << 13);
    if skb.resize(header + length)
        && skb.store_at(ETHERNET as u32, packet.as_ptr(), Packet::<V4>::IP)
        && buffer.from(start).is_some_and(|part| skb.store_some(ETHERNET as u32 + header, part, length))
    {
        skb.copy_to_ingress(work.entrance);
    }
    0
}
