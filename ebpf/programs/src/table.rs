//! Finding and inserting in the tables that `ulb_layout::table` lays out.

use ulb_layout::table::{self, CANDIDATES, Geometry, Key, SLOTS, Value};

use crate::atomic::Word;
use crate::maps::{self, Host};
use crate::observe;

/// A lock is held for some dozen nanoseconds, unless a hypervisor takes its CPU away.
const LOCK_TRIES: u32 = 64;

pub struct Table<const W: usize, const ASSOCIATIONS: bool>;
pub type Associations<const F: usize> = Table<F, true>;
pub type ReplyRecords = Table<3, false>;

/// Not null, so that an `Option` of it fits the one register that a BPF function returns.
#[derive(Clone, Copy)]
pub struct Slot<const W: usize>(core::ptr::NonNull<table::Slot<W>>);

impl<const W: usize> Slot<W> {
    #[inline(always)]
    fn word(self, index: usize) -> Word {
        // SAFETY: a slot is `W + 1` aligned words in a map's value, and callers stay within them.
        unsafe { Word::new(self.0.as_ptr().cast::<u64>().add(index)) }
    }

    #[inline(always)]
    fn nth(self, index: usize) -> Self {
        // SAFETY: called on a bucket's first slot.
        Self(unsafe { self.0.add(index % SLOTS) })
    }

    #[inline(always)]
    fn has_key(self, key: &Key<W>) -> bool {
        self.word(W - 1).load() == key.0[W - 1]
            && (W == 1 || self.word(1).load() == key.0[1] && self.word(0).load() == key.0[0])
    }

    /// The value, if the slot still belongs to `key` after it was read. Its backend may be 0.
    #[inline(always)]
    pub fn read(self, key: &Key<W>) -> Option<Value> {
        let value = self.word(W).load();
        let same = self.word(W - 1).load_after(value) == key.0[W - 1]
            && (W == 1
                || self.word(1).load_after(value) == key.0[1] && self.word(0).load_after(value) == key.0[0]);
        same.then_some(Value(value))
    }

    /// Fails if another CPU or the agent came between. Writes nothing if nothing changes.
    #[inline(always)]
    pub fn update(self, old: Value, new: Value) -> bool {
        old == new || self.word(W).swap_if(old.0, new.0)
    }
}

impl<const W: usize, const ASSOCIATIONS: bool> Table<W, ASSOCIATIONS> {
    #[inline(always)]
    fn geometry() -> Geometry {
        let [main, overflow] = match (ASSOCIATIONS, W) {
            (true, 1) => &maps::ASSOCIATIONS_V4_GEOMETRY,
            (true, _) => &maps::ASSOCIATIONS_V6_GEOMETRY,
            (false, _) => &maps::REPLY_RECORDS_GEOMETRY,
        };
        Geometry { main: main.load(), overflow: overflow.load() }
    }

    /// The first slot of one of the key's buckets.
    #[inline(always)]
    fn bucket(hash: u64, candidate: usize) -> Option<Slot<W>> {
        let index = Self::geometry().bucket(hash, candidate);
        let first = match (ASSOCIATIONS, W) {
            (true, 1) => maps::ASSOCIATIONS_V4.get_ptr_mut(index)?.cast(),
            (true, _) => maps::ASSOCIATIONS_V6.get_ptr_mut(index)?.cast(),
            (false, _) => maps::REPLY_RECORDS.get_ptr_mut(index)?.cast(),
        };
        core::ptr::NonNull::new(first).map(Slot)
    }

    /// Looks in the first bucket only, where nearly every key is.
    #[inline(always)]
    pub fn glance(host: Host, key: &Key<W>) -> Option<(Slot<W>, Value)> {
        let bucket = Self::bucket(key.hash(&host.secret), 0)?;
        let slot = (0..SLOTS).map(|index| bucket.nth(index)).find(|slot| slot.has_key(key))?;
        Some((slot, slot.read(key)?))
    }

    #[inline(always)]
    pub fn find(host: Host, key: &Key<W>) -> Option<(Slot<W>, Value)> {
        let slot = Self::search(host, key)?;
        Some((slot, slot.read(key).filter(|value| value.backend() != 0)?))
    }

    #[inline(never)]
    fn search(host: Host, key: &Key<W>) -> Option<Slot<W>> {
        let hash = key.hash(&host.secret);
        for candidate in 0..CANDIDATES {
            let bucket = Self::bucket(hash, candidate)?;
            for slot in (0..SLOTS).map(|index| bucket.nth(index)) {
                if slot.has_key(key) && Value(slot.word(W).load()).backend() != 0 {
                    return Some(slot);
                }
            }
        }
        None
    }

    /// Runs `change` while no other CPU can insert `key`. `None` if the lock stayed taken.
    #[inline(always)]
    pub fn locked<T>(host: Host, key: &Key<W>, change: impl FnOnce() -> T) -> Option<T> {
        let lock = host.lock(key.hash(&host.secret));
        if !acquire(lock) {
            return None;
        }
        let result = change();
        lock.publish(0);
        Some(result)
    }

    /// Gives `key`, which the caller has locked and not found, the slot that is worth least.
    #[inline(never)]
    pub fn insert(host: Host, key: &Key<W>, value: Value) -> bool {
        let hash = key.hash(&host.secret);
        // A second round, because another key may take the same slot at the same moment.
        for _ in 0..2 {
            let choice = Self::least_worth(hash);
            let Some(bucket) = Self::bucket(hash, choice / SLOTS % CANDIDATES) else { return false };
            let slot = bucket.nth(choice);
            let old = Value(slot.word(W).load());
            let as_chosen = u64::from(old.worth()) == choice as u64 >> 4 && old.worth() != u32::MAX;
            if !as_chosen || !slot.word(W).swap_if(old.0, Value::CLAIMED.0) {
                continue;
            }
            if ASSOCIATIONS {
                if old != Value::FREE {
                    observe::count_pool(Key([slot.word(W - 1).load()]).pool(), |pool| pool.evicted += 1);
                }
                observe::count_pool(key.pool(), |pool| pool.made += 1);
            }
            for index in 0..W {
                slot.word(index).store(key.0[index]);
            }
            slot.word(W).publish(value.0);
            return true;
        }
        false
    }

    /// The least worth among the key's slots, above four bits for the place of the first that has it.
    #[inline(never)]
    fn least_worth(hash: u64) -> usize {
        let mut least = i64::MAX >> 1;
        for candidate in 0..CANDIDATES {
            let Some(bucket) = Self::bucket(hash, candidate) else { break };
            for index in 0..SLOTS {
                let worth = Value(bucket.nth(index).word(W).load()).worth();
                least = minimum(least, i64::from(worth) << 4 | (candidate * SLOTS + index) as i64);
            }
            if least >> 4 == 0 {
                break;
            }
        }
        least as usize
    }
}

/// With no branch, so that the verifier has one path to check and not 2^16.
#[inline(always)]
fn minimum(a: i64, b: i64) -> i64 {
    let mut sign = b - a;
    // SAFETY: arithmetic on a register. In Rust, the compiler would turn it back into a branch.
    unsafe { core::arch::asm!("{0} s>>= 63", inout(reg) sign, options(nostack, nomem, pure)) };
    a + ((b - a) & sign)
}

#[inline(never)]
fn acquire(lock: Word) -> bool {
    (0..LOCK_TRIES).any(|_| lock.swap_if(0, 1))
}
