//! Whether a packet from one of a backend's own ports leaves from the VIP.

use ulb_decide::{PacketContext, Verdict};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Endpoint, Features, Frontend, FrontendFlags, FrontendId, Location};

use crate::maps::{self, Entry, HostRef};
use crate::reply::{forward, may_speak_first};
use crate::reply_source::answering_backend;
use crate::table::{TableKind, ulb_find};
use crate::verifier::non_null;
use crate::{frontend, reply_record};

#[inline(always)]
pub fn has_own_ports(host: HostRef, frontend: FrontendId) -> bool {
    host.has(Features::OWN_PORTS)
        && maps::frontend(frontend).is_some_and(|it| it.has(FrontendFlags::OWN_PORTS))
}

/// The context has the backend, and the frontend that it leaves from unless a record names another.
#[inline(always)]
pub fn decide(packet: &mut PacketContext) -> Verdict {
    match ulb_decide_by_peer(packet) {
        Verdict::Undecided => ulb_decide_for_stranger(packet),
        verdict => verdict,
    }
}

/// A record counts even if it is revoked, since no association stands behind it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_decide_by_peer(packet: &mut PacketContext) -> Verdict {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return Verdict::Pass };
    let (Some(frontend), Some(backend)) = (maps::frontend(packet.frontend), maps::backend(packet.backend))
    else {
        return Verdict::Pass;
    };
    let (port, peer) = (packet.flow.source.port(), &packet.flow.destination);
    let address = if backend.needs_reply_record() { backend.address } else { frontend.address };
    let mut key = Key::reply_record(address, port, peer.address, peer.port());
    let record = Value(ulb_find(&mut key, TableKind::ReplyRecords));
    if answering_backend(&packet.flow.source, record.frontend(), record.backend()).is_some() {
        (packet.frontend, packet.backend) = (record.frontend(), record.backend());
        forward(packet)
    } else if reply_record::is_bypass(host, record, backend.id) {
        reply_record::refresh_bypass(host, &packet.flow, record);
        Verdict::Pass
    } else if backend.is_absent() {
        // Its address may be another pod's by now.
        Verdict::Pass
    } else {
        Verdict::Undecided
    }
}

/// For a destination that has not written to this port.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_decide_for_stranger(packet: &mut PacketContext) -> Verdict {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return Verdict::Pass };
    let Some(own) = maps::frontend(packet.frontend) else { return Verdict::Pass };
    let peer = packet.flow.destination.address;
    match frontend::lookup(host, peer, packet.flow.destination.port()) {
        // A backend that writes to a balanced port is that balancer's client.
        Some(target) if !target.has(FrontendFlags::OWN_PORTS) => Verdict::Pass,
        // It leaves from the VIP that it wrote to, which is the one that the other backend knows it by.
        Some(target) if target.group == own.group => {
            packet.frontend = frontend::lookup(host, peer, own.port).map_or(own.id, |sibling| sibling.id);
            forward(packet)
        }
        // Another balancer on this address would take the VIP as the source for a forgery.
        Some(_) if peer == own.address => Verdict::Pass,
        _ if may_speak_first(&own, peer) && !maps::is_in_cluster(peer) => forward(packet),
        _ => Verdict::Pass,
    }
}

/// Whether a packet from `source`, for which reverse NAT is due, goes from one backend's own port to another's.
/// That is a port of the same group on the same address, or another group's on another.
#[inline(always)]
pub fn is_hairpin(source: &Frontend, destination: &Endpoint) -> bool {
    source.has(FrontendFlags::OWN_PORTS)
        && HostRef::get()
            .and_then(|host| frontend::lookup(host, destination.address, destination.port()))
            .is_some_and(|target| {
                target.has(FrontendFlags::OWN_PORTS)
                    && (target.group == source.group) == (target.address == source.address)
            })
}

/// Whether a packet on an uplink, for this frontend, is from an own port of one of its outside servers. It then needs
/// reverse NAT first.
#[inline(always)]
pub fn is_from_outside_server(frontend: Entry<Frontend>, packet: &mut PacketContext) -> bool {
    frontend.has(FrontendFlags::OWN_PORTS)
        && ulb_outside_owners_group(&mut packet.flow.source) == u32::from(frontend.group)
}

/// The group in which this is an outside server's own port, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_outside_owners_group(source: &mut Endpoint) -> u32 {
    let (Some(source), Some(host)) = (non_null(source), HostRef::get()) else { return 0 };
    if !host.has(Features::OUTSIDE_SERVERS) {
        return 0;
    }
    frontend::sender(host, source)
        .filter(|sender| has_own_ports(host, sender.frontend))
        .and_then(|sender| maps::backend(sender.backend))
        .filter(|backend| matches!(backend.location(), Location::Outside(_)))
        .map_or(0, |backend| backend.group.into())
}
