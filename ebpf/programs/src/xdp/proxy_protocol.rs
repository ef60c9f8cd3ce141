//! Putting the PROXY header into a client's datagram, by moving its other headers into the headroom.

use ulb_decide::{Path, path_to};
use ulb_layout::{BackendId, FrontendId, proxy_protocol};

use super::action::XdpAction;
use super::frame::Frame;
use super::{dnat, hand_off};
use crate::ethernet::ETHERNET;
use crate::ip::{IpHeader, V4, checksum};
use crate::maps::{self, Entry, HostRef};

/// Sends the packet to the backend with its header. One that is left to TC loses the header again.
///
/// It is not inlined, so that it takes no registers from other balancers' packets.
#[inline(never)]
pub fn forward<const F: usize>(
    frame: &mut Frame,
    host: HostRef,
    frontend: FrontendId,
    backend: BackendId,
) -> XdpAction {
    let (Some(frontend), Some(backend)) = (Entry::at(&maps::FRONTENDS, frontend), maps::backend(backend))
    else {
        return XdpAction::LeaveToTc;
    };
    let Ok(path) = path_to(backend.get()) else { return XdpAction::LeaveToTc };
    if !push::<F>(frame, if let Path::Local(Some(link)) = path { link.ifindex() } else { 0 }) {
        return XdpAction::LeaveToTc;
    }
    let Some(headers @ (_, ip)) = frame.headers::<F>(0) else { return XdpAction::Drop };
    let action = match path {
        Path::Outside(hop) => dnat::to_outside_server(frame, host, headers, frontend, backend, hop),
        Path::Local(link) => dnat::to_local_pod(host, ip, frontend, backend, link),
        Path::HandOff { .. } => hand_off::encap::<F>(frame, host, frontend.id, backend.id),
    };
    if action == XdpAction::LeaveToTc && !pop::<F>(frame) { XdpAction::Drop } else { action }
}

/// Returns false, and changes nothing, if the packet lacks the headroom or would not fit a local pod's link.
#[inline(never)]
fn push<const F: usize>(frame: &mut Frame, pod_link: u32) -> bool {
    let length = IpHeader::<F>::PROXY;
    let mtu = if pod_link == 0 { u16::MAX.into() } else { frame.mtu_of(pod_link) };
    if frame.headers::<F>(0).is_none_or(|(_, ip)| ip.total_length() + length as u32 > mtu)
        || !frame.adjust_head(-(length as i32))
    {
        return false;
    }
    // The frame has just grown by the header. Only the verifier needs its bounds checked again.
    let Some(ip) = move_headers::<F>(frame, length, 0) else { return false };
    let header = proxy_protocol::header(F == V4, &ip.flow());
    ip.include_proxy_header(checksum::sum(&header));
    for (index, word) in header.into_iter().take(length / 8).enumerate() {
        if let Some(place) = frame.bytes::<8>(ETHERNET + IpHeader::<F>::WITH_UDP + 8 * index) {
            place.write::<u64, 0>(word);
        }
    }
    true
}

#[inline(never)]
fn pop<const F: usize>(frame: &mut Frame) -> bool {
    let Some(ip) = move_headers::<F>(frame, 0, IpHeader::<F>::PROXY) else { return false };
    ip.exclude_proxy_header(checksum::sum(&proxy_protocol::header(F == V4, &ip.flow())));
    frame.adjust_head(IpHeader::<F>::PROXY as i32)
}

/// Moves the Ethernet, IP and UDP headers by the PROXY header's length, which is more than the last two have.
#[inline(always)]
fn move_headers<const F: usize>(frame: &Frame, from: usize, to: usize) -> Option<IpHeader<'_, F>> {
    let ((old_ethernet, old_ip), (ethernet, ip)) = (frame.headers::<F>(from)?, frame.headers::<F>(to)?);
    let macs = old_ethernet.macs();
    ip.copy_from(old_ip);
    ethernet.set(&macs, IpHeader::<F>::ETHER_TYPE);
    Some(ip)
}
