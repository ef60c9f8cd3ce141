//! Connection ids that ulb has learned from clients' packets.
//!
//! An association's ids lie in the [`IdRow`] that has its slot's number. An index leads from an id to a row. Neither
//! is ever cleared: a row counts only while its slot has the association that wrote it, and an index entry only while
//! its row counts and has the id. So whatever ends an association ends its ids too.

pub mod cache;

use bytemuck::{Pod, Zeroable};

use crate::table::{Key, SLOTS, Secret, Value};
use crate::{BackendId, GroupId};

/// How many ids an association holds.
pub const HELD: usize = 3;
/// For each bucket. A full table's ids take three quarters of them, so no id has to displace another.
pub const INDEX_ENTRIES: usize = (HELD + 1) * SLOTS;
/// How many associations with one id the index lists. The id leads to their backend until the last of them ends.
pub const ENTRIES_PER_ID: u32 = 4;
/// In ticks. A client that has been silent for so long may have lost its port to another (RFC 4787, REQ-5).
pub const IDLE: u32 = 300;

#[inline(always)]
pub const fn is_idle(association: Value, now: u32) -> bool {
    now.saturating_sub(association.tick()) >= IDLE
}

/// An id of up to eight bytes, or a digest of a longer one. Its bits are inverted, so that an id of zeroes differs from
/// [`Self::NONE`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct LearnedId(u64);

impl LearnedId {
    pub const NONE: Self = Self(0);

    /// From its bytes, little-endian.
    #[inline(always)]
    pub const fn new(word: u64) -> Option<Self> {
        if word == u64::MAX { None } else { Some(Self(!word)) }
    }

    #[inline(always)]
    pub const fn word(self) -> u64 {
        !self.0
    }

    /// It says which buckets of the index may have the id.
    #[inline(always)]
    pub const fn hash(self, group: GroupId, secret: &Secret) -> u64 {
        crate::mix(Key([self.0, group as u64, 0]).hash(secret))
    }
}

/// An association's ids, the latest first.
///
/// An id is *contested* if it already led to another backend when this client showed it, or if the client has been
/// moved since. It then keeps this client with its own backend, but leads no other sender there.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct LearnedIds {
    ids: [LearnedId; HELD],
    /// A bit for each of `ids`.
    contested: u64,
}

impl LearnedIds {
    pub const NONE: Self = Self { ids: [LearnedId::NONE; HELD], contested: 0 };

    /// From each id and whether it is contested, the latest first.
    pub fn of(ids: impl DoubleEndedIterator<Item = (LearnedId, bool)>) -> Self {
        ids.rfold(Self::NONE, |all, (id, is_contested)| all.with(id, is_contested))
    }

    /// The reverse of [`Self::of`].
    pub fn iter(self) -> impl Iterator<Item = (LearnedId, bool)> {
        (0..HELD).map(move |place| self.at(place)).filter(|(id, _)| *id != LearnedId::NONE)
    }

    #[inline(always)]
    pub const fn at(&self, place: usize) -> (LearnedId, bool) {
        (self.ids[place], self.contested >> place & 1 != 0)
    }

    #[inline(always)]
    pub const fn is_empty(&self) -> bool {
        self.ids[0].0 == 0
    }

    #[inline(always)]
    pub fn contains(&self, id: LearnedId) -> bool {
        self.ids[0] == id || self.ids[1] == id || self.ids[2] == id
    }

    /// Whether any id that is not contested passes the test.
    #[inline(always)]
    pub fn steers_by(&self, test: impl Fn(LearnedId) -> bool) -> bool {
        let passes =
            |(id, is_contested): (LearnedId, bool)| !is_contested && id != LearnedId::NONE && test(id);
        passes(self.at(0)) || passes(self.at(1)) || passes(self.at(2))
    }

