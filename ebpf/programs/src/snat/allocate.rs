//! Giving a client a free port. Ports are drawn at random, so that a stranger can't guess one (RFC 6056).

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_decide::{PacketContext, Verdict};
use ulb_layout::snat::{Holder, MAX_ADDRESSES, Mapping, PortKey};
use ulb_layout::table::Value;
use ulb_layout::{DropReason, Endpoint, Port, TableUpdate};

use super::{address_of, key_of, lookup};
use crate::helpers::random;
use crate::maps::{self, HostRef, snat};
use crate::verifier::{Done, non_null, opaque};
use crate::{association, frontend, observe};

/// In each of the node's two spans. With 95% of the ports taken, two clients in a million find none.
const DRAWS: u32 = 256;
/// For the rest of a tick in which a client found none, so that a flood of new clients stays cheap.
const FEW_DRAWS: u32 = 16;
const BACKEND_SLOTS: u16 = 256;

/// By backend id, modulo the length: the last tick at which a client found no port.
#[map]
static SNAT_EXHAUSTED: Array<u64> = Array::with_max_entries(BACKEND_SLOTS as u32, 0);

/// Makes the client the holder of a port, and puts that into the context.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_claim_port(packet: &mut PacketContext) -> bool {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return false };
    let Some(exhausted_at) = maps::word(&SNAT_EXHAUSTED, packet.backend % BACKEND_SLOTS) else {
        return false;
    };
    let draws = if exhausted_at.load() == u64::from(host.tick()) { FEW_DRAWS } else { DRAWS };
    for span in 0..2 {
        for _ in 0..draws {
            match ulb_draw_port(packet, span) {
                Draw::Claimed => return true,
                Draw::Taken => {}
                Draw::Hopeless => break,
            }
        }
    }
    exhausted_at.store(host.tick().into());
    false
}

#[repr(u32)]
enum Draw {
    Claimed,
    Taken,
    /// The span is empty.
    Hopeless,
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_draw_port(packet: &mut PacketContext, span: u32) -> Draw {
    non_null(packet).and_then(|packet| draw(packet, span)).unwrap_or(Draw::Hopeless)
}

#[inline(always)]
fn draw(packet: &mut PacketContext, span: u32) -> Option<Draw> {
    let key = key_of(packet)?;
    let pool = snat::pool(key.client.group())?;
    let span = pool.spans[opaque(span) as usize % 2];
    let port = u32::from(span.first) + random().checked_rem(span.count.into())?;
    let frontend = pool.frontends[opaque(random().checked_rem(pool.addresses)?) as usize % MAX_ADDRESSES];
    let Some(address) = address_of(key.client.group(), frontend) else { return Some(Draw::Taken) };
    packet.mapped = Endpoint::new(*address, Port::new(port as u16));
    let (holders, port) = (snat::holders()?, PortKey { server: key.server, mapped: packet.mapped });
    let holder = Holder { client: key.client, made_at: HostRef::get()?.tick(), freed_at: opaque(0) };
    // A lookup takes no lock.
    Some(if holders.get(&port).is_none() && holders.add(&port, &holder) {
        Draw::Claimed
    } else {
        Draw::Taken
    })
}

/// Maps the client to the port that it has claimed. If another CPU was first, the agent frees this one later.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_make_mapping(packet: &mut PacketContext) -> Verdict {
    let Some(packet) = non_null(packet) else { return Verdict::Pass };
    if !add_mapping(packet) {
        return observe::drop(packet, DropReason::NoSnatPort);
    }
    report(packet);
    Verdict::Forward
}

#[inline(never)]
fn add_mapping(packet: &mut PacketContext) -> bool {
    let (Some(host), Some(mappings)) = (HostRef::get(), snat::mappings()) else { return false };
    let (address, port) = (packet.mapped.address, packet.mapped.port());
    let Some(frontend) = frontend::lookup(host, address, port) else { return false };
    let Some(key) = key_of(packet) else { return false };
    let mapping = Mapping { address, port, frontend: frontend.id, made_at: host.tick() };
    if mappings.add(&key, &mapping) {
        return true;
    }
    if let Some(winner) = lookup(&key) {
        packet.mapped = winner.mapped();
        return true;
    }
    // The client had a port on an address that is gone.
    mappings.remove(&key);
    mappings.add(&key, &mapping)
}

/// The agent may have passed the association on before it had a mapping, so it is reported again.
#[inline(never)]
fn report(packet: &PacketContext) -> Done {
    let (Some(frontend), client) = (maps::frontend(packet.frontend), &packet.flow.source) else {
        return Done::Done;
    };
    let Some(value) = association::lookup(&frontend, client) else { return Done::Done };
    let key = frontend.association_key(client.address, client.port());
    observe::ulb_report(&mut TableUpdate::new(key, value), Value::FREE.0)
}
