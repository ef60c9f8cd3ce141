//! Which backend gets a client's packet.

use ulb_layout::learned_ids::is_idle;
use ulb_layout::table::Value;
use ulb_layout::{BackendId, DropReason, Frontend, FrontendFlags, FrontendId};

use crate::{Datapath, PacketContext, PacketFlags, Reason, Verdict};

/// Decides on a packet to `frontend`, as far as an existing association settles it. The context must name
/// no backend yet. After
/// [`Verdict::Undecided`], call [`place_new_client`].
#[inline(always)]
pub fn steer(datapath: &mut impl Datapath, frontend: &Frontend, packet: &mut PacketContext) -> Verdict {
    // The ingress node has made these checks on a packet that it passed on to the home.
    if !packet.is(PacketFlags::FROM_TUNNEL) {
        // Any node serves its own clients, but only a home may make their associations.
        let is_own = packet.is(PacketFlags::FROM_THIS_NODE);
        if frontend.has(FrontendFlags::NOT_INGRESS)
            && !packet.is(PacketFlags::HAIRPIN)
            && !(is_own && datapath.has_other_home(&packet.flow.source, &mut packet.next_node))
        {
            return pass(datapath, Reason::NotIngress);
        }
        if frontend.has(FrontendFlags::RESTRICTED)
            && !datapath.is_in_source_ranges(packet.flow.source.address)
            && !packet.is(PacketFlags::HAIRPIN)
        {
            return refuse(datapath, frontend, packet, DropReason::SourceRange);
        }
        // XDP has charged a packet that it has seen, and an ICMP error is seldom the client's own.
        if frontend.has(FrontendFlags::CLIENT_RATE)
            && !packet.is(PacketFlags::SEEN_BY_XDP | PacketFlags::ICMP_ERROR)
            && !packet.is(PacketFlags::HAIRPIN)
            && !datapath.admit_packet(packet)
        {
            return refuse(datapath, frontend, packet, DropReason::ClientRate);
        }
        if frontend.has(FrontendFlags::VIA_INGRESS) && !is_own {
            datapath.note_arrival();
        }
    }
    if packet.is(PacketFlags::MALFORMED) {
        return drop(datapath, packet, DropReason::Malformed);
    }
    if packet.is(PacketFlags::TTL_EXCEEDED) {
        return Verdict::TtlExceeded;
    }
    if frontend.has(FrontendFlags::OWN_PORTS) {
        packet.flags |= PacketFlags::OWN_PORT;
        return Verdict::Undecided;
    }

    if frontend.has(FrontendFlags::CONNECTION_ID)
        && let Some(named) = datapath.backend_by_connection_id(packet)
    {
        packet.backend = named;
    }
    if !frontend.has(FrontendFlags::PER_PACKET)
        && let Some(association) = datapath.association(&packet.flow.source)
    {
        if frontend.has(FrontendFlags::LEARNS_IDS) && is_led_away(datapath, packet, association) {
            return Verdict::Forward;
        }
        return follow_association(datapath, frontend, packet, association);
    }
    Verdict::Undecided
}

/// Whether [`steer`] does nothing with such a packet but to follow and refresh its association, if it has
/// one. XDP's fast path then does just that, without a context.
#[inline(always)]
pub const fn association_is_enough(frontend: &Frontend, packet: PacketFlags) -> bool {
    const HARMLESS: FrontendFlags =
        FrontendFlags::HOST_ADDRESS.union(FrontendFlags::SERVER_INITIATED).union(FrontendFlags::TAKEN_OVER);
    packet.is_empty() && !frontend.has(HARMLESS.complement())
}

/// What an association becomes when its client sends again.
#[inline(always)]
pub const fn refreshed(backend: BackendId, frontend: FrontendId, now: u32) -> Value {
    Value::new(backend, frontend, now, true)
}

/// A NAT may have given an idle client's port to another, which a learned id then leads to its own backend. The
/// association stays as it is, and so stays idle. An active one is always followed, because two backends may issue one id.
#[inline(always)]
fn is_led_away(datapath: &mut impl Datapath, packet: &mut PacketContext, association: Value) -> bool {
    if !is_idle(association, datapath.now()) {
        return false;
    }
    let Some(backend) = datapath.backend_by_learned_id(packet).filter(|it| *it != association.backend())
    else {
        return false;
    };
    packet.backend = backend;
    datapath.note_steered(packet);
    true
}

