//! Answering ARP requests and neighbour solicitations for the VIPs that this host announces.

use core::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use ulb_layout::{Address, Mac, Vip};

use super::action::TcAction;
use super::buffer::Buffer;
use super::context::{Hook, SkbContext, SkbContextSlot};
use super::icmp;
use super::skb::Skb;
use crate::ethernet::{ETHER_TYPE_ARP, ETHERNET, swap_macs};
use crate::ip::V6;
use crate::maps::{self, HostRef};
use crate::verifier::{opaque, to_words};

/// Ethernet and IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: u16 = 1_u16.to_be();
const ARP_REPLY: u16 = 2_u16.to_be();

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u32 = 0x40;
const OVERRIDE: u32 = 0x20;
/// ff02::1, and its MAC address.
const ALL_NODES: (Address, u64) = (Address([0x02ff, 1 << 56]), 0x0100_0000_3333);
/// The option's type, and its length in units of eight bytes.
const TARGET_MAC_OPTION: u32 = u16::from_le_bytes([2, 1]) as u32;
/// The hop limit that shows that no router has passed the message on (RFC 4861).
const ON_LINK: u8 = 255;

#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ArpFrame {
    to: Mac,
    from: Mac,
    ether_type: u16,
    format: [u8; 6],
    operation: u16,
    sender_mac: Mac,
    sender: u32,
    target_mac: Mac,
    target: u32,
}

#[inline(always)]
pub fn is_announcing(host: HostRef, vip: &Vip) -> bool {
    vip.is_announced() && vip.yielded_at != host.tick()
}

/// This host's MAC address on the packet's interface, if it announces `address` there.
#[inline(always)]
fn announcing_mac(skb: &Skb, host: HostRef, address: &Address) -> Option<u64> {
    let vip = maps::vip(address).filter(|vip| is_announcing(host, vip))?;
    host.uplink(skb.ifindex())
        .filter(|_| vip.ifindex == skb.ifindex() || vip.ifindex == 0 || host.uplink(vip.ifindex).is_none())
        .map(|uplink| uplink.mac)
}

/// The host with this MAC address says that it has `address`. If that is another host, this one falls
/// silent until its agent next moves the tick.
#[inline(always)]
fn yield_to(skb: &Skb, host: HostRef, address: &Address, mac: u64) {
    if announcing_mac(skb, host, address).is_some_and(|own| own != mac) {
        maps::set_yielded_at(address, host.tick());
    }
}

/// Six bytes as a number, since comparing arrays would become a loop.
#[inline(always)]
fn number(bytes: &[u8; 6]) -> u64 {
    u64::from_le_bytes(core::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
}

/// The request goes on to the kernel too, which learns from it if the sender's MAC address has changed.
#[inline(always)]
pub fn handle_arp(skb: &Skb, host: HostRef, buffer: &mut Buffer) -> TcAction {
    let Some(request) = answer_arp(skb, host, buffer) else { return TcAction::Next };
    skb.clone_arp_to_egress(skb.ifindex());
    TcAction::Next.or_drop(skb.store_unsummed(0, request))
}

/// Turns a request for a VIP that this host announces into its reply, and returns the request.
#[inline(always)]
fn answer_arp<'a>(skb: &Skb, host: HostRef, buffer: &'a mut Buffer) -> Option<&'a ArpFrame> {
    // The frames are not on the stack, which takes only aligned access.
    let bytes = &mut buffer.at::<0>()[..size_of::<[ArpFrame; 2]>()];
    let [request, reply] = bytemuck::try_from_bytes_mut::<[ArpFrame; 2]>(bytes).ok()?;
    if !skb.load(0, request) || number(&request.format) != number(&ARP_FORMAT) {
        return None;
    }
    let is_gratuitous = { request.sender } == { request.target };
    if request.operation != ARP_REQUEST || is_gratuitous {
        // An answer to the agent's probe has no target. No other host hears it, so it moves no address.
        if request.target != 0 {
            yield_to(skb, host, &Address::from_v4_word(request.sender), number(&request.sender_mac));
        }
        return None;
    }
    let own = announcing_mac(skb, host, &Address::from_v4_word(request.target))?;
    let [own @ .., _, _] = own.to_le_bytes();
    (reply.to, reply.from, reply.ether_type) = (request.sender_mac, own, ETHER_TYPE_ARP);
    (reply.format, reply.operation) = (ARP_FORMAT, ARP_REPLY);
    (reply.sender_mac, reply.sender) = (own, request.target);
    (reply.target_mac, reply.target) = (request.sender_mac, request.sender);
    skb.store_unsummed(0, reply).then_some(request)
}