    /// With `id` as the latest. The oldest gives way to it.
    #[inline(always)]
    #[must_use]
    pub fn with(self, id: LearnedId, is_contested: bool) -> Self {
        let ([latest, second, third], flags) = (self.ids, self.contested);
        let (ids, flags) = if id == LearnedId::NONE {
            return self;
        } else if id == latest {
            (self.ids, flags & 0b110)
        } else if id == second {
            ([id, latest, third], flags & 0b100 | flags << 1 & 0b010)
        } else {
            ([id, latest, second], flags << 1 & 0b110)
        };
        Self { ids, contested: flags | u64::from(is_contested) }
    }

    /// For a client that gets another backend, which did not issue its ids.
    #[must_use]
    pub fn all_contested(self) -> Self {
        (0..HELD).rfold(Self::NONE, |all, place| all.with(self.ids[place], true))
    }

    /// The latest of these ids and a copy's. A list that has the other's latest id has seen all that the other has.
    /// Only if neither does is `copy_is_fresh` needed, which says that the copy was used no earlier.
    #[inline(always)]
    #[must_use]
    pub fn merged(self, copy: Self, copy_is_fresh: bool) -> Self {
        let copy_is_later = !self.contains(copy.ids[0]) && (copy_is_fresh || copy.contains(self.ids[0]));
        let (earlier, later) = if copy_is_later { (self, copy) } else { (copy, self) };
        let ([third, second, latest], all) = ([later.at(2), later.at(1), later.at(0)], earlier);
        all.with(third.0, third.1).with(second.0, second.1).with(latest.0, latest.1)
    }

    /// The same on every node, in whichever order they hold the ids. 0 if there are none.
    pub fn digest(self) -> u64 {
        self.iter().fold(0, |sum, (id, _)| sum ^ crate::mix(id.0))
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct IdRow {
    pub ids: [LearnedId; HELD],
    /// See [`owner`].
    pub owner: u32,
    pub contested: u8,
    /// How many ids were learned in the tick whose low bits are `learned_at`.
    pub learned: u8,
    pub learned_at: u16,
}

impl IdRow {
    /// Where each of its words lies among its bucket's. The latest ids and the owners of all four rows share a cache line,
    /// and nearly every packet needs no more.
    #[inline(always)]
    pub const fn places_in_bucket(slot: usize) -> [usize; HELD + 1] {
        let (head, tail) = (2 * slot, 2 * (SLOTS + slot));
        [head, tail, tail + 1, head + 1]
    }

    /// `word` reads one of the bucket's words.
    #[inline(always)]
    pub fn read(slot: usize, word: impl Fn(usize) -> u64) -> Self {
        let [latest, second, third, rest] = Self::places_in_bucket(slot);
        bytemuck::cast([word(latest), word(second), word(third), word(rest)])
    }

    #[inline(always)]
    pub const fn ids_of(&self, owner: u32) -> LearnedIds {
        if self.owner != owner {
            return LearnedIds::NONE;
        }
        LearnedIds { ids: self.ids, contested: self.contested as u64 }
    }

    #[inline(always)]
    #[must_use]
    pub const fn holding(self, owner: u32, ids: LearnedIds) -> Self {
        Self { ids: ids.ids, owner, contested: ids.contested as u8, ..self }
    }
}

/// What tells an association from the others that have had its slot. `hash` is its key's, as its table has it.
#[inline(always)]
pub const fn owner(hash: u64, backend: BackendId) -> u32 {
    hash as u32 ^ backend as u32
}

/// The value in `LEARNED_IDS_V4` and `LEARNED_IDS_V6`, each of which is as long as its table of associations.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct IdBucket {
    /// See [`IdRow::read`].
    pub rows: [u64; SLOTS * (HELD + 1)],
    /// An id has four candidate buckets, as a client does.
    pub index: [IndexEntry; INDEX_ENTRIES],
}

const _: () = assert!(size_of::<IdBucket>() == 256);

/// A slot's number, and above it 32 bits of an id's hash. 0 if it was never used.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct IndexEntry(pub u64);

impl IndexEntry {
    #[inline(always)]
    pub const fn new(hash: u64, slot: SlotNumber) -> Self {
        Self((hash | 1) << 32 | slot.0 as u64)
    }

