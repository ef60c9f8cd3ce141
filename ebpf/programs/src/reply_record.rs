//! Reply records: which VIP and port a client used, for the reverse NAT of its backend's replies.
//!
//! A record with no frontend marks a *bypass* flow, whose client reached the backend without ulb, as by a
//! NodePort. Replies in such a flow are left alone, until it falls silent or the client uses the VIP.

use ulb_decide::{PacketContext, PacketFlags, dnat_port};
use ulb_layout::table::{Key, Value};
use ulb_layout::{
    Backend, BackendId, DropReason, Endpoint, Flow, Frontend, FrontendId, OwnFlow, Port, TableUpdate,
    UpdateFlags,
};

use crate::frontend;
use crate::maps::{self, Entry, HostRef};
use crate::table::{BUSY, TableKind, ulb_find, ulb_merge};
use crate::verifier::{Done, non_null};

/// The frontend in the record of a bypass flow.
const BYPASS: FrontendId = 0;
/// In ticks: how long a node believes the home's answer that a flow bypasses ulb.
const HOMES_ANSWER_LIFETIME: u32 = 2;

/// Returns the backend's port for a client's packet to `port`, once the reply is sure of its reverse NAT.
/// `client` is called only if a record is needed.
#[inline(always)]
pub fn prepare_dnat(
    host: HostRef,
    (client, port): (impl FnOnce() -> Endpoint, Port),
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
) -> Result<Port, DropReason> {
    let port = dnat_port(&frontend, &backend, port)?;
    if backend.needs_reply_record() {
        let reply = Flow { source: Endpoint::new(backend.address, port), destination: client() };
        if write(&reply, Value::new(backend.id, frontend.id, host.tick(), false)) == BUSY {
            return Err(DropReason::TableBusy);
        }
    }
    Ok(port)
}

/// The record for a backend's packet, or [`Value::FREE`].
#[inline(always)]
pub fn lookup(reply: &Flow) -> Value {
    Value(ulb_find(&mut key(reply), TableKind::ReplyRecords))
}

#[inline(always)]
pub fn is_bypass(host: HostRef, record: Value, backend: BackendId) -> bool {
    record.frontend() == BYPASS
        && record.backend() == backend
        && host.tick().wrapping_sub(record.tick()) <= OwnFlow::LIFETIME
}

/// Keeps a bypass flow alive while its backend sends, unless only the home's answer made it one.
#[inline(always)]
pub fn refresh_bypass(host: HostRef, reply: &Flow, record: Value) {
    if host.tick().wrapping_sub(record.tick()) < OwnFlow::LIFETIME - HOMES_ANSWER_LIFETIME {
        mark_bypass(reply, record.backend(), host.tick());
    }
}

/// The home has answered that this flow bypasses ulb. The record is dated back so that the home is soon asked
/// again, since the client may meanwhile use the VIP through another node.
#[inline(always)]
pub fn note_homes_answer(host: HostRef, reply: &Flow, backend: BackendId) {
    mark_bypass(reply, backend, host.tick().saturating_sub(OwnFlow::LIFETIME - HOMES_ANSWER_LIFETIME));
}

/// Marks the flow of a packet for a local backend as a bypass, unless ulb itself has just delivered it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_note_bypass(flow: &mut Flow) -> Done {
    let (Some(flow), Some(host)) = (non_null(flow), HostRef::get()) else { return Done::Done };
    let Some(backend) = frontend::local_backend(host, &flow.destination) else { return Done::Done };
    let reply =
        Flow { source: Endpoint::new(backend.address, flow.destination.port()), destination: flow.source };
    let record = lookup(&reply);
    // Flows between pods are many, and need a mark only to overrule an older record.
    let needs_no_mark = || record == Value::FREE && maps::is_in_cluster(flow.source.address);
    if !is_just_delivered(host, record) && !needs_no_mark() {
        mark_bypass(&reply, backend.id, host.tick());
    }
    Done::Done
}

/// The record that ulb wrote if it has just delivered a packet of this flow, or else [`Value::FREE`].
#[inline(always)]
pub fn of_delivery(flow: &mut Flow) -> Value {
    Value(ulb_find_delivery(flow))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_find_delivery(flow: &mut Flow) -> u64 {
    let (Some(flow), Some(host)) = (non_null(flow), HostRef::get()) else { return Value::FREE.0 };
    if frontend::local_backend(host, &flow.destination).is_none() {
        return Value::FREE.0;
    }
    let record = lookup(&flow.reversed());
    if is_just_delivered(host, record) { record.0 } else { Value::FREE.0 }
}

#[inline(always)]
fn is_just_delivered(host: HostRef, record: Value) -> bool {
    record.frontend() != BYPASS && host.is_just_now(record.tick())
}

/// Whether the packet's client has sent to the context's backend through ulb.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_has_reply_record(packet: &mut PacketContext) -> bool {
    let Some(packet) = non_null(packet) else { return false };
    let (Some(frontend), Some(backend)) = (maps::frontend(packet.frontend), maps::backend(packet.backend))
    else {
        return false;
    };
    let Some(port) = backend.port_for(&frontend, packet.flow.destination.port()) else { return false };
    let record =
        lookup(&Flow { source: Endpoint::new(backend.address, port), destination: packet.flow.source });
    record.frontend() != BYPASS && record.backend() == backend.id
}

/// Whether the context's backend has lost the packet's client, by the record of this flow or of another of
/// the backend's ports.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_has_lost_client(packet: &mut PacketContext) -> bool {
    let Some(packet) = non_null(packet).filter(|packet| !packet.is(PacketFlags::ICMP_ERROR)) else {
        return false;
    };
    let Some(backend) = maps::backend(packet.backend) else { return false };
    let own = packet.flow.source.port();
    ulb_is_revoked_at(packet, own.0)
        || backend
            .ports
            .iter()
            .any(|&port| port != Port::NONE && port != own && ulb_is_revoked_at(packet, port.0))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_is_revoked_at(packet: &mut PacketContext, port: u16) -> bool {
    let Some(packet) = non_null(packet) else { return false };
    let Flow { source, destination } = &packet.flow;
    let record =
        lookup(&Flow { source: Endpoint::new(source.address, Port(port)), destination: *destination });
    record.backend() == packet.backend && record.is_revoked()
}

#[inline(always)]
fn mark_bypass(reply: &Flow, backend: BackendId, seen_at: u32) {
    write(reply, Value::new(backend, BYPASS, seen_at, false));
}

/// Returns what the table held before, or [`BUSY`].
#[inline(always)]
pub fn write(reply: &Flow, value: Value) -> Value {
    let flags = UpdateFlags::REPLY_RECORD | UpdateFlags::SEEN;
    Value(ulb_merge(&mut TableUpdate::new(key(reply), value).with(flags)))
}

#[inline(always)]
fn key(Flow { source, destination }: &Flow) -> Key<3> {
    Key::reply_record(source.address, source.port(), destination.address, destination.port())
}
