//! Reverse NAT of an outside server's reply. A pod's reply meets TC instead, on the pod's interface.

use ulb_decide::{PacketContext, Verdict};
use ulb_layout::snat::PortKey;
use ulb_layout::{BackendId, Decision, Endpoint, Frontend, FrontendFlags, FrontendId};

use super::action::XdpAction;
use super::context::ContextSlot;
use super::frame::{EthernetHeader, Frame};
use crate::fib::{FibLookup, FibResult};
use crate::ip::{End, IpHeader};
use crate::maps::{self, Entry, HostRef, counters};
use crate::reply::{self, Origin};
use crate::table::Associations;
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

/// The common case of [`to_snat_address`], without a context: a well-formed reply from the port that the client used
/// last, whose association lies in the table's main part. `None` for any other.
#[inline(never)]
pub fn to_known_port<const F: usize>(frame: &Frame, host: HostRef, address: FrontendId) -> Option<XdpAction> {
    let (headers @ (_, ip), address) = (frame.headers::<F>(0)?, maps::frontend(address)?);
    if address.has(FrontendFlags::NOT_INGRESS)
        || host.trace_mask().wants(Decision::Replied.code())
        || !ip.check_plain_udp(frame.linear_length_from(ip)).is_empty()
    {
        return None;
    }
    let port = PortKey { server: ip.address(End::Source), mapped: ip.endpoint(End::Destination) };
    let key = snat::cache::client::<F>(&port, address.id)?;
    let (_, association) = Associations::<F>::find_in_main_part(host, &key)?;
    let frontend = maps::frontend(association.frontend()).filter(|it| it.group == address.group)?;
    let backend = maps::backend_of(frontend.group, association.backend())
        .filter(|it| it.address == port.server && it.answers_from(&frontend, ip.port(End::Source)))?;
    let (client, client_port) = key.client();
    let client = Endpoint::new(client, client_port);
    let action = send::<F, true>(frame, host, headers, frontend, (&client, backend.id));
    if action != XdpAction::LeaveToTc {
        ip.rewrite(End::Destination, client.address, client.port(), 0);
    }
    Some(action)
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
    let (Some(headers), Some(frontend)) = (frame.headers::<F>(0), maps::frontend(packet.frontend)) else {
        return XdpAction::LeaveToTc;
    };
    let action = send::<F, false>(frame, host, headers, frontend, (&packet.flow.destination, packet.backend));
    if action != XdpAction::LeaveToTc {
        observe::trace_packet(host, Decision::Replied, packet);
    }
    action
}

/// Gives the reply the frontend's address and port, and routes it toward the client.
#[inline(always)]
fn send<const F: usize, const IS_FAST_PATH: bool>(
    frame: &Frame,
    host: HostRef,
    (ethernet, ip): (EthernetHeader, IpHeader<F>),
    frontend: Entry<Frontend>,
    (client, backend): (&Endpoint, BackendId),
) -> XdpAction {
    // The reply may have to leave from another node, and only TC hands replies off.
    if frontend.has(FrontendFlags::VIA_INGRESS) {
        return XdpAction::LeaveToTc;
    }
    let port = frontend.port_for(ip.port(End::Source));
    let mut route = FibLookup::new(frontend.address, port, client, frame.ifindex(), ip.total_length());
    let result = if IS_FAST_PATH {
        route.run_hastily(frame, client.address, host)
    } else {
        route.run(frame, client.address)
    };
    if result != FibResult::Resolved
        || !frame.can_leave_by(host, route.ifindex())
        || host.is_time_to_confirm(&route.macs())
    {
        return XdpAction::LeaveToTc;
    }
    counters::count_packets(Decision::Replied, backend, 1, ip.total_length());
    ip.rewrite(End::Source, frontend.address, port, 1);
    ethernet.set_macs(&route.macs());
    frame.leave_by(route.ifindex())
}
