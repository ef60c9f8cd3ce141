//! SNAT's decisions, which XDP and TC share: which port a client has, and which client a port.

mod allocate;
pub mod cache;
mod line;
mod reply;

use ulb_decide::{PacketContext, PacketFlags, Verdict};
use ulb_layout::snat::{Holder, Mapping, MappingKey, PortKey};
use ulb_layout::{Address, DropReason, FrontendFlags, FrontendId, GroupId};

pub use self::reply::decide_on_reply;
use crate::maps::{self, snat};
use crate::verifier::non_null;
use crate::{home, observe};

/// The client's mapping, unless its address is no longer the group's.
#[inline(always)]
pub fn lookup(key: &MappingKey) -> Option<&'static Mapping> {
    let mapping = snat::mappings()?.get(key)?;
    (address_of(key.client.group(), mapping.frontend)? == &mapping.address).then_some(mapping)
}

/// The port's holder, unless the port rests.
#[inline(always)]
fn holder(port: &PortKey) -> Option<&'static Holder> {
    snat::holders()?.get(port).filter(|holder| holder.freed_at == 0)
}

/// The SNAT address for which this frontend stands.
#[inline(always)]
fn address_of(group: GroupId, id: FrontendId) -> Option<&'static Address> {
    let frontend = maps::FRONTENDS.get(id.into())?;
    (frontend.group == group && frontend.has(FrontendFlags::SNAT_ADDRESS)).then_some(&frontend.address)
}

/// For a client's packet that has its backend. After [`Verdict::Forward`], the context has the mapped address and
/// port. As with an association, only the client's home makes a mapping.
#[inline(always)]
pub fn map_client(packet: &mut PacketContext) -> Verdict {
    match ulb_follow_mapping(packet) {
        Verdict::Undecided if allocate::ulb_claim_port(packet) => allocate::ulb_make_mapping(packet),
        Verdict::Undecided => observe::drop(packet, DropReason::NoSnatPort),
        verdict => verdict,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_follow_mapping(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    let (Some(frontend), Some(key)) = (maps::frontend(packet.frontend), key_of(packet)) else {
        return Verdict::Pass;
    };
    if let Some(mapping) = lookup(&key) {
        packet.mapped = mapping.mapped();
        Verdict::Forward
    } else if !packet.is(PacketFlags::FROM_TUNNEL)
        && home::lookup(&frontend, &packet.flow.source, &mut packet.next_node).is_elsewhere
    {
        Verdict::AskHome
    } else if packet.is(PacketFlags::ICMP_ERROR) {
        Verdict::Pass
    } else {
        Verdict::Undecided
    }
}

#[inline(always)]
fn key_of(packet: &PacketContext) -> Option<MappingKey> {
    let (frontend, backend) = (maps::frontend(packet.frontend)?, maps::backend(packet.backend)?);
    let client = &packet.flow.source;
    Some(MappingKey {
        client: frontend.association_key(client.address, client.port()),
        server: backend.address,
    })
}
