//! Encapsulating and decapsulating hand-offs. `O` is the outer packet's family, and `F` the client's.

use ulb_decide::Path;
use ulb_layout::hand_off::{OVERHEAD_V6, Purpose, VXLAN_FLAGS, VXLAN_HEADER};
use ulb_layout::{Address, BackendId, DropReason, Endpoint, FrontendId, Hop, Location, Port};

use super::action::XdpAction;
use super::context::ContextSlot;
use super::dnat;
use super::frame::{EthernetHeader, Frame};
use crate::ethernet::{ETHER_TYPE_V4, ETHER_TYPE_V6, ETHERNET};
use crate::hand_off::{Acceptance, TunnelHeader, ulb_accept_hand_off};
use crate::helpers::random;
use crate::ip::{End, IpHeader, V4, V6};
use crate::maps::{self, Entry, HostRef, counters};
use crate::{fib, observe, own_client};

/// What encapsulation adds, which is also where the inner frame starts.
const fn overhead<const O: usize>() -> usize {
    ETHERNET + IpHeader::<O>::WITH_UDP + VXLAN_HEADER
}

const _: () = assert!(overhead::<V6>() == OVERHEAD_V6 as usize);

#[inline(always)]
fn own_address<const O: usize>(host: HostRef) -> Address {
    if O == V4 { host.hand_off().address_v4 } else { host.hand_off().address_v6 }
}

#[inline(always)]
pub fn is_hand_off<const O: usize>(host: HostRef, outer: IpHeader<O>) -> bool {
    outer.port(End::Destination) == host.hand_off().port
        && outer.address(End::Destination) == own_address::<O>(host)
}

/// Sends a client's packet to the backend's node.
#[inline(never)]
pub fn encap<const F: usize>(
    frame: &mut Frame,
    host: HostRef,
    frontend: FrontendId,
    backend: BackendId,
) -> XdpAction {
    let (Some((_, ip)), Some(frontend), Some(backend)) =
        (frame.headers::<F>(0), Entry::at(&maps::FRONTENDS, frontend), maps::backend(backend))
    else {
        return XdpAction::LeaveToTc;
    };
    let Location::Remote { node, next_hop: hop } = backend.get().location() else {
        return XdpAction::LeaveToTc;
    };
    let over_v4 = node.is_v4();
    let overhead = if over_v4 { overhead::<V4>() } else { overhead::<V6>() } as u32;
    let outer_length = ip.total_length() + overhead;
    if !hop.is_ready_for(outer_length)
        || !frame.can_leave_by(host, hop.ifindex())
        || !over_v4 && outer_length > fib::path_mtu(frame, host, node, hop.ifindex(), outer_length)
    {
        return XdpAction::LeaveToTc;
    }
    let header = TunnelHeader::signed(Purpose::Deliver, &frontend, &backend, &mut ip.flow());
    if over_v4 {
        push_headers::<V4, F>(frame, host, &header, [frontend.id, backend.id], node, hop)
    } else {
        push_headers::<V6, F>(frame, host, &header, [frontend.id, backend.id], node, hop)
    }
}

#[inline(always)]
fn push_headers<const O: usize, const F: usize>(
    frame: &mut Frame,
    host: HostRef,
    header: &TunnelHeader,
    [frontend, backend]: [u16; 2],
    node: &Address,
    next_hop: &Hop,
) -> XdpAction {
    // With no headroom the frame stays as it was, and TC can send it.
    if !frame.adjust_head(-(overhead::<O>() as i32)) {
        return XdpAction::LeaveToTc;
    }
    // The frame has just grown by these headers. Only the verifier needs them checked again.
    let (Some((inner_ethernet, ip)), Some(vxlan), Some((ethernet, outer))) = (
        frame.headers::<F>(overhead::<O>()),
        frame.bytes::<VXLAN_HEADER>(overhead::<O>() - VXLAN_HEADER),
        frame.headers::<O>(0),
    ) else {
        return XdpAction::Drop;
    };
    let path = Path::HandOff { node, next_hop };
    counters::count_packets(path.decision(), backend, 1, ip.total_length());
    observe::trace(host, path.decision(), || ip.flow(), frontend, backend);
    ip.decrement_ttl(path.hops());
    inner_ethernet.set_macs(&header.macs());
    vxlan.write::<u32, 0>(VXLAN_FLAGS);
    vxlan.write::<u32, 4>((header.vni << 8).to_be());

    // A source port for each flow spreads hand-offs over links and receive queues.
    let source = Endpoint::new(own_address::<O>(host), Port::new(0xc000 | header.flow_hash()));
    let destination = Endpoint::new(*node, host.hand_off().port);
    let payload = ip.total_length() + (VXLAN_HEADER + ETHERNET) as u32;
    let id = if O == V4 { random() as u16 } else { 0 };
    outer.build_udp(source, destination, payload, ip.dscp(), id);
    ethernet.set(next_hop.macs(), IpHeader::<O>::ETHER_TYPE);
    frame.leave_by(next_hop.ifindex())
}

