//! Finding and changing entries of the tables that `ulb_layout::table` lays out.

mod numbers;
mod slot;
mod spill;

use ulb_layout::table::{CANDIDATES, Geometry, Key, SLOTS, Value};
use ulb_layout::{GroupId, TableUpdate, UpdateFlags};

pub use self::numbers::{NO_SLOT, ulb_find_slot};
use self::slot::BucketRef;
pub use self::slot::SlotRef;
use crate::atomic::Word;
use crate::maps::{self, HostRef, counters};
use crate::snat;
use crate::verifier::{minimum, non_null, sign};

/// A lock is held for some dozen nanoseconds, unless a hypervisor takes its CPU away.
const LOCK_TRIES: u32 = 64;
/// What [`ulb_merge`] returns when other CPUs kept it from its work.
pub const BUSY: Value = Value::CLAIMED;

/// A table whose keys have `W` words.
pub struct Table<const W: usize, const ASSOCIATIONS: bool>;
pub type Associations<const F: usize> = Table<F, true>;
pub type ReplyRecords = Table<3, false>;

#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum TableKind {
    Associations,
    ReplyRecords,
}

/// The entry's value, or [`Value::FREE`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_find(key: &mut Key<3>, table: TableKind) -> u64 {
    let (Some(key), Some(host)) = (non_null(key), HostRef::get()) else { return 0 };
    let found = if table == TableKind::ReplyRecords {
        ReplyRecords::find(host, key).map(|(_, value)| value)
    } else if key.is_v4() {
        Associations::find(host, &key.narrow::<1>()).map(|(_, value)| value)
    } else {
        Associations::find(host, key).map(|(_, value)| value)
    };
    found.unwrap_or(Value::FREE).0
}

/// Inserts, updates or removes an entry by [`TableUpdate::merged_into`], and leaves in the request's
/// `value` what the table holds then. Returns what the table held before, or [`BUSY`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_merge(request: &mut TableUpdate) -> u64 {
    let (Some(request), Some(host)) = (non_null(request), HostRef::get()) else { return BUSY.0 };
    let key = request.key;
    let old = if request.flags.contains(UpdateFlags::REPLY_RECORD) {
        ReplyRecords::merge(host, &key, request)
    } else if key.is_v4() {
        Associations::merge(host, &key.narrow::<1>(), request)
    } else {
        Associations::merge(host, &key, request)
    };
    old.0
}

impl<const W: usize, const ASSOCIATIONS: bool> Table<W, ASSOCIATIONS> {
    #[inline(always)]
    pub fn geometry() -> Geometry {
        let [main, overflow] = match (ASSOCIATIONS, W) {
            (true, 1) => &maps::ASSOCIATIONS_V4_GEOMETRY,
            (true, _) => &maps::ASSOCIATIONS_V6_GEOMETRY,
            (false, _) => &maps::REPLY_RECORDS_GEOMETRY,
        };
        Geometry { main: main.load(), overflow: overflow.load() }
    }

    /// One of the buckets of the key with this hash.
    #[inline(always)]
    fn bucket(hash: u64, candidate: usize) -> Option<BucketRef<W>> {
        Self::bucket_at(Self::geometry().bucket(hash, candidate))
    }

    #[inline(always)]
    fn bucket_at(index: u32) -> Option<BucketRef<W>> {
        const { assert!(W == 3 || W == 1 && ASSOCIATIONS) };
        let bucket = match (ASSOCIATIONS, W) {
            (true, 1) => maps::ASSOCIATIONS_V4.get_ptr_mut(index)?.cast(),
            (true, _) => maps::ASSOCIATIONS_V6.get_ptr_mut(index)?.cast(),
            (false, _) => maps::REPLY_RECORDS.get_ptr_mut(index)?.cast(),
        };
        // SAFETY: the match picks the map whose keys have `W` words.
        unsafe { BucketRef::new(bucket) }
    }

    /// Looks in the key's first two buckets, and so finds nearly every key without a call.
    #[inline(always)]
    pub fn find_in_main_part(host: HostRef, key: &Key<W>) -> Option<(SlotRef<W>, Value)> {
        let hash = key.hash(host.secret());
        let slot = match Self::find_in_candidate(hash, 0, key) {
            None => Self::find_in_candidate(hash, 1, key)?,
            Some(found) => found,
        };
        Some((slot, slot.read(key)?))
    }

    #[inline(always)]
    fn find_in_candidate(hash: u64, candidate: usize, key: &Key<W>) -> Option<SlotRef<W>> {
        let bucket = Self::bucket(hash, candidate)?;
        // For reply records, which only peers of own ports look up here, the prefetch costs more than it saves.
        let bucket = if ASSOCIATIONS { bucket.prefetched() } else { bucket };
        bucket.find(key).map(|(_, slot)| slot)
    }

