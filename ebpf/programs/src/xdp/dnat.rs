//! DNAT of a client's packet, for an outside server or a pod on this node.

use ulb_decide::Path;
use ulb_layout::{Backend, BackendId, DropReason, Frontend, FrontendId, Hop, PodLink};

use super::action::XdpAction;
use super::frame::{EthernetHeader, Frame};
use crate::ip::{End, IpHeader};
use crate::maps::{Entry, HostRef, counters};
use crate::verifier::Done;
use crate::{observe, reply_record};

#[inline(always)]
pub fn to_outside_server<const F: usize>(
    frame: &Frame,
    host: HostRef,
    (ethernet, ip): (EthernetHeader, IpHeader<F>),
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
    hop: &Hop,
) -> XdpAction {
    if !can_reach(frame, host, ip, hop) {
        return XdpAction::LeaveToTc;
    }
    if !dnat(host, ip, frontend, backend, Path::Outside(hop)) {
        return XdpAction::Drop;
    }
    send_by(frame, (ethernet, ip), backend.id, hop)
}

/// Whether XDP can send the packet to this next hop without the kernel's help.
#[inline(always)]
pub fn can_reach<const F: usize>(frame: &Frame, host: HostRef, ip: IpHeader<F>, hop: &Hop) -> bool {
    hop.is_ready_for(ip.total_length()) && frame.can_leave_by(host, hop.ifindex())
}

/// Counts and sends a packet for an outside server that has had its NAT.
#[inline(always)]
pub fn send_by<const F: usize>(
    frame: &Frame,
    (ethernet, ip): (EthernetHeader, IpHeader<F>),
    backend: BackendId,
    hop: &Hop,
) -> XdpAction {
    counters::count_packets(Path::Outside(hop).decision(), backend, 1, ip.total_length());
    ethernet.set_macs(hop.macs());
    frame.leave_by(hop.ifindex())
}

#[inline(always)]
pub fn to_local_pod<const F: usize>(
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
    link: Option<&PodLink>,
) -> XdpAction {
    // Only TC delivers to a backend on the host's network. The host's address may be a VIP too, and TC would
    // then take a packet that XDP has delivered for a new one.
    // TC also fragments what is too big to be redirected, or tells its sender.
    if link.is_none() || backend.is_too_big_to_redirect(ip.total_length()) {
        return XdpAction::LeaveToTc;
    }
    let path = Path::Local(link);
    if !dnat(host, ip, frontend, backend, path) {
        return XdpAction::Drop;
    }
    counters::count_packets(path.decision(), backend.id, 1, ip.total_length());
    XdpAction::Deliver
}

/// Gives the packet the backend's address and port. If it can't, it counts a drop and returns false.
#[inline(always)]
pub fn dnat<const F: usize>(
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
    path: Path,
) -> bool {
    let ends = (|| ip.endpoint(End::Source), ip.port(End::Destination));
    match reply_record::prepare_dnat(host, ends, frontend, backend) {
        Ok(port) => {
            if host.trace_mask().wants(path.decision().code()) {
                trace(ip, path.decision().code(), frontend.id, backend.id);
            }
            ip.rewrite(End::Destination, backend.address, port, path.hops());
            true
        }
        Err(reason) => {
            drop(ip, reason, frontend.id, backend.id);
            false
        }
    }
}

/// This and [`drop`] are not inlined, so that their copy of the flow is not in each caller's stack frame.
#[inline(never)]
fn trace<const F: usize>(ip: IpHeader<F>, code: u32, frontend: FrontendId, backend: BackendId) -> Done {
    observe::ulb_trace(&mut ip.flow(), code, frontend, backend)
}

/// Counts the drop of a packet that has no context.
#[inline(never)]
pub fn drop<const F: usize>(
    ip: IpHeader<F>,
    reason: DropReason,
    frontend: FrontendId,
    backend: BackendId,
) -> XdpAction {
    observe::ulb_count_drop(&mut ip.flow(), reason as u32, frontend, backend);
    XdpAction::Drop
}