    #[inline(always)]
    pub const fn may_be_for(self, hash: u64) -> bool {
        (self.0 >> 32) as u32 == hash as u32 | 1
    }

    #[inline(always)]
    pub const fn slot(self) -> SlotNumber {
        SlotNumber(self.0 as u32)
    }
}

/// A slot of either table of associations. IPv6's come after all of IPv4's.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotNumber(pub u32);

impl SlotNumber {
    const FIRST_OF_IPV6: u32 = 1 << 31;

    /// `number` counts within the family's table.
    #[inline(always)]
    pub const fn new(is_v4: bool, number: u32) -> Self {
        Self(if is_v4 { number } else { Self::FIRST_OF_IPV6 | number })
    }

    #[inline(always)]
    pub const fn is_v4(self) -> bool {
        self.0 < Self::FIRST_OF_IPV6
    }

    #[inline(always)]
    pub const fn bucket(self) -> u32 {
        (self.0 & !Self::FIRST_OF_IPV6) / SLOTS as u32
    }

    #[inline(always)]
    pub const fn place(self) -> usize {
        self.0 as usize % SLOTS
    }
}

/// The agent's request to give an association the ids of a copy of it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct IdsUpdate {
    pub key: Key<3>,
    /// The copy's. Nothing happens unless the table's association has the same backend.
    pub value: Value,
    pub ids: LearnedIds,
}

impl IdsUpdate {
    /// The most requests in one run of the program.
    pub const BATCH: usize = 48;
}

/// The value in `ID_COUNTERS`, which has an entry for each group that learns ids.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct IdCounters {
    /// Ids that an association took from its client's packet.
    pub learned: u64,
    /// Those of them that were contested.
    pub contested: u64,
    /// Those of them for which the index had no room.
    pub unindexed: u64,
    /// Packets whose backend a learned id chose.
    pub steered: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Odd ids are contested.
    fn ids(words: &[u64]) -> LearnedIds {
        LearnedIds::of(words.iter().map(|word| (LearnedId::new(*word).unwrap(), word % 2 == 1)))
    }

    #[test]
    fn the_oldest_id_gives_way_and_each_keeps_its_flag() {
        for (shown, held) in
            [(&[4, 3, 2, 1, 0][..], [4, 3, 2]), (&[1, 2, 1, 3], [1, 2, 3]), (&[0, 0, 1, 2, 0], [0, 1, 2])]
        {
            assert!(
                ids(shown)
                    .iter()
                    .map(|(id, flag)| (id.word(), flag))
                    .eq(held.map(|word| (word, word % 2 == 1)))
            );
        }
    }

    #[test]
    fn a_moved_client_keeps_its_ids_in_order_and_none_of_them_steers() {
        for words in [&[][..], &[2], &[4, 3, 2]] {
            let moved = ids(words).all_contested();
            assert!(moved.iter().map(|(id, _)| id.word()).eq(words.iter().copied()));
            assert!(!moved.steers_by(|_| true));
        }
    }

    #[test]
    fn a_copy_that_lags_displaces_no_later_id_whatever_its_tick() {
        let (behind, ahead) = (ids(&[3, 2, 1]), ids(&[5, 4, 3]));
        for is_fresh in [false, true] {
            assert_eq!([behind.merged(ahead, is_fresh), ahead.merged(behind, is_fresh)], [ahead; 2]);
            let none = LearnedIds::NONE;
            assert_eq!([none.merged(ahead, is_fresh), ahead.merged(none, is_fresh)], [ahead; 2]);
        }
    }

    #[test]
    fn of_lists_with_nothing_in_common_the_fresher_comes_first() {
        let (held, copy) = (ids(&[2, 1]), ids(&[8, 7]));
        assert_eq!([held.merged(copy, true), held.merged(copy, false)], [ids(&[8, 7, 2]), ids(&[2, 1, 8])]);
    }
}