    #[inline(always)]
    fn find(host: HostRef, key: &Key<W>) -> Option<(SlotRef<W>, Value)> {
        let slot = match Self::search(host, key) {
            Some(slot) => slot,
            None => Self::search_spill(key)?,
        };
        Some((slot, slot.read(key).filter(|value| value.backend() != 0)?))
    }

    #[inline(never)]
    fn search(host: HostRef, key: &Key<W>) -> Option<SlotRef<W>> {
        let hash = key.hash(host.secret());
        for candidate in 0..CANDIDATES {
            let bucket = Self::bucket(hash, candidate)?;
            for slot in bucket.slots() {
                if slot.holds(key) {
                    return Some(slot);
                }
            }
        }
        None
    }

    /// An entry that is there changes without a lock. The lock keeps two CPUs from inserting one key.
    #[inline(always)]
    fn merge(host: HostRef, key: &Key<W>, request: &mut TableUpdate) -> Value {
        let old = Self::change(host, key, request);
        if old != BUSY && (old != Value::FREE || request.value == Value::FREE) {
            return old;
        }
        let lock = host.lock(key.hash(host.secret()));
        if !acquire(lock) {
            return BUSY;
        }
        let mut old = Self::change(host, key, request);
        if old == Value::FREE
            && request.value != Value::FREE
            && !Self::spill(request)
            && !Self::insert(host, key, request.value)
        {
            old = BUSY;
        }
        lock.store_release(0);
        old
    }

    /// Returns what the entry held: [`Value::FREE`] if there is none.
    #[inline(never)]
    fn change(host: HostRef, key: &Key<W>, request: &mut TableUpdate) -> Value {
        let Some((slot, old)) = Self::find(host, key) else { return Value::FREE };
        let is_live = ASSOCIATIONS && maps::backend_of(key.group(), old.backend()).is_some();
        let new = request.merged_into(old, is_live).unwrap_or(old);
        if new != old && !slot.update(old, if new == Value::FREE { Value::CLAIMED } else { new }) {
            return BUSY;
        }
        if ASSOCIATIONS {
            snat::cache::note_change(key, old, new);
        }
        if new == Value::FREE {
            slot.fill(&Key([0; W]), Value::FREE);
            if ASSOCIATIONS {
                counters::count_removed(key.group());
            }
        }
        request.value = new;
        old
    }

    /// Gives `key`, which the caller has locked and not found, the slot that is worth least.
    #[inline(never)]
    fn insert(host: HostRef, key: &Key<W>, value: Value) -> bool {
        let hash = key.hash(host.secret());
        // A second round, because another key may take the same slot at the same moment.
        for _ in 0..2 {
            let choice = Self::least_worth(host, hash, key.group());
            let Some(bucket) = Self::bucket(hash, choice as usize / SLOTS % CANDIDATES) else { return false };
            let slot = bucket.slot(choice as usize);
            let old = slot.value();
            let as_chosen =
                Self::worth(host, slot, old, key.group()) == choice >> 4 && old.worth() != u32::MAX;
            if !as_chosen || !slot.update(old, Value::CLAIMED) {
                continue;
            }
            if ASSOCIATIONS {
                if old != Value::FREE {
                    counters::count_evicted(slot.group());
                    snat::cache::note_change(&slot.key(), old, Value::FREE);
                }
                counters::count_made(key.group());
            }
            slot.fill(key, value);
            return true;
        }
        false
    }

    /// The least worth among the key's sixteen slots. It is shifted left by four bits, which hold the place of
    /// the first slot that has it.
    #[inline(always)]
    fn least_worth(host: HostRef, hash: u64, newcomer: GroupId) -> i64 {
        let mut least = i64::MAX >> 1;
        for candidate in 0..CANDIDATES {
            let Some(bucket) = Self::bucket(hash, candidate) else { break };
            for index in 0..SLOTS {
                let slot = bucket.slot(index);
                let worth = Self::worth(host, slot, slot.value(), newcomer);
                least = minimum(least, worth << 4 | (candidate * SLOTS + index) as i64);
            }
            if least >> 4 == 0 {
                break;
            }
        }
        least
    }

    /// As [`Value::worth`], except that a group within its share is evicted after one that is over its
    /// share, and for another group's client last of all.
    #[inline(always)]
    fn worth(host: HostRef, slot: SlotRef<W>, value: Value, newcomer: GroupId) -> i64 {
        if !ASSOCIATIONS {
            return value.worth().into();
        }
        let group = slot.group();
        let shielded = i64::from(host.shielded(group));
        let foreign = sign(-i64::from(group ^ newcomer));
        (shielded & foreign) << 32 | shielded << 30 | i64::from(value.worth())
    }
}

#[inline(never)]
fn acquire(lock: Word) -> bool {
    (0..LOCK_TRIES).any(|_| lock.compare_and_swap(0, 1))
}
