//! Whether a backend's packet gets reverse NAT, and from which frontend it then leaves.

use ulb_decide::{PacketContext, PacketFlags, Verdict};
use ulb_layout::learned_ids::is_idle;
use ulb_layout::table::Value;
use ulb_layout::{
    Address, Backend, DropReason, Frontend, FrontendFlags, HomeFlags, Location, Prefix, UpdateFlags,
};

use crate::maps::{self, Entry, HostRef};
use crate::own_client::{own_interface, ulb_is_own_client};
use crate::reply_source::{
    answering_backend, ulb_frontend_just_used, ulb_leave_from_vip_of, ulb_may_outrun_copy,
};
use crate::verifier::non_null;
use crate::{association, frontend, home, observe, own_ports, reply_record};

/// The hook that saw a packet, which limits the backends that can have sent it.
#[repr(u8)]
#[derive(Clone, Copy)]
pub enum Origin {
    /// It came in on an uplink, perhaps from an outside server.
    Uplink,
    /// The host itself sent it, perhaps for a pod on the host's network.
    Host,
    /// It came in on an interface toward pods.
    Pod,
    /// It is leaving the node, and came from no uplink. Either the pod network took it past the pod's hook, or
    /// conntrack may have undone a NAT since, so that a reply record fits now.
    Forwarded,
}

/// Decides on a packet that may be a backend's. `ifindex` is the interface by which it came.
#[inline(always)]
pub fn decide(packet: &mut PacketContext, origin: Origin, ifindex: u32) -> Verdict {
    match ulb_decide_by_reply_record(packet, origin, ifindex) {
        Verdict::Undecided if packet.is(PacketFlags::OWN_PORT) => own_ports::reply::decide(packet),
        Verdict::Undecided if packet.is(PacketFlags::REVOKED) => decide_after_revocation(packet),
        // The other rules have had their turn on the pod's interface.
        Verdict::Undecided if matches!(origin, Origin::Forwarded) && came_by_its_hook(packet, ifindex) => {
            Verdict::Pass
        }
        Verdict::Undecided => ulb_decide_by_association(packet),
        verdict => verdict,
    }
}

#[inline(always)]
fn came_by_its_hook(packet: &PacketContext, ifindex: u32) -> bool {
    maps::backend(packet.backend).is_some_and(
        |it| matches!(it.reply_location(), Location::Local(Some(link)) if link.has_seen(ifindex)),
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_decide_by_reply_record(
    packet: &mut PacketContext,
    origin: Origin,
    ifindex: u32,
) -> Verdict {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return Verdict::Pass };
    let Some(sender) = frontend::sender(host, &packet.flow.source) else { return Verdict::Pass };
    let Some(backend) = answering_backend(&packet.flow.source, sender.frontend, sender.backend)
        .filter(|backend| lies_toward(backend, origin, ifindex))
    else {
        return Verdict::Pass;
    };
    (packet.frontend, packet.backend) = (sender.frontend, backend.id);
    if own_ports::reply::has_own_ports(host, sender.frontend) {
        packet.flags |= PacketFlags::OWN_PORT;
        return Verdict::Undecided;
    }

    if backend.needs_reply_record() {
        let record = reply_record::lookup(&packet.flow);
        if answering_backend(&packet.flow.source, record.frontend(), record.backend()).is_some() {
            (packet.frontend, packet.backend) = (record.frontend(), record.backend());
            packet.flags |= PacketFlags::HAS_REPLY_RECORD;
            let is_revoked = record.is_revoked() && !packet.is(PacketFlags::ICMP_ERROR);
            packet.flags.set(PacketFlags::REVOKED, is_revoked);
            return if is_revoked
                || may_have_outlived_its_association(host, packet, record)
                || !host.is_just_now(record.tick()) && ulb_has_moved_since(packet, record.tick())
            {
                Verdict::Undecided
            } else {
                forward(packet)
            };
        }
        if reply_record::is_bypass(host, record, backend.id) {
            reply_record::refresh_bypass(host, &packet.flow, record);
            return Verdict::Pass;
        }
    }
    // An absent backend's address may be another pod's by now, so only a record speaks for its packets.
    if backend.is_absent() || backend.is_local() && maps::is_in_cluster(packet.flow.destination.address) {
        return Verdict::Pass;
    }
    if backend.needs_reply_record()
        && reply_record::ulb_has_lost_client(packet)
        && ulb_frontend_just_used(packet) == 0
    {
        packet.flags |= PacketFlags::REVOKED;
    }
    Verdict::Undecided
}

/// Decides on a packet that no reply record settles. The context has its backend, and the frontend that it
/// leaves from unless the association names another.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_decide_by_association(packet: &mut PacketContext) -> Verdict {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return Verdict::Pass };
    let Some(frontend) = maps::frontend(packet.frontend) else { return Verdict::Pass };
    let is_per_packet = frontend.has(FrontendFlags::PER_PACKET);
    let association =
        if is_per_packet { None } else { association::lookup(&frontend, &packet.flow.destination) };
    let last_used = match association {
        Some(association)
            if association.backend() == packet.backend
                || may_be_steered_elsewhere(&frontend, packet, is_idle(association, host.tick())) =>
        {
            Some(association.frontend())
        }
        _ if packet.is(PacketFlags::HAS_REPLY_RECORD) => None,
        // A reply from another of the backend's ports has no record of its own, and may outrun the association.
        _ => Some(ulb_frontend_just_used(packet)).filter(|frontend| *frontend != 0),
    };
    match last_used {
        Some(last_used) => {
            if last_used != packet.frontend && !packet.is(PacketFlags::HAS_REPLY_RECORD) {
                ulb_leave_from_vip_of(packet, last_used);
            }
            forward(packet)
        }
        None if is_per_packet || packet.is(PacketFlags::ICMP_ERROR) => Verdict::Pass,
        None if association.is_some() => observe::drop(packet, DropReason::WrongBackend),
        None => decide_for_unknown_client(host, packet, frontend),
    }
}

