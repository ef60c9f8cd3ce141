//! The tables of associations and of reply records: arrays of four-slot buckets.
//!
//! A key has four candidate buckets: two in the main part, which is half full at the stated
//! capacity, and two in an overflow part an eighth of its size. It takes the first free slot, so
//! nearly every key lies in its first bucket. Only when all sixteen slots are taken is one evicted.
//!
//! A slot belongs to whoever swaps its value word. Readers take no lock: they match the key, read
//! the value, and match the key again.

use bytemuck::{Pod, Zeroable};

use crate::{Address, BackendId, FrontendId, GroupId, Port, mix};

pub const SLOTS: usize = 4;
pub const CANDIDATES: usize = 4;

/// `W` is 1 for IPv4 associations, whose bucket is one cache line, and else 3.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Slot<const W: usize> {
    pub key: Key<W>,
    pub value: Value,
}

#[expect(unsafe_code, reason = "bytemuck can't derive this for a generic struct")]
// SAFETY: nothing but `u64`s, so there is no padding and any bits will do.
unsafe impl<const W: usize> Pod for Slot<W> {}

pub type Bucket<const W: usize> = [Slot<W>; SLOTS];

const _: () = assert!(size_of::<Bucket<1>>() == 64 && size_of::<Bucket<3>>() == 128);

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Key<const W: usize>(pub [u64; W]);

impl<const W: usize> Key<W> {
    #[inline(always)]
    pub const fn association(group: GroupId, client: Address, port: Port) -> Self {
        Self::pack(client, if W == 1 { client.v4_word() } else { 0 }, port, group)
    }

    #[inline(always)]
    const fn pack(client: Address, low: u32, port: Port, high: u16) -> Self {
        let mut words = [0; W];
        if W == 3 {
            words[0] = client.0[0];
            words[1] = client.0[1];
        }
        words[W - 1] = low as u64 | (port.0 as u64) << 32 | (high as u64) << 48;
        Self(words)
    }

    /// The group in an association's key.
    #[inline(always)]
    pub const fn group(&self) -> GroupId {
        (self.0[W - 1] >> 48) as GroupId
    }

    #[inline(always)]
    pub const fn client(&self) -> (Address, Port) {
        let address =
            if W == 1 { Address::from_v4_word(self.0[0] as u32) } else { Address([self.0[0], self.0[1]]) };
        (address, Port((self.0[W - 1] >> 32) as u16))
    }

    #[inline(always)]
    pub const fn hash(&self, secret: &Secret) -> u64 {
        let word = if W == 1 {
            self.0[0]
        } else {
            // NH, as in UMAC: without the secret, no two keys are likely to give one sum.
            nh(self.0[0], secret.0[2]).wrapping_add(nh(self.0[1], secret.0[3])).wrapping_add(self.0[W - 1])
        };
        let word = (word ^ secret.0[0]).wrapping_mul(secret.0[1]);
        (word ^ word >> 32).wrapping_mul(secret.0[1])
    }
}

impl<const W: usize> Key<W> {
    /// An association's key in the form that holds either family.
    #[inline(always)]
    pub const fn widen(&self) -> Key<3> {
        let (client, port) = self.client();
        Key::association(self.group(), client, port)
    }
}

impl Key<3> {
    /// Whether an association's key is for an IPv4 client.
    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.0[0] == 0
    }

    /// The reverse of [`Key::widen`].
    #[inline(always)]
    pub const fn narrow<const W: usize>(&self) -> Key<W> {
        let (client, port) = self.client();
        Key::association(self.group(), client, port)
    }

    /// The hash of an association's key, as its family's table has it.
    #[inline(always)]
    pub const fn association_hash(&self, secret: &Secret) -> u64 {
        if self.is_v4() { self.narrow::<1>().hash(secret) } else { self.hash(secret) }
    }

    /// A hash of the client in an association's key. It leaves out the group's id, and so is the same on
    /// every node.
    #[inline(always)]
    pub const fn client_hash(&self) -> u64 {
        mix(mix(self.0[0] ^ self.0[2] << 16) ^ self.0[1])
    }

    /// Only 32 bits of the backend's address fit, so check the backend that the value names.
    #[inline(always)]
    pub const fn reply_record(backend: Address, backend_port: Port, client: Address, port: Port) -> Self {
        Self::pack(client, backend.fold(), port, backend_port.0)
    }
}

#[inline(always)]
const fn nh(word: u64, key: u64) -> u64 {
    let low = (word as u32).wrapping_add(key as u32);
    let high = ((word >> 32) as u32).wrapping_add((key >> 32) as u32);
    low as u64 * high as u64
}

/// Keeps a sender from aiming at one bucket. It lives as long as the tables do.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Secret([u64; 4]);

