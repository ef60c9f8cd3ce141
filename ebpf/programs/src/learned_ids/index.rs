//! From an id to the association that holds it. An entry that is in use is never replaced.

use ulb_layout::learned_ids::{ENTRIES_PER_ID, INDEX_ENTRIES, IndexEntry, LearnedId, SlotNumber};
use ulb_layout::table::CANDIDATES;
use ulb_layout::{BackendId, GroupId};

use super::Holder;
use crate::maps::HostRef;
use crate::maps::learned_ids::{IdBucketRef, RowRef};
use crate::table::Associations;

/// An id's further entries stay out of the overflow buckets, which thus have room for other ids' first entries.
const CANDIDATES_OF_A_SPARE: usize = 2;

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
pub extern "C" fn ulb_follow_entry(slot: u32, group: GroupId, id: u64) -> BackendId {
    let Some(holder) = Holder::at(SlotNumber(slot)).filter(|holder| holder.group() == group) else {
        return 0;
    };
    let Some(row) = RowRef::of(SlotNumber(slot)) else { return 0 };
    if row.read().ids_of(holder.owner()).steers_by(|held| held.word() == id) { holder.backend() } else { 0 }
}

/// Lists the slot's association under an id that it holds, unless enough others are listed. Returns false if the id
/// still leads nowhere, for lack of room.
#[inline(always)]
pub fn add_to_index(slot: SlotNumber, group: GroupId, id: LearnedId) -> bool {
    let listed = ulb_count_entries(slot.0, group, id.word());
    listed >= ENTRIES_PER_ID || ulb_take_entry(slot.0, group, id.word(), listed != 0)
}

/// How many associations are listed under the id, up to [`ENTRIES_PER_ID`]. That many if the slot's is among them.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_count_entries(slot: u32, group: GroupId, id: u64) -> u32 {
    let (Some(hash), slot, mut listed) = (hash(group, id), SlotNumber(slot), 0) else { return 0 };
    for candidate in 0..CANDIDATES {
        let Some(bucket) = bucket(slot.is_v4(), hash, candidate) else { break };
        for place in 0..INDEX_ENTRIES {
            let entry = IndexEntry(bucket.index_entry(place).load());
            if entry.0 == 0 {
                return listed;
            }
            if entry.may_be_for(hash) && ulb_follow_entry(entry.slot().0, group, id) != 0 {
                listed += 1;
                if entry.slot() == slot || listed == ENTRIES_PER_ID {
                    return ENTRIES_PER_ID;
                }
            }
        }
    }
    listed
}

/// Returns whether the id has an entry now. `is_spare` says that it had one already.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_take_entry(slot: u32, group: GroupId, id: u64, is_spare: bool) -> bool {
    let (Some(hash), slot) = (hash(group, id), SlotNumber(slot)) else { return false };
    let new = IndexEntry::new(hash, slot);
    for candidate in 0..CANDIDATES {
        if is_spare && candidate == CANDIDATES_OF_A_SPARE {
            return true;
        }
        let Some(bucket) = bucket(slot.is_v4(), hash, candidate) else { break };
        for place in 0..INDEX_ENTRIES {
            let entry = bucket.index_entry(place);
            let old = entry.load();
            // Another CPU may have listed it meanwhile.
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