/// Delivers a hand-off to a pod on this node. What XDP leaves reaches TC through the VXLAN device.
#[inline(never)]
pub fn decap<const O: usize>(frame: &mut Frame, host: HostRef, slot: ContextSlot) -> XdpAction {
    let Some((_, outer)) = frame.headers::<O>(0) else { return XdpAction::LeaveToTc };
    if maps::get(&maps::NODES, &outer.address(End::Source)).is_none_or(|route| !route.exists()) {
        return dnat::drop(outer, DropReason::HandOffNotFromNode, 0, 0);
    }
    match frame.bytes::<ETHERNET>(overhead::<O>()).map(EthernetHeader::ether_type) {
        Some(ETHER_TYPE_V4) => deliver::<O, V4>(frame, host, slot),
        Some(ETHER_TYPE_V6) => deliver::<O, V6>(frame, host, slot),
        _ => XdpAction::LeaveToTc,
    }
}

#[inline(always)]
fn deliver<const O: usize, const F: usize>(
    frame: &mut Frame,
    host: HostRef,
    mut slot: ContextSlot,
) -> XdpAction {
    let (Some((inner_ethernet, ip)), Some(vxlan), Some((ethernet, outer))) = (
        frame.headers::<F>(overhead::<O>()),
        frame.bytes::<VXLAN_HEADER>(overhead::<O>() - VXLAN_HEADER),
        frame.headers::<O>(0),
    ) else {
        return XdpAction::LeaveToTc;
    };
    if vxlan.read::<u32, 0>() != VXLAN_FLAGS || !ip.is_plain_udp() || ip.checksum_may_be_partial() {
        return XdpAction::LeaveToTc;
    }
    let mut header = TunnelHeader::parse(u32::from_be(vxlan.read::<u32, 4>()) >> 8, inner_ethernet.macs());
    let (Some(Purpose::Deliver), Some(packet)) = (header.purpose(), slot.get()) else {
        return XdpAction::LeaveToTc;
    };
    frame.describe(ip, overhead::<O>(), packet);
    match ulb_accept_hand_off(&mut header, packet, &mut outer.address(End::Source)) {
        Acceptance::Accepted => {}
        Acceptance::PickAgain | Acceptance::UnknownTarget | Acceptance::UnknownPort => {
            return XdpAction::LeaveToTc;
        }
        Acceptance::Dropped => return XdpAction::Drop,
    }
    let (Some(frontend), Some(backend)) = (maps::frontend(packet.frontend), maps::backend(packet.backend))
    else {
        return XdpAction::LeaveToTc;
    };
    // As in `dnat::to_local_pod`, a backend on the host's network is left to TC.
    let Location::Local(link @ Some(_)) = backend.get().location() else { return XdpAction::LeaveToTc };
    // So is a packet whose source the node or the pod would take for its own, or that is too big to redirect.
    let client = &packet.flow.source.address;
    if backend.is_too_big_to_redirect(ip.total_length())
        || *client == backend.address
        || own_client::own_interface(client).is_some()
    {
        return XdpAction::LeaveToTc;
    }
    inner_ethernet.set_macs(&ethernet.macs());
    // The ingress node has added the packet to the backend's counters.
    if dnat::dnat(host, ip, frontend, backend, Path::Local(link)) && frame.adjust_head(overhead::<O>() as i32)
    {
        XdpAction::Deliver
    } else {
        XdpAction::Drop
    }
}