/// Whether a connection id may have led the client to this outside server through another node, which then has
/// the only record of that. A learned id leads only an idle client away, and leaves no record on any node.
#[inline(always)]
fn may_be_steered_elsewhere(frontend: &Frontend, packet: &PacketContext, is_idle: bool) -> bool {
    (frontend.has(FrontendFlags::CONNECTION_ID) && frontend.vni != 0
        || frontend.has(FrontendFlags::LEARNS_IDS) && is_idle)
        && !packet.is(PacketFlags::REVOKED)
        && maps::backend(packet.backend).is_some_and(|it| matches!(it.location(), Location::Outside(_)))
}

/// The client's association has ended, and the client may have a new one. If that is not with this backend,
/// the packet is dropped: left alone, it would reach the client from the backend's own address.
#[inline(always)]
fn decide_after_revocation(packet: &mut PacketContext) -> Verdict {
    if ulb_only_home_knows(packet) {
        return Verdict::AskHome;
    }
    match ulb_decide_by_association(packet) {
        Verdict::Pass => observe::drop(packet, DropReason::WrongBackend),
        verdict => verdict,
    }
}

/// Whether the client's home is another node, and this node has no copy of the association that it can trust.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_only_home_knows(packet: &mut PacketContext) -> bool {
    let Some(packet) = non_null(packet) else { return false };
    let Some(frontend) = maps::frontend(packet.frontend) else { return false };
    let home = home::lookup(&frontend, &packet.flow.destination, &mut packet.next_node);
    home.is_elsewhere
        && !(home.flags.contains(HomeFlags::HAS_COPIES)
            && association::lookup(&frontend, &packet.flow.destination).is_some())
}

/// Whether the client has used another backend after this tick. Nobody revokes a record when its association
/// is evicted.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_has_moved_since(packet: &mut PacketContext, tick: u32) -> bool {
    let Some(packet) = non_null(packet).filter(|packet| !packet.is(PacketFlags::ICMP_ERROR)) else {
        return false;
    };
    // With these, a client may rightly use more backends than its association names.
    let frontend = maps::frontend(packet.frontend)
        .filter(|it| !it.has(FrontendFlags::CONNECTION_ID | FrontendFlags::PER_PACKET));
    frontend
        .and_then(|frontend| association::lookup(&frontend, &packet.flow.destination))
        .is_some_and(|association| association.backend() != packet.backend && association.tick() > tick)
}

