//! Flows that the host opened, or masqueraded, from an address and port that is also a frontend.
//! Their answers are not a client's packets.

use ulb_layout::{Frontend, FrontendId, OwnFlow};

use crate::maps::{self, Host};
use crate::packet::{End, Packet};
use crate::{client, frontend};

#[inline(always)]
fn key<const F: usize>(packet: Packet<F>, remote: End, frontend: FrontendId) -> OwnFlow {
    OwnFlow { remote: packet.address(remote), remote_port: packet.port(remote), frontend, reserved: 0 }
}

/// Remembers a packet on its way out, unless it is a backend's answer to a client.
#[inline(always)]
pub fn note<const F: usize>(host: Host, packet: Packet<F>) {
    if let Some(frontend) = frontend::at(host, packet, End::Source)
        && frontend.flags & Frontend::HOST_ADDRESS != 0
        && client::associated(host, packet, &frontend, End::Destination).is_none()
    {
        // The map evicts to make room, and the flow's next packet tries again.
        let _ = maps::OWN_FLOWS.insert(key(packet, End::Destination, frontend.id), host.tick, 0);
    }
}

#[inline(always)]
pub fn is_answer<const F: usize>(host: Host, packet: Packet<F>, frontend: &Frontend, id: FrontendId) -> bool {
    if frontend.flags & Frontend::HOST_ADDRESS == 0 {
        return false;
    }
    // SAFETY: at worst the entry was just reused, and holds another flow's tick.
    let sent = unsafe { maps::OWN_FLOWS.get(key(packet, End::Source, id)) };
    sent.is_some_and(|sent| host.tick.wrapping_sub(*sent) <= OwnFlow::LIFETIME)
}
