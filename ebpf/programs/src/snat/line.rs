//! One line of SNAT's cache, and its seqlock.

use ulb_layout::snat::cache::{AssociationCopy, CacheLine, Stamp};
use ulb_layout::table::Key;

use crate::atomic::Word;
use crate::maps::snat;

/// What a line has for a key.
#[derive(Clone, Copy)]
pub struct Entry<const W: usize> {
    pub answer: Key<W>,
    /// Only a line of holders keeps it.
    pub copy: AssociationCopy,
}

/// A line, as one with keys of `W` words.
#[derive(Clone, Copy)]
pub struct Line<const W: usize, const OF_HOLDERS: bool>(*mut CacheLine);

/// With its stamp from before the lock.
pub struct LockedLine<const W: usize, const OF_HOLDERS: bool>(Line<W, OF_HOLDERS>, Stamp);

impl<const W: usize, const OF_HOLDERS: bool> Line<W, OF_HOLDERS> {
    /// An entry's words.
    const WIDTH: usize = 2 * W + OF_HOLDERS as usize;
    const WAYS: usize = CacheLine::ENTRY_WORDS / Self::WIDTH;

    #[inline(always)]
    pub fn at(index: u32) -> Option<Self> {
        snat::cache_line(index).map(Self)
    }

    #[inline(always)]
    pub fn prefetched(self) -> Self {
        self.stamp().load();
        self
    }

    /// The key's latest entry, unless the line is written meanwhile.
    #[inline(always)]
    pub fn get(self, key: &Key<W>) -> Option<Entry<W>> {
        let stamp = self.stamp().load();
        // The addresses order the loads: the stamp, the entry, and the stamp again.
        let (found, entry) = Self(self.word(0).after(stamp).as_ptr().cast()).find(key)?;
        let read = (0..W).fold(entry.copy.0, |all, index| all | found.0[index] | entry.answer.0[index]);
        (self.stamp().load_after(read) == stamp && Stamp(stamp).has_keys_of(W)).then_some(entry)
    }

    /// `None` if another CPU has the lock.
    #[inline(always)]
    pub fn lock(self) -> Option<LockedLine<W, OF_HOLDERS>> {
        let old = Stamp(self.stamp().load());
        (!old.is_locked() && self.stamp().compare_and_swap(old.0, old.locked().0))
            .then_some(LockedLine(self, old))
    }

    /// Also returns the key as it was loaded.
    #[inline(always)]
    fn find(self, key: &Key<W>) -> Option<(Key<W>, Entry<W>)> {
        for word in (0..Self::WAYS).map(|way| way * Self::WIDTH) {
            let found = self.key_at(word);
            if is_same(&found, key) {
                let copy = AssociationCopy(if OF_HOLDERS { self.word(word + 2 * W).load() } else { 0 });
                return Some((found, Entry { answer: self.key_at(word + W), copy }));
            }
        }
        None
    }

    #[inline(always)]
    fn word(self, index: usize) -> Word {
        // SAFETY: a line is aligned words in a map's value, and the stamp is the last.
        unsafe { Word::new(self.0.cast::<u64>().add(index.min(CacheLine::STAMP))) }
    }

    #[inline(always)]
    fn stamp(self) -> Word {
        self.word(CacheLine::STAMP)
    }

    #[inline(always)]
    fn key_at(self, word: usize) -> Key<W> {
        Key(core::array::from_fn(|index| self.word(word + index).load()))
    }
}

impl<const W: usize, const OF_HOLDERS: bool> LockedLine<W, OF_HOLDERS> {
    #[inline(always)]
    pub fn get(&self, key: &Key<W>) -> Option<Entry<W>> {
        self.0.find(key).filter(|_| self.1.has_keys_of(W)).map(|(_, entry)| entry)
    }

    /// Makes `entry` the latest, if there is one.
    #[inline(always)]
    pub fn unlock(self, key: &Key<W>, entry: Option<Entry<W>>) {
        let Self(line, old) = self;
        let Some(Entry { answer, copy }) = entry else { return line.stamp().store_release(old.0) };
        let (width, ways) = (Line::<W, OF_HOLDERS>::WIDTH, Line::<W, OF_HOLDERS>::WAYS);
        if !old.has_keys_of(W) {
            (width..ways * width).for_each(|word| line.word(word).store(0));
        } else if !is_same(&line.key_at(0), key) {
            (width..ways * width)
                .rev()
                .for_each(|word| line.word(word).store(line.word(word - width).load()));
        }
        for index in 0..W {
            line.word(index).store(key.0[index]);
            line.word(W + index).store(answer.0[index]);
        }
        if OF_HOLDERS {
            line.word(2 * W).store(copy.0);
        }
        line.stamp().store_release(old.with_keys_of(W).0);
    }
}

/// `==` would call `memcmp`.
#[inline(always)]
fn is_same<const W: usize>(one: &Key<W>, other: &Key<W>) -> bool {
    (0..W).all(|index| one.0[index] == other.0[index])
}