/// No other host answers this one's own request for a VIP that it announces. Without an answer, its packets
/// for the VIP would never reach the egress hook.
#[inline(always)]
pub fn answer_own_arp(skb: &Skb, host: HostRef, slot: SkbContextSlot) -> TcAction {
    let mut operation = 0_u16;
    if skb.is_agents()
        || !skb.load(offset_of!(ArpFrame, operation) as u32, &mut operation)
        || operation != ARP_REQUEST
    {
        return TcAction::Next;
    }
    match slot.take().and_then(|ctx| answer_arp(skb, host, &mut ctx.buffer)) {
        Some(_) => skb.redirect_to_ingress(skb.ifindex()),
        None => TcAction::Next,
    }
}

/// On egress, this answers the host's own solicitation, as [`answer_own_arp`] does.
#[inline(never)]
pub fn handle_ndp(skb: &Skb, host: HostRef, ctx: &mut SkbContext) -> TcAction {
    let [kind @ (SOLICITATION | ADVERTISEMENT), 0] = ctx.headers.type_and_code() else {
        return TcAction::Next;
    };
    let length = (ctx.length + ETHERNET as u32).wrapping_sub(ctx.headers.transport);
    let is_valid = !ctx.headers.is_fragment() && ctx.headers.ip::<V6>().ttl() == ON_LINK && length >= 24;
    let Some(macs) = skb.macs(0).filter(|_| is_valid) else { return TcAction::Next };
    let mut target = Address::default();
    if !skb.load(ctx.headers.transport + 8, &mut target) {
        return TcAction::Next;
    }
    let sender = u64::from(opaque(macs[1]) >> 16) | u64::from(opaque(macs[2])) << 16;
    let is_own = ctx.hook == Hook::UplinkOut;
    if is_own && (kind == ADVERTISEMENT || skb.is_agents()) {
        return TcAction::Next;
    }
    if kind == ADVERTISEMENT {
        // As in ARP, the answer to a probe comes to this host alone.
        if !skb.is_for_this_host() {
            yield_to(skb, host, &target, sender);
        }
        return TcAction::Next;
    }

    let Some(own) = announcing_mac(skb, host, &target) else { return TcAction::Next };
    // Duplicate address detection has no source, and its answer goes to all (RFC 4861, section 7.2.4).
    let ((to, to_mac), flags) = match ctx.datagram.source {
        Address([0, 0]) => (ALL_NODES, OVERRIDE),
        source => ((source, sender), SOLICITED | OVERRIDE),
    };
    let [a, b, c, d] = to_words(target.0);
    let option = [TARGET_MAC_OPTION | (own as u32) << 16, (own >> 16) as u32];
    let message = [ADVERTISEMENT.into(), flags, a, b, c, d, option[0], option[1]];
    ctx.buffer.words[..message.len()].copy_from_slice(&message);
    icmp::set_addresses(ctx, target, to);
    // The solicitation may have gone to a multicast MAC address, so its own pair can't just be swapped.
    let macs = swap_macs([own as u32, (own >> 32) as u32 | (to_mac as u32) << 16, (to_mac >> 16) as u32]);
    let is_built =
        icmp::ulb_build_message(skb, ctx, size_of_val(&message) as u32, ON_LINK.into()) && skb.set_macs(macs);
    if is_own { skb.redirect_to_ingress(skb.ifindex()) } else { skb.redirect(skb.ifindex()) }
        .or_drop(is_built)
}
