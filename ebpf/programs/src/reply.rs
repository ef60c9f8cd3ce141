//! What becomes of a backend's packet.

use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, DropReason, Frontend};

use crate::client;
use crate::maps::{self, Entry, Host};
use crate::observe;
use crate::packet::{End, Packet};
use crate::table::ReplyRecords;

pub enum Fate {
    LeftAlone,
    /// Already counted.
    Dropped,
    /// The frontend becomes its source.
    Rewritten(Entry<Frontend>, Entry<Backend>),
}

const LEFT_ALONE: u32 = 0;
const DROPPED: u32 = 1;

/// `path` is the kind of backend that may send on this hook.
#[inline(always)]
pub fn fate<const F: usize>(host: Host, packet: Packet<F>, path: u8, received: u32) -> Fate {
    let ids = decide(host, packet, path, received);
    if ids == DROPPED {
        return Fate::Dropped;
    }
    let entries = || {
        let frontend =
            Entry::at(&maps::FRONTENDS, (ids >> 16) as u16).filter(|frontend| frontend.pool != 0)?;
        Some(Fate::Rewritten(frontend, maps::live_backend(ids as u16, &frontend)?))
    };
    if ids == LEFT_ALONE { Fate::LeftAlone } else { entries().unwrap_or(Fate::LeftAlone) }
}

/// A [`Fate`] in one register: the frontend's id above the backend's, or one of the two constants.
#[inline(never)]
fn decide<const F: usize>(host: Host, packet: Packet<F>, path: u8, received: u32) -> u32 {
    let Some(sender) = maps::get(&maps::SENDERS, &packet.endpoint(End::Source)) else { return LEFT_ALONE };
    let Some((frontend, backend)) = answering(packet, sender.frontend, sender.backend) else {
        return LEFT_ALONE;
    };
    if backend.path != path {
        return LEFT_ALONE;
    }
    let drop = |reason| {
        observe::dropped(packet, reason, frontend.id, backend.id);
        DROPPED
    };
    let rewrite = |frontend: u16, backend: u16| {
        if packet.fits(received) {
            u32::from(frontend) << 16 | u32::from(backend)
        } else {
            drop(DropReason::Malformed)
        }
    };

    if backend.needs_reply_record != 0 {
        let (client, port) = (packet.address(End::Destination), packet.port(End::Destination));
        let key = Key::reply_record(backend.address, packet.port(End::Source), client, port);
        if let Some((_, record)) = ReplyRecords::find(host, &key)
            && answering(packet, record.frontend(), record.backend()).is_some()
        {
            return rewrite(record.frontend(), record.backend());
        }
    }
    // With no record, a pod's client came by a ClusterIP, a NodePort or the pod's own address.
    if path != Backend::OUTSIDE {
        return LEFT_ALONE;
    }
    let owner = match client::associated(host, packet, &frontend, End::Destination) {
        Some(owner) => Ok(owner.id),
        None if !may_speak_first(packet, &frontend) => return LEFT_ALONE,
        None if !packet.fits(received) => Err(DropReason::Malformed),
        None => {
            let key = client::key(&frontend, packet, End::Destination);
            client::associate(host, &key, &frontend, Value::new(backend.id, frontend.id, host.tick, true))
        }
    };
    match owner {
        Ok(owner) if owner == backend.id => rewrite(frontend.id, backend.id),
        Ok(_) => drop(DropReason::WrongBackend),
        Err(reason) => drop(reason),
    }
}

/// The two entries, if the packet comes from where that backend answers for that frontend.
#[inline(always)]
fn answering<const F: usize>(
    packet: Packet<F>,
    frontend: u16,
    backend: u16,
) -> Option<(Entry<Frontend>, Entry<Backend>)> {
    let frontend = Entry::at(&maps::FRONTENDS, frontend).filter(|frontend| frontend.pool != 0)?;
    let backend = maps::live_backend(backend, &frontend)?;
    (backend.address == packet.address(End::Source)
        && backend.port_for(&frontend) == packet.port(End::Source))
    .then_some((frontend, backend))
}

#[inline(always)]
fn may_speak_first<const F: usize>(packet: Packet<F>, frontend: &Frontend) -> bool {
    frontend.flags & Frontend::SERVER_INITIATED != 0
        && maps::get(&maps::NODES, &packet.address(End::Destination)).is_none()
}
