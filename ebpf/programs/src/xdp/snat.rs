//! SNAT of a client's packet. Only the fast path is inlined in the entry function, so that the rest takes no registers
//! from other balancers' packets.

use ulb_decide::{PacketContext, Path, Verdict, association_is_enough, refreshed};
use ulb_layout::{Backend, Decision, Endpoint, Frontend, FrontendFlags, FrontendId, Hop, Location};

use super::action::XdpAction;
use super::context::ContextSlot;
use super::frame::{EthernetHeader, Frame};
use super::{client, dnat, proxy_protocol};
use crate::ip::{End, IpHeader};
use crate::maps::{self, Entry, HostRef};
use crate::snat::{self, cache::MappingLine};
use crate::table::Associations;

/// As [`client::fast_path`], for a packet whose mapping is in the cache, and that needs no reply record and no trace.
#[inline(always)]
pub fn fast_path<const F: usize>(
    frame: &Frame,
    host: HostRef,
    (ethernet, ip): (EthernetHeader, IpHeader<F>),
    frontend: Entry<Frontend>,
) -> Option<XdpAction> {
    let (line, backend, hop) = follow_association(frame, host, ip, frontend)?;
    if backend.needs_reply_record()
        || host.trace_mask().wants(Decision::Forwarded.code())
        || !dnat::can_reach(frame, host, ip, hop)
    {
        return None;
    }
    let mapped = snat::cache::mapped(line, &client::key(ip, frontend), backend.get())?;
    let port = backend.port_for(&frontend, ip.port(End::Destination))?;
    ip.rewrite_both(&mapped, &Endpoint::new(backend.address, port), Path::Outside(hop).hops());
    Some(dnat::send_by(frame, (ethernet, ip), backend.id, hop))
}

/// For any other packet of a client that has its mapping. [`XdpAction::LeaveToTc`] sends it to the slow path first.
#[inline(never)]
pub fn forward_known<const F: usize>(frame: &Frame, host: HostRef, frontend: FrontendId) -> XdpAction {
    try_forward_known::<F>(frame, host, frontend).unwrap_or(XdpAction::LeaveToTc)
}

#[inline(always)]
fn try_forward_known<const F: usize>(
    frame: &Frame,
    host: HostRef,
    frontend: FrontendId,
) -> Option<XdpAction> {
    let (headers @ (_, ip), frontend) = (frame.headers::<F>(0)?, maps::frontend(frontend)?);
    let (line, backend, hop) = follow_association(frame, host, ip, frontend)?;
    let client = client::key(ip, frontend);
    let mapped = match snat::cache::mapped(line, &client, backend.get()) {
        None => snat::cache::fetch_mapping(line, &{ client }, &backend.address)?.mapped(),
        Some(cached) => cached,
    };
    let action = dnat::to_outside_server(frame, host, headers, frontend, backend, hop);
    Some(finish(ip, action, &mapped))
}

/// Also gives the cache's line for the client, whose miss then overlaps the association's.
#[inline(always)]
fn follow_association<const F: usize>(
    frame: &Frame,
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
) -> Option<(MappingLine<F>, Entry<Backend>, &'static Hop)> {
    let plain = Frontend { flags: frontend.flags.difference(FrontendFlags::SNAT), ..Frontend::default() };
    if !association_is_enough(&plain, ip.check_plain_udp(frame.linear_length_from(ip))) {
        return None;
    }
    let key = client::key(ip, frontend);
    let line = snat::cache::line_of(&key)?;
    let (slot, old) = Associations::<F>::find_in_main_part(host, &key)?;
    let backend = client::refresh(host, ip, frontend, (slot, old))?;
    snat::cache::note_change(&client::key::<F>(ip, frontend), old, refreshed(backend.id, frontend.id, 0));
    let Location::Outside(hop) = backend.get().location() else { return None };
    Some((line, backend, hop))
}

/// For a packet to which the slow path has given its backend.
#[inline(always)]
pub fn forward<const F: usize>(frame: &mut Frame, host: HostRef, mut slot: ContextSlot) -> XdpAction {
    let Some(packet) = slot.get() else { return XdpAction::LeaveToTc };
    let action = match map_client(packet) {
        Verdict::Forward if has_proxy_header(packet) => {
            proxy_protocol::forward::<F>(frame, host, packet.frontend, packet.backend)
        }
        Verdict::Forward => dnat_alone::<F>(frame, host, packet),
        Verdict::Drop => return XdpAction::Drop,
        _ => return XdpAction::LeaveToTc,
    };
    frame.headers::<F>(0).map_or(XdpAction::Drop, |(_, ip)| finish(ip, action, &packet.mapped))
}

/// Only outside servers have SNAT, and TC sees to any other backend.
#[inline(never)]
fn map_client(packet: &mut PacketContext) -> Verdict {
    let is_outside =
        maps::backend(packet.backend).is_some_and(|it| matches!(it.location(), Location::Outside(_)));
    if is_outside { snat::map_client(packet) } else { Verdict::Pass }
}

#[inline(never)]
fn has_proxy_header(packet: &PacketContext) -> bool {
    maps::frontend(packet.frontend).is_some_and(|it| it.has(FrontendFlags::PROXY_PROTOCOL))
}

#[inline(never)]
fn dnat_alone<const F: usize>(frame: &Frame, host: HostRef, packet: &PacketContext) -> XdpAction {
    let (Some(headers), Some(frontend), Some(backend)) =
        (frame.headers::<F>(0), maps::frontend(packet.frontend), maps::backend(packet.backend))
    else {
        return XdpAction::LeaveToTc;
    };
    let Location::Outside(hop) = backend.get().location() else { return XdpAction::LeaveToTc };
    dnat::to_outside_server(frame, host, headers, frontend, backend, hop)
}

/// SNAT comes last, so that the PROXY header, the reply record and a trace all name the client.
#[inline(always)]
fn finish<const F: usize>(ip: IpHeader<F>, action: XdpAction, mapped: &Endpoint) -> XdpAction {
    if matches!(action, XdpAction::Transmit | XdpAction::Redirect) {
        ip.rewrite(End::Source, mapped.address, mapped.port(), 0);
    }
    action
}
