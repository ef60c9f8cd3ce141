//! The XDP program. A packet that it can't send it passes on unchanged and uncounted, for TC.

mod frame;
mod hand_off;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use ulb_layout::{Backend, Decision, DropReason, Frontend};

use self::frame::Ethernet;
pub use self::frame::Frame;
use crate::client::{self, Refusal};
use crate::maps::{Entry, Host};
use crate::packet::{ETHER_TYPE_V4, ETHER_TYPE_V6, ETHERNET, End, Packet, V4, V6};
use crate::reply::{self, Fate};
use crate::route::{Route, Way};
use crate::{frontend, observe};

#[inline(always)]
pub fn uplink(frame: Frame) -> u32 {
    let action = match frame.bytes::<ETHERNET>(0).map(Ethernet::ether_type) {
        Some(ETHER_TYPE_V4) => balance::<V4>(frame),
        Some(ETHER_TYPE_V6) => balance::<V6>(frame),
        _ => None,
    };
    action.unwrap_or(XDP_PASS)
}

#[inline(always)]
fn balance<const F: usize>(frame: Frame) -> Option<u32> {
    let (ethernet, packet) = frame.headers::<F>(0).filter(|(_, packet)| packet.is_plain_udp())?;
    let host = Host::get()?;
    // A switch floods frames for other hosts here too, and they are not ours to balance.
    if !ethernet.is_for(host.uplink(frame.ifindex())?.mac) {
        return None;
    }
    if hand_off::is_one(host, packet) {
        return Some(hand_off::receive::<F>(frame, host));
    }
    if packet.checksum_may_be_unfinished() {
        return None;
    }
    let Some(frontend) = frontend::at(host, packet, End::Destination) else {
        return Some(from_outside_server::<F>(frame, host));
    };
    let backend = match client::steer(host, packet, frontend, frame.received(packet)) {
        Ok(backend) => backend,
        Err(Refusal::NotOurs) => return None,
        Err(Refusal::Drop(reason)) => return Some(drop(packet, reason, frontend.id, 0)),
    };
    Some(match backend.path {
        Backend::OUTSIDE => to_outside_server(frame, host, (ethernet, packet), frontend, backend),
        Backend::LOCAL => deliver(host, packet, frontend, backend, true),
        _ => hand_off::send::<F>(frame, host, frontend.id, backend.id),
    })
}

#[inline(always)]
fn to_outside_server<const F: usize>(
    frame: Frame,
    host: Host,
    (ethernet, packet): (Ethernet, Packet<F>),
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
) -> u32 {
    if packet.length() > backend.hop.xdp_limit.into() || !frame.can_leave_by(host, backend.hop.ifindex) {
        return XDP_PASS;
    }
    let port = match client::prepare_delivery(host, packet, frontend, backend) {
        Ok(port) => port,
        Err(reason) => return drop(packet, reason, frontend.id, backend.id),
    };
    observe::carried(host, packet, Decision::Forwarded, frontend.id, backend.id);
    packet.rewrite(End::Destination, backend.address, port, 1);
    ethernet.set_macs(&backend.hop.macs);
    frame.leave_by(backend.hop.ifindex)
}

/// Through the kernel's stack, which takes the hop off the TTL.
#[inline(always)]
fn deliver<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
    first_seen: bool,
) -> u32 {
    let port = match client::prepare_delivery(host, packet, frontend, backend) {
        Ok(port) => port,
        Err(reason) => return drop(packet, reason, frontend.id, backend.id),
    };
    observe::delivered(host, packet, frontend.id, backend.id, first_seen);
    packet.rewrite(End::Destination, backend.address, port, 0);
    XDP_PASS
}

#[inline(never)]
fn from_outside_server<const F: usize>(frame: Frame, host: Host) -> u32 {
    let Some((ethernet, packet)) = frame.headers::<F>(0) else { return XDP_PASS };
    match reply::fate(host, packet, Backend::OUTSIDE, frame.received(packet)) {
        Fate::LeftAlone => {
            observe::trace(host, packet, Decision::Untouched, 0, 0);
            XDP_PASS
        }
        Fate::Dropped => XDP_DROP,
        Fate::Rewritten(frontend, backend) if packet.is_expired() => {
            drop(packet, DropReason::Expired, frontend.id, backend.id)
        }
        Fate::Rewritten(frontend, backend) => {
            let mut route = Route::to_client(packet, &frontend, frame.ifindex(), packet.length());
            if route.resolve(frame.context(), packet) != Way::Ready
                || !frame.can_leave_by(host, route.ifindex)
            {
                return XDP_PASS;
            }
            observe::carried(host, packet, Decision::Replied, frontend.id, backend.id);
            packet.rewrite(End::Source, frontend.address, frontend.port, 1);
            ethernet.set_macs(&route.macs());
            frame.leave_by(route.ifindex)
        }
    }
}

#[inline(always)]
fn drop<const F: usize>(packet: Packet<F>, reason: DropReason, frontend: u16, backend: u16) -> u32 {
    observe::dropped(packet, reason, frontend, backend);
    XDP_DROP
}
