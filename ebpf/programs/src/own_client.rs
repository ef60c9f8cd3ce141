//! Clients on this node: its own sockets, and its pods'.
//!
//! They are noted as their packets leave, after any masquerade. To pass for one, a forged packet must name the
//! port of a socket that has lately sent to a frontend.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::{Address, Endpoint, NodeRoute, OwnFlow};

use crate::maps::snat::InnerMap;
use crate::maps::{self, HostRef};
use crate::verifier::{Done, non_null};

/// Really an array of one LRU map, which exists while there is a balancer. Its value is the tick of the client's last
/// packet to a frontend.
#[map]
static OWN_CLIENTS_AT: Array<u32> = Array::pinned(1, 0);

#[inline(always)]
fn own_clients() -> Option<InnerMap<Endpoint, u32>> {
    InnerMap::at(&OWN_CLIENTS_AT)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_note_own_client(client: &mut Endpoint) -> Done {
    let (Some(&mut client), Some(host)) = (non_null(client), HostRef::get()) else { return Done::Done };
    let Some(clients) = own_clients() else { return Done::Done };
    // At worst the entry was just reused, and holds another client's tick.
    if clients.get(&client) != Some(&host.tick()) {
        // The map evicts to make room.
        clients.put(&client, &host.tick());
    }
    Done::Done
}

/// Whether a socket on this node has lately sent to a frontend from this address and port.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_is_own_client(client: &mut Endpoint) -> bool {
    let (Some(&mut client), Some(host)) = (non_null(client), HostRef::get()) else { return false };
    own_clients()
        .and_then(|clients| clients.get(&client))
        .is_some_and(|sent_at| OwnFlow::is_open(*sent_at, host.tick()))
}

/// The interface that has this address, if it is one of the host's.
#[inline(always)]
pub fn own_interface(address: &Address) -> Option<u32> {
    Some(interface_or_0(address)).filter(|interface| *interface != 0)
}

/// It is not inlined, so that its copy of the key is not in each caller's stack frame.
#[inline(never)]
fn interface_or_0(address: &Address) -> u32 {
    maps::get(&maps::NODES, address).and_then(NodeRoute::own_interface).unwrap_or(0)
}