/// The home may know the client, or `serverInitiated` may let the backend speak first.
#[inline(always)]
fn decide_for_unknown_client(
    host: HostRef,
    packet: &mut PacketContext,
    frontend: Entry<Frontend>,
) -> Verdict {
    let is_in_cluster = maps::is_in_cluster(packet.flow.destination.address);
    if packet.is(PacketFlags::MALFORMED) || is_in_cluster && !ulb_is_own_client(&mut packet.flow.destination)
    {
        return Verdict::Pass;
    }
    let client = &packet.flow.destination;
    // A backend that writes to a VIP is that balancer's client.
    let may_speak_first = !is_in_cluster
        && may_speak_first(&frontend, client.address)
        && frontend::lookup(host, client.address, client.port()).is_none();
    if !packet.is(PacketFlags::FROM_TUNNEL) {
        let home = home::lookup(&frontend, client, &mut packet.next_node);
        // An outside server's first reply may get here before the association's replica does.
        let is_pod = maps::backend(packet.backend).is_some_and(|it| it.is_local());
        let may_lack_copy = !is_pod || !home.flags.contains(HomeFlags::HAS_COPIES);
        if home.is_elsewhere && (may_speak_first || may_lack_copy || ulb_may_outrun_copy(packet)) {
            let is_bypass = reply_record::is_bypass(host, reply_record::lookup(&packet.flow), packet.backend);
            return if is_bypass { Verdict::Pass } else { Verdict::AskHome };
        }
    }
    if !may_speak_first {
        return Verdict::Pass;
    }
    if packet.is(PacketFlags::TTL_EXCEEDED) {
        return Verdict::TtlExceeded;
    }
    let value = Value::new(packet.backend, frontend.id, host.tick(), true);
    match association::update(&frontend, &packet.flow.destination, value, UpdateFlags::empty()) {
        None => observe::drop(packet, DropReason::TableBusy),
        Some(winner) if winner == packet.backend => Verdict::Forward,
        Some(_) => observe::drop(packet, DropReason::WrongBackend),
    }
}

/// If the association has expired, the backend is speaking first, and needs a new one. No association
/// expires within one period, which is at most a quarter of the idle timeout.
#[inline(always)]
fn may_have_outlived_its_association(host: HostRef, packet: &PacketContext, record: Value) -> bool {
    maps::frontend(packet.frontend).is_some_and(|frontend| {
        host.tick().saturating_sub(record.tick()) > 1 << (frontend.period_shift & 15)
            && !frontend.has(FrontendFlags::CONNECTION_ID)
            && !packet.is(PacketFlags::ICMP_ERROR | PacketFlags::MALFORMED)
            && may_speak_first(&frontend, packet.flow.destination.address)
            && !maps::is_in_cluster(packet.flow.destination.address)
    })
}

#[inline(always)]
pub fn may_speak_first(frontend: &Frontend, client: Address) -> bool {
    frontend.has(FrontendFlags::SERVER_INITIATED)
        && maps::longest_match(&maps::RANGES, &Prefix::host(Prefix::targets_scope(frontend.group), client))
            .is_some()
}

#[inline(always)]
pub fn forward(packet: &mut PacketContext) -> Verdict {
    if packet.is(PacketFlags::MALFORMED) {
        observe::drop(packet, DropReason::Malformed)
    } else if packet.is(PacketFlags::TTL_EXCEEDED) {
        Verdict::TtlExceeded
    } else {
        Verdict::Forward
    }
}

#[inline(always)]
fn lies_toward(backend: &Backend, origin: Origin, ifindex: u32) -> bool {
    match (origin, backend.reply_location()) {
        (Origin::Uplink, Location::Outside(_)) | (Origin::Host, Location::Local(_)) => true,
        (Origin::Pod, Location::Local(Some(link))) => link.may_receive_from(ifindex),
        // A masquerade can give any pod's packet the address and port of a backend on the host's network.
        (Origin::Forwarded, Location::Local(link)) => {
            link.is_some() || own_interface(&backend.address).is_none()
        }
        _ => false,
    }
}
