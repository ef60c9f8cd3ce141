//! A backend's own ports: a range of which each backend has one block, by its server id.
//!
//! The ingress node may note who wrote to a port in a *peer record*: always under [`FrontendFlags::RECORDS_PEERS`], and
//! otherwise for an outside server's packets that take the slow path. That is a reply record whose key has the VIP in
//! place of the backend's address, so either direction can find it.

pub mod reply;

use ulb_decide::{PacketContext, PortOwners, Verdict};
use ulb_layout::table::Value;
use ulb_layout::{Backend, BackendId, Decision, Frontend, FrontendFlags, Location, Port, connection_id};

use crate::client::KernelDatapath;
use crate::maps::{self, Entry};
use crate::table::BUSY;
use crate::verifier::non_null;
use crate::{frontend, observe, reply_record};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_steer_by_port(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    let Some(mut maps) = KernelDatapath::of(packet) else { return Verdict::Pass };
    let frontend = maps.frontend;
    ulb_decide::steer_by_port(&mut maps, &frontend, packet)
}

/// The backend with this id, if the port is in its block. So the id may come from a cache.
#[inline(always)]
pub fn verified_owner(frontend: &Frontend, port: Port, id: BackendId) -> Option<Entry<Backend>> {
    maps::backend_of(frontend.group, id).filter(|it| it.owns(frontend, port) && !it.is_absent())
}

impl PortOwners for KernelDatapath {
    #[inline(always)]
    fn port_owner(&mut self, packet: &mut PacketContext) -> Option<BackendId> {
        let (host, frontend, port) = (self.host, self.frontend, packet.flow.destination.port());
        let server_id = frontend.block_of(port)?;
        let owner =
            verified_owner(&frontend, port, host.owner_hint(frontend.group, server_id)).or_else(|| {
                let id = maps::get(&maps::SERVER_IDS, &connection_id::key(frontend.group, server_id.into()))?;
                let owner = verified_owner(&frontend, port, *id)?;
                host.set_owner_hint(frontend.group, server_id, owner.id);
                Some(owner)
            })?;
        packet.backend = owner.id;
        observe::trace_packet(host, Decision::SteeredByPort, packet);
        Some(owner.id)
    }

    #[inline(always)]
    fn is_from_own_group(&mut self, packet: &mut PacketContext) -> bool {
        maps::frontend(frontend::ulb_find_frontend(&mut packet.flow.source))
            .is_some_and(|source| source.group == self.frontend.group)
    }

    #[inline(always)]
    fn record_peer(&mut self, packet: &mut PacketContext) -> bool {
        let is_needed = self.frontend.has(FrontendFlags::RECORDS_PEERS)
            || maps::backend(packet.backend)
                .is_some_and(|owner| matches!(owner.location(), Location::Outside(_)));
        let record = Value::new(packet.backend, self.frontend.id, self.host.tick(), false);
        !is_needed || reply_record::write(&packet.flow.reversed(), record) != BUSY
    }
}
