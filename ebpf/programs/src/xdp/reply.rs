//! Reverse NAT of an outside server's reply. A pod's reply meets TC instead, on the pod's interface.

use ulb_decide::{PacketContext, Verdict};
use ulb_layout::{Decision, FrontendFlags, FrontendId};

use super::action::XdpAction;
use super::context::ContextSlot;
use super::frame::Frame;
use crate::fib::{FibLookup, FibResult};
use crate::ip::End;
use crate::maps::{self, HostRef, counters};
use crate::reply::{self, Origin};
use crate::{observe, snat};

#[inline(never)]
pub fn from_outside_server<const F: usize>(frame: &Frame, host: HostRef, mut slot: ContextSlot) -> XdpAction {
    let (Some((_, ip)), Some(packet)) = (frame.headers::<F>(0), slot.get()) else {
        return XdpAction::LeaveToTc;
    };
    frame.describe(ip, 0, packet);
    match reply::decide(packet, Origin::Uplink, frame.ifindex()) {
        Verdict::Forward => reverse_nat::<F>(frame, host, packet),
        Verdict::Drop => XdpAction::Drop,
        _ => XdpAction::LeaveToTc,
    }
}

#[inline(never)]
pub fn to_snat_address<const F: usize>(
    frame: &Frame,
    host: HostRef,
    address: FrontendId,
    mut slot: ContextSlot,
) -> XdpAction {
    let (Some((_, ip)), Some(packet)) = (frame.headers::<F>(0), slot.get()) else {
        return XdpAction::LeaveToTc;
    };
    frame.describe(ip, 0, packet);
    packet.frontend = address;
    let action = match snat::decide_on_reply(packet) {
        Verdict::Forward => reverse_nat::<F>(frame, host, packet),
        Verdict::Drop => return XdpAction::Drop,
        _ => return XdpAction::LeaveToTc,
    };
    if action != XdpAction::LeaveToTc {
        ip.rewrite(End::Destination, packet.flow.destination.address, packet.flow.destination.port(), 0);
    }
    action
}

#[inline(never)]
fn reverse_nat<const F: usize>(frame: &Frame, host: HostRef, packet: &mut PacketContext) -> XdpAction {
    let (Some((ethernet, ip)), Some(frontend)) = (frame.headers::<F>(0), maps::frontend(packet.frontend))
    else {
        return XdpAction::LeaveToTc;
    };
    // The reply may have to leave from another node, and only TC hands replies off.
    if frontend.has(FrontendFlags::VIA_INGRESS) {
        return XdpAction::LeaveToTc;
    }
    let (client, port) = (&packet.flow.destination, frontend.port_for(packet.flow.source.port()));
    let mut route = FibLookup::new(frontend.address, port, client, frame.ifindex(), ip.total_length());
    if route.run(frame, client.address) != FibResult::Resolved
        || !frame.can_leave_by(host, route.ifindex())
        || host.is_time_to_confirm(&route.macs())
    {
        return XdpAction::LeaveToTc;
    }
    counters::count_packets(Decision::Replied, packet.backend, 1, ip.total_length());
    observe::trace_packet(host, Decision::Replied, packet);
    ip.rewrite(End::Source, frontend.address, port, 1);
    ethernet.set_macs(&route.macs());
    frame.leave_by(route.ifindex())
}
