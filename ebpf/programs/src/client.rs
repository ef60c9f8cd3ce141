//! Runs `ulb_decide` on a client's packet, and answers its questions from the maps.

use ulb_decide::{Datapath, PacketContext, PacketFlags, Verdict};
use ulb_layout::table::Value;
use ulb_layout::{
    Address, BackendId, Decision, DropReason, Endpoint, Flow, Frontend, Prefix, UpdateFlags, connection_id,
};

use crate::home::{self, Arrival};
use crate::maps::{self, Entry, HostRef};
use crate::verifier::non_null;
use crate::{association, client_rate, learned_ids, named_by, observe, own_flow, own_ports, pick};

/// Decides on a packet to the context's frontend.
#[inline(always)]
pub fn decide(packet: &mut PacketContext) -> Verdict {
    match ulb_steer(packet) {
        Verdict::Undecided if packet.is(PacketFlags::OWN_PORT) => own_ports::ulb_steer_by_port(packet),
        Verdict::Undecided => ulb_place_new_client(packet),
        verdict => verdict,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_steer(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    let Some(mut maps) = KernelDatapath::of(packet) else { return Verdict::Pass };
    let frontend = maps.frontend;
    ulb_decide::steer(&mut maps, &frontend, packet)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_place_new_client(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    let Some(mut maps) = KernelDatapath::of(packet) else { return Verdict::Pass };
    let frontend = maps.frontend;
    ulb_decide::place_new_client(&mut maps, &frontend, packet)
}

pub struct KernelDatapath {
    pub host: HostRef,
    pub frontend: Entry<Frontend>,
}

impl KernelDatapath {
    #[inline(always)]
    pub fn of(packet: &PacketContext) -> Option<Self> {
        Some(Self { host: HostRef::get()?, frontend: maps::frontend(packet.frontend)? })
    }
}

impl Datapath for KernelDatapath {
    #[inline(always)]
    fn now(&self) -> u32 {
        self.host.tick()
    }

    #[inline(always)]
    fn is_in_source_ranges(&mut self, client: Address) -> bool {
        maps::longest_match(&maps::RANGES, &Prefix::host(self.frontend.group.into(), client)).is_some()
    }

    #[inline(always)]
    fn has_own_flow(&mut self, flow: &Flow) -> bool {
        own_flow::is_answer(self.host, flow, self.frontend.id)
    }

    #[inline(always)]
    fn admit_packet(&mut self, packet: &mut PacketContext) -> bool {
        client_rate::ulb_admit_packet(packet)
    }

    #[inline(always)]
    fn backend_by_connection_id(&mut self, packet: &PacketContext) -> Option<BackendId> {
        let group = self.frontend.group;
        let format = maps::GROUPS.get(group.into())?.connection_id;
        let server_id = format.server_id(&packet.payload, packet.payload_length)?;
        let id = maps::get(&maps::SERVER_IDS, &connection_id::key(group, server_id))?;
        let backend = maps::backend_of(group, *id)?;
        observe::trace(self.host, Decision::SteeredById, || packet.flow, self.frontend.id, backend.id);
        Some(backend.id)
    }

    #[inline(always)]
    fn association(&mut self, client: &Endpoint) -> Option<Value> {
        association::lookup(&self.frontend, client)
    }

    #[inline(always)]
    fn backend_by_learned_id(&mut self, packet: &mut PacketContext) -> Option<BackendId> {
        Some(learned_ids::ulb_find_by_learned_id(packet)).filter(|backend| *backend != 0)
    }

    #[inline(always)]
    fn learn_id(&mut self, packet: &mut PacketContext) {
        learned_ids::ulb_learn_id(packet);
    }

    #[inline(always)]
    fn note_steered(&mut self, packet: &mut PacketContext) {
        learned_ids::ulb_note_steered(packet);
    }

    #[inline(always)]
    fn has_other_home(&mut self, client: &Endpoint, home: &mut Address) -> bool {
        home::lookup(&self.frontend, client, home).is_elsewhere
    }

    #[inline(always)]
    fn admit_new_client(&mut self) -> bool {
        pick::admit_new_client(self.frontend.group)
    }

    #[inline(always)]
    fn pick_for_client(&mut self, client: &Endpoint) -> Option<BackendId> {
        pick::for_client(&self.frontend, client)
    }

    #[inline(always)]
    fn pick_for_packet(&mut self) -> Option<BackendId> {
        pick::for_packet(self.frontend.group)
    }

    #[inline(always)]
    fn associate(&mut self, client: &Endpoint, value: Value) -> Option<BackendId> {
        association::update(&self.frontend, client, value, UpdateFlags::SEEN)
    }

    #[inline(always)]
    fn note_arrival(&mut self) {
        home::note_arrival(self.host, self.frontend, Arrival::FromNetwork);
    }

    #[inline(always)]
    fn note_named(&mut self, client: &Endpoint, named: BackendId, is_own: bool) {
        let bit = connection_id::NamedBy::bit(client.address, self.frontend.client_port(client.port()));
        named_by::note(named, bit, is_own);
    }

    #[inline(always)]
    fn count_drop(&mut self, packet: &mut PacketContext, reason: DropReason) {
        observe::drop(packet, reason);
    }
}
