//! Reverse NAT of an outside server's reply. A pod's reply meets TC instead, on the pod's interface.

use ulb_decide::{PacketContext, Verdict};
use ulb_layout::snat::PortKey;
use ulb_layout::{BackendId, Decision, Endpoint, Frontend, FrontendFlags, FrontendId};

use super::action::XdpAction;
use super::context::ContextSlot;
use super::frame::{EthernetHeader, Frame};
use crate::fib::Departure;
use crate::ip::{End, IpHeader};
use crate::maps::{self, Entry, HostRef, counters};
use crate::reply::{self, Origin};
use crate::snat::cache::HolderLine;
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
/// last, to a port that is in the cache. `None` for any other.
#[inline(always)]
pub fn to_known_port<const F: usize>(
    frame: &Frame,
    host: HostRef,
    ip: IpHeader<F>,
    address: FrontendId,
) -> Option<XdpAction> {
    // The call and the checks then overlap the wait for the line.
    to_holder_in::<F>(frame, host, snat::cache::line_of_port(&port_key(ip))?, address)
}

#[inline(never)]
fn to_holder_in<const F: usize>(
    frame: &Frame,
    host: HostRef,
    line: HolderLine<F>,
    address: FrontendId,
) -> Option<XdpAction> {
    let (headers @ (_, ip), address) = (frame.headers::<F>(0)?, maps::frontend(address)?);
    if address.has(FrontendFlags::NOT_INGRESS)
        || host.trace_mask().wants(Decision::Replied.code())
        || !ip.check_plain_udp(frame.linear_length_from(ip)).is_empty()
    {
        return None;
    }
    let port = port_key(ip);
    let (key, association) = snat::cache::association(line, &port, address.id)?;
    let frontend = maps::frontend(association.frontend()).filter(|it| it.group == address.group)?;
    let backend = maps::backend_of(frontend.group, association.backend())
        .filter(|it| it.address == port.server && it.answers_from(&frontend, ip.port(End::Source)))?;
    let (client, client_port) = key.client();
    let rewrite = |departure: &Departure| ip.rewrite_both(&departure.from, &departure.to, 1);
    Some(send(frame, host, headers, (frontend, Endpoint::new(client, client_port), backend.id), rewrite))
}

/// Returns whether it has put the reply's port into the cache.
#[inline(never)]
pub fn cache_port<const F: usize>(ip: IpHeader<F>, address: FrontendId) -> bool {
    snat::cache::fetch_association::<F>(&port_key(ip), address).is_some()
}

#[inline(always)]
fn port_key<const F: usize>(ip: IpHeader<F>) -> PortKey {
    PortKey { server: ip.address(End::Source), mapped: ip.endpoint(End::Destination) }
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
    let (Some(headers @ (_, ip)), Some(frontend)) = (frame.headers::<F>(0), maps::frontend(packet.frontend))
    else {
        return XdpAction::LeaveToTc;
    };
    let rewrite = |Departure { from, .. }: &Departure| ip.rewrite(End::Source, from.address, from.port(), 1);
    let action = send(frame, host, headers, (frontend, packet.flow.destination, packet.backend), rewrite);
    if action != XdpAction::LeaveToTc {
        observe::trace_packet(host, Decision::Replied, packet);
    }
    action
}

/// Routes the reply from the frontend to the client, and lets `rewrite` make it so. If it is left to TC, it is unchanged.
#[inline(always)]
fn send<const F: usize>(
    frame: &Frame,
    host: HostRef,
    (ethernet, ip): (EthernetHeader, IpHeader<F>),
    (frontend, client, backend): (Entry<Frontend>, Endpoint, BackendId),
    rewrite: impl FnOnce(&Departure),
) -> XdpAction {
    // The reply may have to leave from another node, and only TC hands replies off.
    if frontend.has(FrontendFlags::VIA_INGRESS) {
        return XdpAction::LeaveToTc;
    }
    let from = Endpoint::new(frontend.address, frontend.port_for(ip.port(End::Source)));
    let departure = Departure { from, to: client, ifindex: frame.ifindex(), length: ip.total_length() };
    let Some(exit) = departure.exit(frame, host) else { return XdpAction::LeaveToTc };
    if !frame.can_leave_by(host, exit.ifindex) || host.is_time_to_confirm(&exit.macs) {
        return XdpAction::LeaveToTc;
    }
    ethernet.set_macs(&exit.macs);
    rewrite(&departure);
    counters::count_packets(Decision::Replied, backend, 1, ip.total_length());
    frame.leave_by(exit.ifindex)
}
