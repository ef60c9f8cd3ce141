//! The agent's way to give associations ids. It runs this program on a frame of [`IdsUpdate`]s.

use bytemuck::Zeroable;
use ulb_layout::learned_ids::{HELD, IdsUpdate, LearnedId, SlotNumber};
use ulb_layout::table::Value;

use super::index::{add_to_index, ulb_search_index};
use super::{Holder, ulb_value_at};
use crate::ethernet::ETHERNET;
use crate::maps::learned_ids::RowRef;
use crate::table::ulb_find_slot;
use crate::tc::Skb;
use crate::verifier::{non_null, opaque};

/// Returns how many requests there were.
#[inline(always)]
pub fn merge_batch(skb: &Skb) -> i32 {
    let mut request = IdsUpdate::zeroed();
    for index in 0..IdsUpdate::BATCH {
        if !skb.load((ETHERNET + index * size_of::<IdsUpdate>()) as u32, &mut request) {
            return index as i32;
        }
        let slot = ulb_find_slot(&mut request.key);
        if ulb_merge_row(&mut request, slot) {
            (0..HELD as u32).for_each(|place| _ = ulb_index_id(slot, place));
        }
    }
    IdsUpdate::BATCH as i32
}

/// Returns whether the slot has the request's association.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_merge_row(request: &mut IdsUpdate, slot: u32) -> bool {
    let (Some(request), slot) = (non_null(request), SlotNumber(slot)) else { return false };
    let Some(holder) = Holder::at(slot).filter(|it| it.backend() == request.value.backend()) else {
        return false;
    };
    let is_fresh = request.value.tick() >= Value(ulb_value_at(slot.0)).tick();
    let Some(row) = RowRef::of(slot) else { return false };
    let held = row.read().ids_of(holder.owner());
    let merged = held.merged(request.ids, is_fresh);
    // A needless write could undo a packet's.
    if (0..HELD).any(|place| merged.at(place) != held.at(place)) {
        row.write(row.read().holding(holder.owner(), merged));
    }
    true
}

/// Makes one of the slot's ids lead there, unless it is contested or leads to another backend.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_index_id(slot: u32, place: u32) -> bool {
    let slot = SlotNumber(slot);
    let (Some(holder), Some(row)) = (Holder::at(slot), RowRef::of(slot)) else { return false };
    let ids = row.read().ids_of(holder.owner());
    let (id, is_contested) = match opaque(place) {
        0 => ids.at(0),
        1 => ids.at(1),
        _ => ids.at(2),
    };
    if id == LearnedId::NONE || is_contested {
        return false;
    }
    let led_to = ulb_search_index(slot.is_v4(), holder.group(), id.word());
    (led_to == 0 || led_to == holder.backend()) && add_to_index(slot, holder.group(), id)
}