impl Secret {
    pub const fn new(mut random: [u64; 4]) -> Self {
        // The multiplier must be odd to lose no bits.
        random[1] |= 1;
        Self(random)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Geometry {
    pub main: u32,
    pub overflow: u32,
}

impl Geometry {
    /// Keeps the odds of an early eviction negligible in a tiny table too.
    const LEAST_OVERFLOW: u32 = 32;

    pub const fn for_capacity(capacity: u32) -> Self {
        let main = capacity.div_ceil(SLOTS as u32 / 2);
        Self { main, overflow: main / 8 + Self::LEAST_OVERFLOW }
    }

    /// The geometry of a table that has this many buckets.
    pub const fn of_table(buckets: u32) -> Self {
        let main = (buckets.saturating_sub(Self::LEAST_OVERFLOW) * 8).div_ceil(9);
        Self { main, overflow: buckets - main }
    }

    pub const fn capacity(self) -> u32 {
        self.main * (SLOTS as u32 / 2)
    }

    pub const fn buckets(self) -> u32 {
        self.main + self.overflow
    }

    /// The bucket of the `candidate`th choice.
    #[inline(always)]
    pub const fn bucket(self, hash: u64, candidate: usize) -> u32 {
        let bits = if candidate == 0 { hash } else { mix(hash.wrapping_add(candidate as u64)) } >> 32;
        if candidate < 2 {
            ((bits * self.main as u64) >> 32) as u32
        } else {
            self.main + ((bits * self.overflow as u64) >> 32) as u32
        }
    }
}

/// From the low end: backend (16 bits), frontend last used (16), tick (30), a spare bit, and
/// whether it is established.
///
/// A reply record with frontend 0 says that the client reached the backend some other way.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Value(pub u64);

impl Value {
    pub const FREE: Self = Self(0);
    /// A program is writing the key.
    pub const CLAIMED: Self = Self(!0 << 16);
    /// The agent is wiping the key. If it dies first, its next sweep finishes the job.
    pub const WIPING: Self = Self(!0 << 17);
    const ESTABLISHED: u64 = 1 << 63;

    #[inline(always)]
    pub const fn new(backend: BackendId, frontend: FrontendId, tick: u32, established: bool) -> Self {
        let established = if established { Self::ESTABLISHED } else { 0 };
        Self(backend as u64 | (frontend as u64) << 16 | (tick as u64) << 32 | established)
    }

    /// 0 unless the slot holds an entry.
    #[inline(always)]
    pub const fn backend(self) -> BackendId {
        self.0 as BackendId
    }

    #[inline(always)]
    pub const fn frontend(self) -> FrontendId {
        (self.0 >> 16) as FrontendId
    }

    #[inline(always)]
    pub const fn tick(self) -> u32 {
        (self.0 >> 32) as u32 & TICK_MASK
    }

    #[inline(always)]
    pub const fn established(self) -> bool {
        self.0 & Self::ESTABLISHED != 0
    }

    pub const fn seen_at(self, tick: u32) -> Self {
        Self::new(self.backend(), self.frontend(), tick, self.established())
    }

    /// For the start of an agent, before which the tick stood still at `then`. A client seen at that tick may
    /// have sent at any time since. A later tick is a copy's, which an earlier release rounded up.
    pub const fn resumed(self, then: u32, now: u32) -> Self {
        if self.tick() >= then { self.seen_at(now) } else { self }
    }

    /// A reply record that may have outlived its association. It has tick 0, until the client sends again.
    pub const fn revoked(self) -> Self {
        self.seen_at(0)
    }

    #[inline(always)]
    pub const fn is_revoked(self) -> bool {
        self.backend() != 0 && self.frontend() != 0 && self.tick() == 0
    }

    /// This value, marked as established if `also` is true.
    #[inline(always)]
    pub const fn establish(self, also: bool) -> Self {
        Self(self.0 | (also as u64) << 63)
    }

    /// The order of eviction. The lowest goes first: a free slot, then the unestablished, then the
    /// established, each by age. A slot that is being written has the highest, `u32::MAX`.
    #[inline(always)]
    pub const fn worth(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

const TICK_MASK: u32 = (1 << 30) - 1;

/// Seconds since 2025, which nodes can compare, and which last until 2059. Never 0.
pub const fn tick(unix_seconds: u64) -> u32 {
    match unix_seconds.saturating_sub(1_735_689_600) as u32 & TICK_MASK {
        0 => 1,
        tick => tick,
    }
}

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use super::*;

    #[test]
    fn a_key_gives_back_its_group_and_client() {
        let v4 = Address::from(IpAddr::from([100, 64, 1, 2]));
        let v6 = Address::from(IpAddr::from([0x2001, 0xdb8, 0, 1, 2, 3, 4, 5]));
        let short = Key::<1>::association(7, v4, Port::new(5683));
        let wide = Key::<3>::association(65535, v6, Port::new(1));
        assert_eq!((short.group(), short.client()), (7, (v4, Port::new(5683))));
        assert_eq!((wide.group(), wide.client()), (65535, (v6, Port::new(1))));
    }

    #[test]
    fn the_unestablished_give_way_before_the_oldest_established() {
        let order = [
            Value::FREE,
            Value::new(9, 9, 1, false),
            Value::new(1, 1, TICK_MASK, false),
            Value::new(9, 9, 1, true),
            Value::new(1, 1, TICK_MASK, true),
            Value::CLAIMED,
        ];
        assert!(order.is_sorted_by(|a, b| a.worth() < b.worth()));
        assert_eq!((Value::WIPING.worth(), Value::WIPING.backend()), (u32::MAX, 0));
    }

    #[test]
    fn no_tick_lies_ahead_once_the_clock_resumes() {
        let resumed = [99, 100, 160].map(|tick| Value::new(1, 1, tick, true).resumed(100, 105).tick());
        assert_eq!(resumed, [99, 105, 105]);
    }

    #[test]
    fn a_tables_size_tells_its_geometry() {
        for geometry in (1..1000).chain([1 << 20, crate::MAX_ASSOCIATIONS]).map(Geometry::for_capacity) {
            assert_eq!(Geometry::of_table(geometry.buckets()), geometry);
        }
    }

    #[test]
    fn candidates_lie_in_their_own_part_of_the_table() {
        for capacity in [1, 3, 1000, crate::MAX_ASSOCIATIONS] {
            let geometry = Geometry::for_capacity(capacity);
            for hash in (0..1000).map(mix).chain([0, u64::MAX]) {
                assert!((0..2).all(|choice| geometry.bucket(hash, choice) < geometry.main));
                let overflow = geometry.main..geometry.buckets();
                assert!((2..CANDIDATES).all(|choice| overflow.contains(&geometry.bucket(hash, choice))));
            }
        }
    }
}