/// Anyone can forge a connection id, so one that names another backend steers only this packet, and
/// leaves the association as it is.
#[inline(always)]
fn follow_association(
    datapath: &mut impl Datapath,
    frontend: &Frontend,
    packet: &mut PacketContext,
    old: Value,
) -> Verdict {
    if packet.known_backend().is_none() {
        packet.backend = old.backend();
        datapath.note_reason(Reason::Association);
    } else {
        datapath.note_named(&packet.flow.source, packet.backend, packet.backend == old.backend());
        datapath.note_reason(Reason::ConnectionId);
    }
    // A client's first packet must not establish its association by being decided on twice.
    let made_by_this_packet =
        packet.is(PacketFlags::SEEN_BY_XDP) && !old.established() && old.tick() == datapath.now();
    let new = refreshed(packet.backend, packet.frontend, datapath.now());
    if packet.backend == old.backend() && !made_by_this_packet && !packet.is(PacketFlags::ICMP_ERROR) {
        if new != old {
            datapath.associate(&packet.flow.source, new);
        }
        if frontend.has(FrontendFlags::LEARNS_IDS) {
            datapath.learn_id(packet);
        }
    }
    Verdict::Forward
}

/// Decides on a packet that [`steer`] left undecided. If its connection id named a backend, that is in
/// the context already.
#[inline(always)]
pub fn place_new_client(
    datapath: &mut impl Datapath,
    frontend: &Frontend,
    packet: &mut PacketContext,
) -> Verdict {
    if answers_own_flow(datapath, frontend, packet) {
        return pass(datapath, Reason::OwnFlow);
    }
    if frontend.has(FrontendFlags::PER_PACKET) {
        return place_packet(datapath, packet);
    }
    if !packet.is(PacketFlags::FROM_TUNNEL)
        && datapath.has_other_home(&packet.flow.source, &mut packet.next_node)
    {
        return Verdict::AskHome;
    }
    if packet.is(PacketFlags::ICMP_ERROR) {
        return Verdict::Pass;
    }
    if !datapath.admit_new_client() {
        return drop(datapath, packet, DropReason::NewClientRate);
    }
    if frontend.has(FrontendFlags::LEARNS_IDS)
        && let Some(backend) = datapath.backend_by_learned_id(packet)
    {
        packet.backend = backend;
    }
    let is_named = packet.known_backend().is_some();
    let backend = if is_named { Some(packet.backend) } else { datapath.pick_for_client(&packet.flow.source) };
    let Some(backend) = backend else { return drop(datapath, packet, DropReason::NoBackend) };
    let association = Value::new(backend, packet.frontend, datapath.now(), false);
    let Some(settled) = datapath.associate(&packet.flow.source, association) else {
        return drop(datapath, packet, DropReason::TableBusy);
    };
    if !is_named {
        packet.backend = settled;
    }
    if is_named && frontend.has(FrontendFlags::LEARNS_IDS) {
        datapath.note_steered(packet);
        // A device may send one packet from each address, and the association that had the id first may expire.
        datapath.learn_id(packet);
    } else {
        datapath.note_reason(if is_named { Reason::ConnectionId } else { Reason::Pick });
    }
    Verdict::Forward
}

/// For `affinity.by: None`, which keeps no associations.
#[inline(always)]
fn place_packet(datapath: &mut impl Datapath, packet: &mut PacketContext) -> Verdict {
    if packet.is(PacketFlags::ICMP_ERROR) {
        return Verdict::FanOut;
    }
    if packet.known_backend().is_some() {
        datapath.note_reason(Reason::ConnectionId);
        return Verdict::Forward;
    }
    let Some(backend) = datapath.pick_for_packet() else {
        return drop(datapath, packet, DropReason::NoBackend);
    };
    packet.backend = backend;
    datapath.note_reason(Reason::Pick);
    Verdict::Forward
}

/// Drops the packet, unless it is for the host itself.
#[inline(always)]
fn refuse(
    datapath: &mut impl Datapath,
    frontend: &Frontend,
    packet: &mut PacketContext,
    reason: DropReason,
) -> Verdict {
    if answers_own_flow(datapath, frontend, packet) {
        pass(datapath, Reason::OwnFlow)
    } else {
        drop(datapath, packet, reason)
    }
}

#[inline(always)]
pub(crate) fn answers_own_flow(
    datapath: &mut impl Datapath,
    frontend: &Frontend,
    packet: &PacketContext,
) -> bool {
    frontend.has(FrontendFlags::HOST_ADDRESS) && datapath.has_own_flow(&packet.flow)
}

#[inline(always)]
pub(crate) fn pass(datapath: &mut impl Datapath, reason: Reason) -> Verdict {
    datapath.note_reason(reason);
    Verdict::Pass
}

#[inline(always)]
pub(crate) fn drop(datapath: &mut impl Datapath, packet: &mut PacketContext, reason: DropReason) -> Verdict {
    datapath.count_drop(packet, reason);
    Verdict::Drop
}
