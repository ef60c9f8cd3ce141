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
    if !push::<F>(frame, backend) {
        return XdpAction::LeaveToTc;
    }
    // The path is chosen only now. Linux 6.1's verifier can lose track of a choice that is kept across a call, and
    // then removes the other branches.
    let (Some(frontend), Some(backend), Some(headers @ (_, ip))) =
        (Entry::at(&maps::FRONTENDS, frontend), maps::backend(backend), frame.headers::<F>(0))
    else {
        return XdpAction::Drop;
    };
    let action = match path_to(backend.get()) {
        Ok(Path::Outside(hop)) => dnat::to_outside_server(frame, host, headers, frontend, backend, hop),
        Ok(Path::Local(link)) => dnat::to_local_pod(host, ip, frontend, backend, link),
        Ok(Path::HandOff { .. }) => hand_off::encap::<F>(frame, host, frontend.id, backend.id),
        Err(_) => XdpAction::LeaveToTc,
    };
    if action == XdpAction::LeaveToTc && !pop::<F>(frame) { XdpAction::Drop } else { action }
}

/// Returns false, and changes nothing, if the packet lacks the headroom or would not fit a local pod's link.
#[inline(never)]
fn push<const F: usize>(frame: &mut Frame, backend: BackendId) -> bool {
    let length = IpHeader::<F>::PROXY;
    let mtu = match maps::backend(backend).map(|backend| path_to(backend.get())) {
        Some(Ok(Path::Local(Some(link)))) => frame.mtu_of(link.ifindex()),
        _ => u16::MAX.into(),
    };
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
