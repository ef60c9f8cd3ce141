//! Maglev's table (Eisenbud et al., NSDI 2016). Each backend walks its own permutation of the places, and in turn takes
//! the next that is free. Only identities matter, so every node builds the same table.

use ulb_layout::{BackendId, mix};

use super::{DROPPED, Share, WeightedBackend, nested_turns};

/// `size` is a prime below 2^16.
pub(super) fn fill(mut shares: Vec<Share>, size: usize) -> Vec<BackendId> {
    shares.iter_mut().for_each(|share| share.backends.sort_unstable_by_key(|backend| backend.identity));
    let mut walks: Vec<_> = shares.iter().map(|share| share.map(|it| Walk::new(it, size)).backends).collect();
    // The walks look at several places for each that they take. As bits, those fit the first-level cache.
    let (mut table, mut taken) = (vec![DROPPED; size], Box::new(Places([0; _])));
    let mut turns = nested_turns(&shares);
    // Half of all steps would be for these last places. It is quicker to work out how far away each is.
    let last = (size / 2).isqrt();
    for (share, backend) in turns.by_ref().take(size - last) {
        let walk = &mut walks[share][backend];
        let place = walk.go_to_free(&taken, size as u32);
        taken.insert(place);
        table[usize::from(place)] = walk.id;
    }
    let mut free = Vec::from_iter((0..size as u16).filter(|place| !taken.contains(*place)));
    for (share, backend) in turns.take(last) {
        let walk = &walks[share][backend];
        table[usize::from(free.swap_remove(walk.nearest(&free, size as u32)))] = walk.id;
    }
    table
}

struct Places([u64; 1 << 10]);

impl Places {
    fn contains(&self, place: u16) -> bool {
        self.0[usize::from(place / 64)] >> (place % 64) & 1 == 1
    }

    fn insert(&mut self, place: u16) {
        self.0[usize::from(place / 64)] |= 1 << (place % 64);
    }
}

struct Walk {
    id: BackendId,
    /// All places that the walk has before this one are taken.
    place: u16,
    step: u16,
}

impl Walk {
    fn new(backend: &WeightedBackend, size: usize) -> Self {
        let hash = mix(backend.identity) as usize;
        let (place, step) = ((hash >> 32) % size, (hash & 0xffff_ffff) % (size - 1) + 1);
        Self { id: backend.id, place: place as u16, step: step as u16 }
    }

    fn go_to_free(&mut self, taken: &Places, size: u32) -> u16 {
        let (mut place, step) = (u32::from(self.place), u32::from(self.step));
        while taken.contains(place as u16) {
            place = (place + step).min((place + step).wrapping_sub(size));
        }
        self.place = place as u16;
        self.place
    }

    /// The index of the place that the walk would come to first.
    fn nearest(&self, places: &[u16], size: u32) -> usize {
        let (start, per_place) = (u32::from(self.place), inverse(self.step.into(), size));
        let steps_to = |place: u32| (place + size - start) % size * per_place % size;
        (0..places.len()).min_by_key(|index| steps_to(places[*index].into())).expect("each turn has a place")
    }
}

/// The number whose product with `number` is 1, modulo the prime. By Fermat's little theorem, that is a power.
fn inverse(number: u32, prime: u32) -> u32 {
    (0..u16::BITS).rev().fold(1, |power, bit| {
        let squared = power * power % prime;
        if (prime - 2) >> bit & 1 == 1 { squared * number % prime } else { squared }
    })
}
