//! Finding the backend for a client's packet.

use ulb_decide::{PacketContext, Verdict, association_is_enough, refreshed};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, Frontend, FrontendFlags, FrontendId, TableUpdate};

use super::action::XdpAction;
use super::context::ContextSlot;
use super::frame::Frame;
use super::learned_ids;
use crate::ip::{End, IpHeader};
use crate::maps::{self, Entry, HostRef};
use crate::table::{Associations, SlotRef};
use crate::{client, observe, own_ports};

/// The common case: a well-formed packet whose association lies in the table's main part, or whose port has an owner.
/// `None` sends the packet to [`slow_path`], so this never decides against one.
#[inline(always)]
pub fn fast_path<const F: usize>(
    frame: &Frame,
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
) -> Option<Entry<Backend>> {
    let flags = ip.check_plain_udp(frame.linear_length_from(ip));
    if !association_is_enough(&frontend, flags) {
        if frontend.has(FrontendFlags::LEARNS_IDS) {
            return learned_ids::fast_path(frame, host, ip, frontend, flags);
        }
        return super::own_ports::fast_path(host, ip, frontend, flags);
    }
    follow_association(host, ip, frontend)
}

/// Finds and refreshes an association that lies in the table's main part.
#[inline(always)]
pub fn follow_association<const F: usize>(
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
) -> Option<Entry<Backend>> {
    refresh(host, ip, frontend, Associations::<F>::find_in_main_part(host, &key(ip, frontend))?)
}

/// The key of the sender's association.
#[inline(always)]
pub fn key<const F: usize>(ip: IpHeader<F>, frontend: Entry<Frontend>) -> Key<F> {
    frontend.association_key(ip.address(End::Source), ip.port(End::Source))
}

/// Returns the association's backend, unless that is gone.
#[inline(always)]
pub fn refresh<const F: usize>(
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
    (slot, old): (SlotRef<F>, Value),
) -> Option<Entry<Backend>> {
    let backend = maps::backend_of(frontend.group, old.backend())?;
    let new = refreshed(backend.id, frontend.id, host.tick());
    if new != old && slot.update(old, new) && host.is_reporting() {
        observe::ulb_report(&mut TableUpdate::new(key(ip, frontend).widen(), new), old.0);
    }
    Some(backend)
}

/// The whole decision. An error is the action for a packet that XDP sends to no backend.
#[inline(always)]
pub fn slow_path<const F: usize>(
    frame: &Frame,
    frontend: Entry<Frontend>,
    slot: &mut ContextSlot,
) -> Result<Entry<Backend>, XdpAction> {
    let packet = slot.get().ok_or(XdpAction::LeaveToTc)?;
    match decide::<F>(frame, frontend.id, packet) {
        Verdict::Forward => maps::backend_of(frontend.group, packet.backend).ok_or(XdpAction::LeaveToTc),
        Verdict::Drop => Err(XdpAction::Drop),
        // Only TC builds ICMP errors, and asks homes.
        _ => Err(XdpAction::LeaveToTc),
    }
}

#[inline(never)]
fn decide<const F: usize>(frame: &Frame, frontend: FrontendId, packet: &mut PacketContext) -> Verdict {
    let (Some((_, ip)), Some(frontend)) = (frame.headers::<F>(0), maps::frontend(frontend)) else {
        return Verdict::Pass;
    };
    frame.describe(ip, 0, packet);
    if own_ports::reply::is_from_outside_server(frontend, packet) {
        return Verdict::Pass;
    }
    packet.frontend = frontend.id;
    if frontend.has(FrontendFlags::CONNECTION_ID | FrontendFlags::LEARNS_IDS) {
        frame.peek_at_payload(ip, packet);
    }
    client::decide(packet)
}
