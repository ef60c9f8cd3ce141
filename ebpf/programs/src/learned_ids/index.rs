//! From an id to the association that holds it. An entry that is in use is never replaced.

use ulb_layout::learned_ids::{INDEX_ENTRIES, IndexEntry, LearnedId, SlotNumber};
use ulb_layout::table::CANDIDATES;
use ulb_layout::{BackendId, GroupId};

use super::Holder;
use crate::maps::HostRef;
use crate::maps::learned_ids::{IdBucketRef, RowRef};
use crate::table::Associations;

#[inline(always)]
fn hash(group: GroupId, id: u64) -> Option<u64> {
    Some(LearnedId::new(id)?.hash(group, HostRef::get()?.secret()))
}

#[inline(always)]
fn bucket(is_v4: bool, hash: u64, candidate: usize) -> Option<IdBucketRef> {
    let geometry = if is_v4 { Associations::<1>::geometry() } else { Associations::<3>::geometry() };
    IdBucketRef::at(is_v4, geometry.bucket(hash, candidate))
}

/// The backend to which the id leads, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_search_index(is_v4: bool, group: GroupId, id: u64) -> BackendId {
    let Some(hash) = hash(group, id) else { return 0 };
    for candidate in 0..CANDIDATES {
        let Some(bucket) = bucket(is_v4, hash, candidate) else { break };
        for place in 0..INDEX_ENTRIES {
            let entry = IndexEntry(bucket.index_entry(place).load());
            // Entries are taken in order, and never cleared.
            if entry.0 == 0 {
                return 0;
            }
            if entry.may_be_for(hash)
                && let backend @ 1.. = ulb_follow_entry(entry.slot().0, group, id)
            {
                return backend;
            }
        }
    }
    0
}

/// The backend of the slot's association if that is the group's, and steers by this id. Else 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_follow_entry(slot: u32, group: GroupId, id: u64) -> BackendId {
    let Some(holder) = Holder::at(SlotNumber(slot)).filter(|holder| holder.group() == group) else {
        return 0;
    };
    let Some(row) = RowRef::of(SlotNumber(slot)) else { return 0 };
    if row.read().ids_of(holder.owner()).steers_by(|held| held.word() == id) { holder.backend() } else { 0 }
}

/// Makes an id that the slot's association holds lead there. Returns false if all its entries are in use.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_add_to_index(slot: u32, group: GroupId, id: u64) -> bool {
    let (Some(hash), slot) = (hash(group, id), SlotNumber(slot)) else { return false };
    let new = IndexEntry::new(hash, slot);
    for candidate in 0..CANDIDATES {
        let Some(bucket) = bucket(slot.is_v4(), hash, candidate) else { break };
        for place in 0..INDEX_ENTRIES {
            let entry = bucket.index_entry(place);
            let old = entry.load();
            // The client may have had this id before.
            if old == new.0 || !ulb_is_in_use(old) && entry.compare_and_swap(old, new.0) {
                return true;
            }
        }
    }
    false
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_is_in_use(entry: u64) -> bool {
    let entry = IndexEntry(entry);
    let Some(holder) = (entry.0 != 0).then(|| Holder::at(entry.slot())).flatten() else { return false };
    let (Some(host), Some(row)) = (HostRef::get(), RowRef::of(entry.slot())) else { return false };
    row.read().ids_of(holder.owner()).steers_by(|id| entry.may_be_for(id.hash(holder.group(), host.secret())))
}
