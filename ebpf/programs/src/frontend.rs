//! Finding the frontend for a VIP and port.

use ulb_layout::{Frontend, FrontendId};

use crate::maps::{self, Entry, Host};
use crate::packet::{End, Packet};

/// The frontend at this end of the packet. A hash lookup would cost as much as all the rest of the
/// common path, so the last answer is tried first.
#[inline(always)]
pub fn at<const F: usize>(host: Host, packet: Packet<F>, end: End) -> Option<Entry<Frontend>> {
    let checked = |id| {
        Entry::at(&maps::FRONTENDS, id).filter(|frontend| {
            frontend.port == packet.port(end) && frontend.address == packet.address(end) && frontend.pool != 0
        })
    };
    checked(host.hint(packet.address(end), packet.port(end))).or_else(|| checked(look_up(host, packet, end)))
}

#[inline(never)]
fn look_up<const F: usize>(host: Host, packet: Packet<F>, end: End) -> FrontendId {
    // Spelled out, so that each offset into the packet is a constant.
    let vip = match end {
        End::Source => packet.endpoint(End::Source),
        End::Destination => packet.endpoint(End::Destination),
    };
    let Some(&id) = maps::get(&maps::FRONTEND_INDEX, &vip) else { return 0 };
    host.set_hint(vip.address, vip.port(), id);
    id
}
