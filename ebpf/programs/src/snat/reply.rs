//! Which client gets a packet that was sent to a SNAT address, and from which frontend.

use ulb_decide::{PacketContext, PacketFlags, Verdict};
use ulb_layout::snat::PortKey;
use ulb_layout::table::Value;
use ulb_layout::{Address, DropReason, Endpoint, FrontendFlags, FrontendId, MAX_HOMES, Port};

use crate::maps::{self, HostRef, snat};
use crate::reply_source::{answering_backend, ulb_leave_from_vip_of};
use crate::table::{TableKind, ulb_find};
use crate::verifier::{non_null, opaque};
use crate::{frontend, observe, reply, reply_record};

/// The context's frontend is the SNAT address. After [`Verdict::Forward`] it is the one to leave from, and the flow's
/// destination is the client. [`Verdict::AskHome`] names a node that may know the port.
#[inline(always)]
pub fn decide_on_reply(packet: &mut PacketContext) -> Verdict {
    match ulb_find_mapped_client(packet) {
        Verdict::Undecided => ulb_decide_on_unknown_port(packet),
        verdict => verdict,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_find_mapped_client(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    let Some(address) = maps::frontend(packet.frontend) else { return Verdict::Pass };
    if address.has(FrontendFlags::NOT_INGRESS) && !packet.is(PacketFlags::FROM_TUNNEL) {
        return Verdict::Pass;
    }
    let port = PortKey { server: packet.flow.source.address, mapped: packet.flow.destination };
    let Some(holder) = super::holder(&port) else { return Verdict::Undecided };
    let mut client = holder.client;
    let association = Value(ulb_find(&mut client, TableKind::Associations));
    let Some(backend) = maps::backend_of(address.group, association.backend())
        .filter(|it| it.address == packet.flow.source.address)
    else {
        return Verdict::Undecided;
    };
    let (client, client_port) = client.client();
    packet.flow.destination = Endpoint::new(client, client_port);
    packet.backend = backend.id;
    if answering_backend(&packet.flow.source, association.frontend(), backend.id).is_some() {
        packet.frontend = association.frontend();
    } else if !ulb_leave_by_other_port(packet, association.frontend()) {
        return observe::drop(packet, DropReason::NoBackendPort);
    }
    reply::forward(packet)
}

/// Finds the frontend for a packet from another of the server's ports than the client used last.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_leave_by_other_port(packet: &mut PacketContext, last_used: FrontendId) -> bool {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return false };
    let recorded = reply_record::lookup(&packet.flow).frontend();
    if answering_backend(&packet.flow.source, recorded, packet.backend).is_some() {
        packet.frontend = recorded;
        return true;
    }
    let Some(sender) = frontend::sender(host, &packet.flow.source).filter(|it| it.backend == packet.backend)
    else {
        return false;
    };
    packet.frontend = sender.frontend;
    ulb_leave_from_vip_of(packet, last_used);
    true
}

/// A server's first reply may get here before the mapping's copy does.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_decide_on_unknown_port(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    if !packet.is(PacketFlags::FROM_TUNNEL | PacketFlags::MALFORMED)
        && maps::get(&maps::SENDERS, &Endpoint::new(packet.flow.source.address, Port::NONE)).is_some()
        && let Some(pool) = maps::frontend(packet.frontend).and_then(|address| snat::pool(address.group))
    {
        let place = opaque(pool.place_of(packet.flow.destination.port())) as usize;
        packet.next_node = pool.asked[place % MAX_HOMES];
        if packet.next_node != Address::default() {
            return Verdict::AskHome;
        }
    }
    observe::drop(packet, DropReason::NoSnatMapping)
}
