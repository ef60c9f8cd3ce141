//! The fast path of a packet to a backend's own port.

use ulb_decide::{PacketFlags, owner_is_enough};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, BackendId, Decision, Frontend, FrontendFlags, Location};

use crate::ip::{End, IpHeader};
use crate::maps::{Entry, HostRef};
use crate::own_ports::verified_owner;
use crate::table::ReplyRecords;

/// `None` sends the packet to the slow path, which fills the caches that this one reads.
#[inline(always)]
pub fn fast_path<const F: usize>(
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
    flags: PacketFlags,
) -> Option<Entry<Backend>> {
    if !owner_is_enough(&frontend, flags) || host.trace_mask().wants(Decision::SteeredByPort.code()) {
        return None;
    }
    let port = ip.port(End::Destination);
    // The record names the owner too. But with the hint, the CPU can go on while it waits for the record.
    let owner = verified_owner(&frontend, port, host.owner_hint(frontend.group, frontend.block_of(port)?))?;
    if frontend.has(FrontendFlags::RECORDS_PEERS) || may_be_hairpin(ip, &owner) {
        refresh_record(host, ip, frontend, owner.id)?;
    }
    Some(owner)
}

/// Whether the sender may be another of the outside servers, or pose as a backend. The planner sees to it that those
/// servers are near each other, unless every peer is recorded.
#[inline(always)]
fn may_be_hairpin<const F: usize>(ip: IpHeader<F>, owner: &Backend) -> bool {
    let source = ip.address(End::Source);
    source == ip.address(End::Destination)
        || source.is_near(owner.address) && matches!(owner.location(), Location::Outside(_))
}

/// `None` unless the table's main part has a peer record that names this owner.
#[inline(always)]
fn refresh_record<const F: usize>(
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
    owner: BackendId,
) -> Option<()> {
    let (vip, peer) = (ip.address(End::Destination), ip.address(End::Source));
    let key = Key::reply_record(vip, ip.port(End::Destination), peer, ip.port(End::Source));
    let (slot, old) = ReplyRecords::find_in_main_part(host, &key)?;
    let new = Value::new(owner, frontend.id, host.tick(), true);
    // A record of another frontend is a bypass, or is stale.
    let is_current = old.frontend() == frontend.id && old.backend() == owner;
    (new == old || is_current && slot.update(old, new)).then_some(())
}
