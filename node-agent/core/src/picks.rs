//! The sequence that a group's new clients are drawn from.

mod maglev;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ulb_layout::{BackendId, PICKS_PER_PAGE, Page, PageKey};

use crate::collections::IdSet;
use crate::desired::Algorithm;

/// Primes, each just short of a whole number of pages. There are few, since a change of size reshuffles
/// the table.
const MAGLEV_SIZES: [usize; 3] = [4093, 16381, 65521];
/// With this many places each, shares differ by 1% at most.
const PLACES_PER_BACKEND: usize = 100;
/// Fills the places of a share that is dropped. No backend has this id, so the programs count the packet as
/// `no_backend`, and make no association.
pub const DROPPED: BackendId = 0;

/// A backend that takes new clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightedBackend {
    pub identity: u64,
    pub id: BackendId,
    /// Never 0.
    pub weight: u16,
}

impl WeightedBackend {
    const DROP: Self = Self { identity: 0, id: DROPPED, weight: 1 };
}

/// A part of the new clients, and the backends that divide it by their own weights. Without any it is dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share<B = WeightedBackend> {
    /// Never 0.
    pub weight: u32,
    pub backends: Vec<B>,
}

impl<B> Share<B> {
    pub fn map<C>(&self, convert: impl FnMut(&B) -> C) -> Share<C> {
        Share { weight: self.weight, backends: self.backends.iter().map(convert).collect() }
    }
}

impl Share {
    fn backend_weights(&self) -> Vec<u32> {
        self.backends.iter().map(|backend| backend.weight.into()).collect()
    }
}

/// The most pages that this many groups and backends can need.
pub const fn most_pages(groups: u32, backends: u32) -> u32 {
    // The largest size starts where the one before runs out, at under two pages for each backend.
    let sequences = groups * MAGLEV_SIZES[0].div_ceil(PICKS_PER_PAGE) as u32 + 2 * backends;
    let rosters = groups + backends / PICKS_PER_PAGE as u32;
    sequences + rosters
}

fn table_size(eligible: usize) -> usize {
    let fitting = MAGLEV_SIZES.into_iter().find(|size| *size >= eligible * PLACES_PER_BACKEND);
    fitting.unwrap_or(MAGLEV_SIZES[MAGLEV_SIZES.len() - 1])
}

/// It is empty if no share has a backend.
pub fn sequence(algorithm: Algorithm, shares: &[Share]) -> Vec<BackendId> {
    let count = IdSet::from_iter(shares.iter().flat_map(|share| &share.backends).map(|it| it.id)).count();
    if count == 0 {
        return Vec::new();
    }
    let mut shares = shares.to_vec();
    for share in shares.iter_mut().filter(|share| share.backends.is_empty()) {
        share.backends.push(WeightedBackend::DROP);
    }
    let size = table_size(count);
    if algorithm == Algorithm::Maglev && (count > 1 || shares.len() > 1) {
        return maglev::fill(shares, size);
    }
    let turns = nested_turns(&shares).take(period(&shares).min(size));
    turns.map(|(share, backend)| shares[share].backends[backend].id).collect()
}

/// Whose turn it is, as a share and one of its backends. The shares take turns first, so that rounding among a
/// Service's pods can't add up to an error in the Service's share.
fn nested_turns(shares: &[Share]) -> impl Iterator<Item = (usize, usize)> + use<> {
    let mut within: Vec<_> = shares.iter().map(|share| turns(share.backend_weights())).collect();
    turns(shares.iter().map(|share| share.weight).collect())
        .map_while(move |share| Some((share, within[share].next()?)))
}

/// After this many of [`nested_turns`], each backend has had exactly its part.
fn period(shares: &[Share]) -> usize {
    let round = |weights: Vec<u32>| {
        let weights = || weights.iter().map(|&weight| weight as usize);
        weights().sum::<usize>() / weights().reduce(greatest_common_divisor).unwrap_or(1)
    };
    let least_common_multiple = |a: usize, b| (a / greatest_common_divisor(a, b)).saturating_mul(b);
    let rounds = shares.iter().map(|share| round(share.backend_weights())).fold(1, least_common_multiple);
    round(shares.iter().map(|share| share.weight).collect()).saturating_mul(rounds)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Whose turn it is, without end: first each once, and then each as often as its weight says, evenly spaced.
/// Equal weights go round in order.
fn turns(weights: Vec<u32>) -> impl Iterator<Item = usize> {
    let are_equal = weights.iter().all(|weight| *weight == weights[0]);
    let queued = if are_equal { 0 } else { weights.len() };
    let mut queue: BinaryHeap<_> = (0..queued).map(|index| Reverse((0, index, 0_u64))).collect();
    let mut round = (0..weights.len()).cycle();
    std::iter::from_fn(move || {
        if are_equal {
            return round.next();
        }
        let mut next = queue.peek_mut()?;
        let Reverse((_, index, before)) = *next;
        let taken = before + 1;
        // Half a step ahead, so that shares round to the nearest place.
        *next = Reverse((((2 * taken + 1) << 32) / u64::from(weights[index]), index, taken));
        Some(index)
    })
}

/// The last page repeats the start, so that an index into a longer, earlier sequence finds a backend.
pub(crate) fn pages(sequence: &[BackendId]) -> impl Iterator<Item = Page> {
    sequence.chunks(PICKS_PER_PAGE).map(|ids| {
        Page::try_from(ids).unwrap_or_else(|_| {
            let mut ids = ids.iter().chain(sequence.iter().cycle());
            std::array::from_fn(|_| ids.next().copied().unwrap_or(DROPPED))
        })
    })
}

/// The pages of a roster, with their numbers.
pub(crate) fn roster_pages(roster: &[BackendId]) -> impl Iterator<Item = (u16, Page)> {
    let page = |ids: &[BackendId]| std::array::from_fn(|place| ids.get(place).copied().unwrap_or(0));
    (PageKey::ROSTER..).zip(roster.chunks(PICKS_PER_PAGE).map(page))
}

#[cfg(test)]
mod tests;
