//! Finding and making entries in a table's spill table. A packet whose entry is in the table itself never gets here.

use ulb_layout::TableUpdate;
use ulb_layout::spill::TableId;
use ulb_layout::table::{CANDIDATES, Key, SLOTS, Value};

use super::slot::BucketRef;
use super::{NO_SLOT, SlotRef, Table};
use crate::maps::{HostRef, counters, spill};
use crate::verifier::{non_null, opaque};

impl<const W: usize, const ASSOCIATIONS: bool> Table<W, ASSOCIATIONS> {
    const ID: u32 = match (ASSOCIATIONS, W) {
        (true, 1) => TableId::AssociationsV4,
        (true, _) => TableId::AssociationsV6,
        (false, _) => TableId::ReplyRecords,
    } as u32;

    #[inline(always)]
    pub(super) fn search_spill(key: &Key<W>) -> Option<SlotRef<W>> {
        spill::of(Self::ID)?;
        let number = ulb_search_spill(Self::ID, key.0[0], key.0[W / 2], key.0[W - 1]);
        Some(bucket(Self::ID, number / SLOTS as u32)?.slot(opaque(number) as usize))
    }

    /// As [`Self::insert`], but it evicts nothing. Returns false if no spill table has taken the entry.
    #[inline(always)]
    pub(super) fn spill(request: &mut TableUpdate) -> bool {
        spill::of(Self::ID).is_some_and(|spill| spill.is_open != 0) && ulb_spill(request, Self::ID)
    }
}

/// The number of the key's slot, or [`NO_SLOT`]. The key comes in words, so that the caller needs no room on its stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_search_spill(table: u32, first: u64, second: u64, last: u64) -> u32 {
    let found = if table == TableId::AssociationsV4 as u32 {
        search(table, &Key([last]))
    } else {
        search(table, &Key([first, second, last]))
    };
    found.unwrap_or(NO_SLOT)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_spill(request: &mut TableUpdate, table: u32) -> bool {
    let Some(&mut TableUpdate { ref key, value, .. }) = non_null(request) else { return false };
    let is_made = if table == TableId::AssociationsV4 as u32 {
        insert(table, &key.narrow::<1>(), value)
    } else {
        insert(table, key, value)
    };
    if is_made && table != TableId::ReplyRecords as u32 {
        counters::count_made(key.group());
    }
    is_made
}

#[inline(always)]
fn bucket<const W: usize>(table: u32, index: u32) -> Option<BucketRef<W>> {
    // SAFETY: it is a bucket with keys of `W` words.
    unsafe { BucketRef::new(spill::bucket(table, index)?) }
}

#[inline(always)]
fn search<const W: usize>(table: u32, key: &Key<W>) -> Option<u32> {
    let hash = key.hash(HostRef::get()?.secret());
    for candidate in 0..CANDIDATES {
        let index = spill::of(table)?.geometry.bucket(hash, candidate);
        if let Some(place) = bucket(table, index)?.slots().position(|slot| slot.holds(key)) {
            return Some(index * SLOTS as u32 + place as u32);
        }
    }
    None
}

#[inline(always)]
fn insert<const W: usize>(table: u32, key: &Key<W>, value: Value) -> bool {
    let Some(hash) = HostRef::get().map(|host| key.hash(host.secret())) else { return false };
    for candidate in 0..CANDIDATES {
        let index = spill::of(table).map(|spill| spill.geometry.bucket(hash, candidate));
        let Some(bucket) = index.and_then(|index| bucket(table, index)) else { break };
        if let Some(slot) = bucket.slots().find(|slot| slot.update(Value::FREE, Value::CLAIMED)) {
            slot.fill(key, value);
            return true;
        }
    }
    false
}
