//! Learning connection ids from clients' packets, and finding a backend by one. XDP and TC share this.

mod index;
mod merge;

use ulb_decide::{PacketContext, PacketFlags};
use ulb_layout::learned_ids::{IdRow, LearnedId, SlotNumber, owner};
use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendId, Decision, GroupId, TableUpdate, UpdateFlags};

use self::index::{add_to_index, ulb_follow_entry, ulb_search_index};
pub use self::merge::merge_batch;
use crate::maps::learned_ids::{IdEvent, RowRef, count};
use crate::maps::{self, HostRef};
use crate::observe;
use crate::table::{Associations, NO_SLOT, ulb_find_slot};
use crate::verifier::{Done, non_null};

/// For each client. The last report has the agent look again after the tick, so made-up ids can't flood it.
const REPORTS_PER_TICK: u8 = 4;

/// The association in a slot, as far as its ids need it. It fits the one register that a BPF function returns.
#[derive(Clone, Copy)]
struct Holder(u64);

impl Holder {
    #[inline(always)]
    fn at(slot: SlotNumber) -> Option<Self> {
        Some(Self(ulb_holder_at(slot.0))).filter(|holder| holder.backend() != 0)
    }

    #[inline(always)]
    fn backend(self) -> BackendId {
        self.0 as BackendId
    }

    #[inline(always)]
    fn group(self) -> GroupId {
        (self.0 >> 16) as GroupId
    }

    #[inline(always)]
    fn owner(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A [`Holder`], or 0 unless the slot has an association whose backend is live.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_holder_at(slot: u32) -> u64 {
    let slot = SlotNumber(slot);
    if slot.is_v4() { holder_at::<1>(slot) } else { holder_at::<3>(slot) }.unwrap_or(0)
}

#[inline(always)]
fn holder_at<const F: usize>(slot: SlotNumber) -> Option<u64> {
    let (key, value) = Associations::<F>::entry_at(slot)?;
    let backend = maps::backend_of(key.group(), value.backend())?.id;
    let owner = owner(key.hash(HostRef::get()?.secret()), backend);
    Some(u64::from(owner) << 32 | u64::from(key.group()) << 16 | u64::from(backend))
}

#[inline(always)]
fn id_in(packet: &PacketContext) -> Option<(GroupId, LearnedId)> {
    let group = maps::frontend(packet.frontend)?.group;
    let format = maps::GROUPS.get(group.into())?.connection_id;
    Some((group, format.learned_id(&(&packet.payload, packet.payload_length))?))
}

#[inline(always)]
fn key_of(packet: &PacketContext) -> Option<Key<3>> {
    let client = &packet.flow.source;
    Some(maps::frontend(packet.frontend)?.association_key(client.address, client.port()))
}

/// The slot of the sender's association, or [`NO_SLOT`].
#[inline(never)]
fn own_slot(packet: &PacketContext) -> u32 {
    key_of(packet).map_or(NO_SLOT, |mut key| ulb_find_slot(&mut key))
}

/// The backend of the sender's association if that holds the packet's id, else of the one to which the index leads, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_find_by_learned_id(packet: &mut PacketContext) -> BackendId {
    let Some(packet) = non_null(packet) else { return 0 };
    let Some((group, id)) = id_in(packet) else { return 0 };
    let slot = SlotNumber(own_slot(packet));
    if let Some(own) = Holder::at(slot)
        && RowRef::of(slot).is_some_and(|row| row.read().ids_of(own.owner()).contains(id))
    {
        return own.backend();
    }
    ulb_search_index(packet.flow.source.address.is_v4(), group, id.word())
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_learn_id(packet: &mut PacketContext) -> Done {
    if let Some(packet) = non_null(packet) {
        learn(packet);
    }
    Done::Done
}

#[inline(always)]
fn learn(packet: &PacketContext) -> Option<()> {
    let (_, id) = id_in(packet)?;
    let slot = own_slot(packet);
    let learned = ulb_hold_id(slot, id.word());
    if learned != 0 {
        ulb_index_new_id(slot, id.word());
    }
    match learned {
        1..REPORTS_PER_TICK => report(packet, slot, UpdateFlags::empty()),
        REPORTS_PER_TICK => report(packet, slot, UpdateFlags::SWITCHED),
        _ => return None,
    };
    Some(())
}

/// Gives the slot's association an id. Returns how many it has learned in this tick, or 0 if it had this one already.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_hold_id(slot: u32, id: u64) -> u8 {
    hold(SlotNumber(slot), id).unwrap_or(0)
}

#[inline(always)]
fn hold(slot: SlotNumber, id: u64) -> Option<u8> {
    let (holder, id) = (Holder::at(slot)?, LearnedId::new(id)?);
    if RowRef::of(slot)?.read().ids_of(holder.owner()).contains(id) {
        return None;
    }
    let led_to = ulb_search_index(slot.is_v4(), holder.group(), id.word());
    let is_contested = led_to != 0 && led_to != holder.backend();
    let learned = push(slot, holder, id, is_contested);
    count(holder.group(), IdEvent::Learned);
    if is_contested {
        count(holder.group(), IdEvent::Contested);
    }
    Some(learned)
}

/// Lists the slot's association under the id, unless that is contested. Within [`hold`], this would take too much stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_index_new_id(slot: u32, id: u64) -> Done {
    let slot = SlotNumber(slot);
    if let (Some(holder), Some(id)) = (Holder::at(slot), LearnedId::new(id))
        && ulb_follow_entry(slot.0, holder.group(), id.word()) != 0
        && !add_to_index(slot, holder.group(), id)
    {
        count(holder.group(), IdEvent::Unindexed);
    }
    Done::Done
}

#[inline(never)]
fn push(slot: SlotNumber, holder: Holder, id: LearnedId, is_contested: bool) -> u8 {
    let (Some(host), Some(row)) = (HostRef::get(), RowRef::of(slot)) else { return 0 };
    let (old, learned_at) = (row.read(), host.tick() as u16);
    let goes_on = old.owner == holder.owner() && old.learned_at == learned_at;
    let learned = if goes_on { old.learned.saturating_add(1) } else { 1 };
    let ids = old.ids_of(holder.owner()).with(id, is_contested);
    row.write(IdRow { learned, learned_at, ..old.holding(holder.owner(), ids) });
    learned
}

/// The agent reads the ids itself when it passes the association on.
#[inline(never)]
fn report(packet: &PacketContext, slot: u32, flags: UpdateFlags) -> Done {
    let value = Value(ulb_value_at(slot));
    let Some(key) = key_of(packet) else { return Done::Done };
    observe::ulb_report(&mut TableUpdate::new(key, value).with(flags), Value::FREE.0)
}

/// The value of the slot's association, or [`Value::FREE`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_value_at(slot: u32) -> u64 {
    let slot = SlotNumber(slot);
    if slot.is_v4() {
        Associations::<1>::entry_at(slot).map_or(0, |(_, value)| value.0)
    } else {
        Associations::<3>::entry_at(slot).map_or(0, |(_, value)| value.0)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_note_steered(packet: &mut PacketContext) -> Done {
    let (Some(packet), Some(host)) = (non_null(packet), HostRef::get()) else { return Done::Done };
    // XDP has noted a packet that it left to TC.
    if let Some(frontend) = maps::frontend(packet.frontend).filter(|_| !packet.is(PacketFlags::SEEN_BY_XDP)) {
        count(frontend.group, IdEvent::Steered);
        observe::trace_packet(host, Decision::SteeredById, packet);
    }
    Done::Done
}
