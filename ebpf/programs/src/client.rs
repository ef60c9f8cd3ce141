//! Where a client's packet goes.

use ulb_layout::table::{Key, Value};
use ulb_layout::{
    Backend, BackendId, DropReason, Frontend, FrontendId, PICKS_PER_PAGE, PageKey, Port, Prefix,
};

use crate::atomic::Word;
use crate::maps::{self, Entry, Host};
use crate::own_flow;
use crate::packet::{End, Packet};
use crate::table::{Associations, ReplyRecords};

/// Why a packet goes to no backend.
#[derive(Clone, Copy)]
pub enum Refusal {
    NotOurs,
    Drop(DropReason),
}

impl From<DropReason> for Refusal {
    #[inline(always)]
    fn from(reason: DropReason) -> Self {
        Self::Drop(reason)
    }
}

#[inline(always)]
pub fn key<const F: usize>(frontend: &Frontend, packet: Packet<F>, client: End) -> Key<F> {
    Key::association(
        frontend.pool,
        packet.address(client),
        Port(packet.port(client).0 & frontend.client_port_mask),
    )
}

/// Finds or makes the association of a packet to `frontend`, of which `received` bytes came.
#[inline(always)]
pub fn steer<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    received: u32,
) -> Result<Entry<Backend>, Refusal> {
    if frontend.flags & (Frontend::NOT_INGRESS | Frontend::RESTRICTED) != 0 {
        admit(host, packet, &frontend, frontend.id)?;
    }
    if !packet.fits(received) {
        return Err(DropReason::Malformed.into());
    }
    if packet.is_expired() {
        return Err(DropReason::Expired.into());
    }
    let key = key(&frontend, packet, End::Source);
    if let Some((slot, value)) = Associations::<F>::glance(host, &key)
        && let Some(backend) = maps::live_backend(value.backend(), &frontend)
    {
        slot.update(value, Value::new(backend.id, frontend.id, host.tick, true));
        return Ok(backend);
    }
    let id = find_or_make(host, packet, &frontend, frontend.id)?;
    maps::live_backend(id, &frontend).ok_or(DropReason::NoBackend.into())
}

#[inline(never)]
fn admit<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: &Frontend,
    id: FrontendId,
) -> Result<(), Refusal> {
    if frontend.flags & Frontend::NOT_INGRESS != 0 {
        return Err(Refusal::NotOurs);
    }
    let client = Prefix::host(frontend.pool.into(), packet.address(End::Source));
    if maps::longest_match(&maps::SOURCE_RANGES, &client).is_some() {
        Ok(())
    } else if own_flow::is_answer(host, packet, frontend, id) {
        Err(Refusal::NotOurs)
    } else {
        Err(DropReason::SourceRange.into())
    }
}

/// The backend that the client at this end has, if that one is live. Changes nothing.
#[inline(always)]
pub fn associated<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: &Frontend,
    client: End,
) -> Option<Entry<Backend>> {
    let (_, value) = Associations::<F>::find(host, &key(frontend, packet, client))?;
    maps::live_backend(value.backend(), frontend)
}

#[inline(never)]
fn find_or_make<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: &Frontend,
    id: FrontendId,
) -> Result<BackendId, Refusal> {
    let key = key(frontend, packet, End::Source);
    if let Some((slot, value)) = Associations::<F>::find(host, &key)
        && maps::live_backend(value.backend(), frontend).is_some()
    {
        slot.update(value, Value::new(value.backend(), id, host.tick, true));
        return Ok(value.backend());
    }
    if own_flow::is_answer(host, packet, frontend, id) {
        return Err(Refusal::NotOurs);
    }
    Ok(associate(host, &key, frontend, Value::new(0, id, host.tick, false))?)
}

/// Makes the association `wanted`, with a pick if it names no backend. If another CPU was first,
/// that one's stands. Returns the backend that the client ends up with.
#[inline(never)]
pub fn associate<const F: usize>(
    host: Host,
    key: &Key<F>,
    frontend: &Frontend,
    wanted: Value,
) -> Result<BackendId, DropReason> {
    let made = Associations::<F>::locked(host, key, || {
        let found = Associations::<F>::find(host, key);
        if let Some((_, value)) = found
            && maps::live_backend(value.backend(), frontend).is_some()
        {
            return Ok(value.backend());
        }
        let backend = if wanted.backend() == 0 { pick(key, frontend) } else { wanted.backend() };
        if backend == 0 {
            return Err(DropReason::NoBackend);
        }
        let established = wanted.established() || found.is_some();
        let value = Value::new(backend, wanted.frontend(), wanted.tick(), established);
        let stored = found.is_some_and(|(slot, old)| slot.update(old, value))
            || Associations::<F>::insert(host, key, value);
        if stored { Ok(backend) } else { Err(DropReason::TableBusy) }
    });
    made.unwrap_or(Err(DropReason::TableBusy))
}

/// A live backend for a new client, or 0.
#[inline(never)]
fn pick<const F: usize>(key: &Key<F>, frontend: &Frontend) -> BackendId {
    let index = || {
        let pool = *maps::POOLS.get(frontend.pool.into())?;
        if pool.picks == 0 {
            None
        } else if pool.round_robin == 0 {
            let (client, port) = key.client();
            Some(pool.hashed_pick(client, port) as usize)
        } else {
            // SAFETY: an aligned word that is a map's value.
            let turns = unsafe { Word::new(maps::TURNS.get_ptr_mut(frontend.pool.into())?) };
            Some((turns.add(1) % u64::from(pool.picks)) as usize)
        }
    };
    let backend = index().and_then(|index| {
        let page =
            maps::get(&maps::PICKS, &PageKey { pool: frontend.pool, page: (index / PICKS_PER_PAGE) as u16 })?;
        maps::live_backend(page[index % PICKS_PER_PAGE], frontend)
    });
    backend.map_or(0, |backend| backend.id)
}

/// The backend's port for this packet, once the backend's answer is sure to find its way out.
#[inline(always)]
pub fn prepare_delivery<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
) -> Result<Port, DropReason> {
    let port = backend.port_for(&frontend);
    if port == Port::NONE {
        return Err(DropReason::NoBackendPort);
    }
    if backend.needs_reply_record != 0
        && !record_reply(host, packet, &backend, port, Value::new(backend.id, frontend.id, host.tick, false))
    {
        return Err(DropReason::TableBusy);
    }
    Ok(port)
}

#[inline(never)]
fn record_reply<const F: usize>(
    host: Host,
    packet: Packet<F>,
    backend: &Backend,
    port: Port,
    first: Value,
) -> bool {
    let key = Key::reply_record(backend.address, port, packet.address(End::Source), packet.port(End::Source));
    if let Some((slot, old)) = ReplyRecords::find(host, &key) {
        // If this fails, another packet of the same client has just written the record.
        slot.update(old, Value::new(first.backend(), first.frontend(), first.tick(), true));
        return true;
    }
    let insert = || ReplyRecords::find(host, &key).is_some() || ReplyRecords::insert(host, &key, first);
    ReplyRecords::locked(host, &key, insert) == Some(true)
}
