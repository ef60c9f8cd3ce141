//! Which backend gets a packet to one of the backends' own ports. No association is involved.

use ulb_layout::{BackendId, DropReason, Frontend, FrontendFlags};

use crate::steer::{answers_own_flow, drop, pass};
use crate::{Datapath, PacketContext, PacketFlags, Reason, Verdict};

/// What this decision asks of the node, besides [`Datapath`].
pub trait PortOwners: Datapath {
    /// The backend whose block has the packet's destination port.
    fn port_owner(&mut self, packet: &mut PacketContext) -> Option<BackendId>;

    /// Whether the packet's source is an address and port of one of the group's frontends.
    fn is_from_own_group(&mut self, packet: &mut PacketContext) -> bool;

    /// Notes that the packet's sender wrote to this port, if that may be needed. Returns false if the table was busy.
    fn record_peer(&mut self, packet: &mut PacketContext) -> bool;
}

/// Decides on a packet that [`crate::steer`] left undecided with [`PacketFlags::OWN_PORT`].
#[inline(always)]
pub fn steer_by_port(
    datapath: &mut impl PortOwners,
    frontend: &Frontend,
    packet: &mut PacketContext,
) -> Verdict {
    if answers_own_flow(datapath, frontend, packet) {
        return pass(datapath, Reason::OwnFlow);
    }
    if poses_as_hairpin(datapath, frontend, packet) {
        return drop(datapath, packet, DropReason::SourceRange);
    }
    let Some(owner) = datapath.port_owner(packet) else {
        return drop(datapath, packet, DropReason::NoBackendPort);
    };
    packet.backend = owner;
    let is_from_vip = packet.flow.source.address == frontend.address;
    if !is_from_vip && !packet.is(PacketFlags::ICMP_ERROR) && !datapath.record_peer(packet) {
        return drop(datapath, packet, DropReason::TableBusy);
    }
    Verdict::Forward
}

/// Whether such a packet, from the network and not from the VIP, needs nothing but its port's owner. Under
/// [`FrontendFlags::RECORDS_PEERS`] its sender must have a record too. XDP's fast path then does without a context.
#[inline(always)]
pub const fn owner_is_enough(frontend: &Frontend, packet: PacketFlags) -> bool {
    const HARMLESS: FrontendFlags = FrontendFlags::OWN_PORTS
        .union(FrontendFlags::RECORDS_PEERS)
        .union(FrontendFlags::HOST_ADDRESS)
        .union(FrontendFlags::SERVER_INITIATED)
        .union(FrontendFlags::TAKEN_OVER);
    packet.is_empty() && frontend.has(FrontendFlags::OWN_PORTS) && !frontend.has(HARMLESS.complement())
}

/// Whether the source is one that only a hairpin may have. Such a packet would pass for a backend's, and its answer
/// would be a hairpin, so two backends could answer each other for ever.
#[inline(always)]
fn poses_as_hairpin(datapath: &mut impl PortOwners, frontend: &Frontend, packet: &mut PacketContext) -> bool {
    if packet.is(PacketFlags::HAIRPIN | PacketFlags::ICMP_ERROR) {
        return false;
    }
    // On a node's address, the other ports are its sockets'.
    let may_be_own_socket =
        frontend.has(FrontendFlags::HOST_ADDRESS) && packet.is(PacketFlags::FROM_THIS_NODE);
    packet.flow.source.address == frontend.address && !may_be_own_socket
        // A group with a node's address, or with several VIPs, has this flag.
        || frontend.has(FrontendFlags::RECORDS_PEERS) && datapath.is_from_own_group(packet)
}
