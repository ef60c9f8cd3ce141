//! The XDP program. It forwards plain UDP packets whose next hop is resolved, and leaves all else to TC.

mod action;
mod client;
mod context;
mod dnat;
mod frame;
mod hand_off;
mod learned_ids;
mod own_ports;
mod proxy_protocol;
mod reply;
mod snat;

use aya_ebpf::programs::XdpContext;
use ulb_decide::{Path, path_to};
use ulb_layout::{Features, Frontend, FrontendFlags};

use self::action::XdpAction;
use self::context::ContextSlot;
use self::frame::{EthernetHeader, Frame};
use crate::ethernet::{ETHER_TYPE_V4, ETHER_TYPE_V6, ETHERNET};
use crate::ip::{End, V4, V6};
use crate::maps::{Entry, HostRef};
use crate::{frontend, pick};

/// # Safety
/// Only a program's entry may call this, with the context that the kernel gave it.
#[inline(always)]
pub unsafe fn run(mut context: XdpContext) -> u32 {
    // SAFETY: by this function's contract.
    let (frame, slot) = unsafe { (Frame::from_context(&mut context), ContextSlot::of_this_cpu()) };
    let action = match frame.bytes::<ETHERNET>(0).map(EthernetHeader::ether_type) {
        Some(ETHER_TYPE_V4) => balance::<V4>(frame, slot),
        Some(ETHER_TYPE_V6) => balance::<V6>(frame, slot),
        _ => XdpAction::LeaveToTc,
    };
    action.code()
}

#[inline(always)]
fn balance<const F: usize>(frame: &mut Frame, mut slot: ContextSlot) -> XdpAction {
    let Some((ethernet, ip)) = frame.headers::<F>(0).filter(|(_, ip)| ip.is_plain_udp()) else {
        return XdpAction::LeaveToTc;
    };
    let Some(host) = HostRef::get() else { return XdpAction::LeaveToTc };
    // A switch floods frames for other hosts here too, and they are not ours to balance.
    if host.uplink(frame.ifindex()).is_none_or(|uplink| !ethernet.is_for(uplink.mac)) {
        return XdpAction::LeaveToTc;
    }

    // From another node: decapsulate it, and deliver it to the pod.
    if hand_off::is_hand_off(host, ip) {
        return hand_off::decap::<F>(frame, host, slot);
    }
    if ip.checksum_may_be_partial() {
        return XdpAction::LeaveToTc;
    }

    // Not for a VIP: it may be an outside server's reply.
    let Some(frontend) = frontend::lookup(host, ip.address(End::Destination), ip.port(End::Destination))
    else {
        return if host.has(Features::OUTSIDE_SERVERS) {
            reply::from_outside_server::<F>(frame, host, slot)
        } else {
            XdpAction::LeaveToTc
        };
    };

    // From a client: find or make its association, and send the packet to that backend.
    let backend = match client::fast_path(frame, host, ip, frontend) {
        Some(backend) => backend,
        None if frontend.has(FrontendFlags::SNAT | FrontendFlags::SNAT_ADDRESS) => {
            let action = if frontend.has(FrontendFlags::SNAT_ADDRESS) {
                reply::to_known_port(frame, host, ip, frontend.id)
            } else {
                snat::fast_path(frame, host, (ethernet, ip), frontend)
            };
            return match action {
                Some(action) => action,
                None => with_snat::<F>(frame, host, frontend, slot),
            };
        }
        None => match client::slow_path::<F>(frame, frontend, &mut slot) {
            Ok(backend) if frontend.has(FrontendFlags::PROXY_PROTOCOL) => {
                return settle(proxy_protocol::forward::<F>(frame, host, frontend.id, backend.id), frontend);
            }
            Ok(backend) => backend,
            Err(action) => return action,
        },
    };
    let action = match path_to(backend.get()) {
        Ok(Path::Outside(hop)) => {
            dnat::to_outside_server(frame, host, (ethernet, ip), frontend, backend, hop)
        }
        Ok(Path::Local(link)) => dnat::to_local_pod(host, ip, frontend, backend, link),
        Ok(Path::HandOff { .. }) => hand_off::encap::<F>(frame, host, frontend.id, backend.id),
        // TC comes to the same result, and counts the drop.
        Err(_) => XdpAction::LeaveToTc,
    };
    settle(action, frontend)
}

/// For any other packet of a balancer with SNAT, in either direction.
#[inline(always)]
fn with_snat<const F: usize>(
    frame: &mut Frame,
    host: HostRef,
    frontend: Entry<Frontend>,
    mut slot: ContextSlot,
) -> XdpAction {
    if frontend.has(FrontendFlags::SNAT_ADDRESS) {
        if let Some((_, ip)) = frame.headers::<F>(0)
            && reply::cache_port(ip, frontend.id)
            && let Some(action) = reply::to_known_port(frame, host, ip, frontend.id)
        {
            return action;
        }
        return reply::to_snat_address::<F>(frame, host, frontend.id, slot);
    }
    match snat::forward_known::<F>(frame, host, frontend.id) {
        XdpAction::LeaveToTc => match client::slow_path::<F>(frame, frontend, &mut slot) {
            Ok(_) => snat::forward::<F>(frame, host, slot),
            Err(action) => action,
        },
        action => action,
    }
}

/// TC picks again for a packet that XDP leaves to it, so the backend must not lose its turn.
#[inline(always)]
fn settle(action: XdpAction, frontend: Entry<Frontend>) -> XdpAction {
    if action == XdpAction::LeaveToTc && frontend.has(FrontendFlags::PER_PACKET) {
        pick::undo_for_packet(frontend.group);
    }
    action
}
