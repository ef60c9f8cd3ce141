//! The sequence that a pool's new clients are drawn from.

use ulb_layout::table::mix;
use ulb_layout::{BackendId, PICKS_PER_PAGE, Page};

use crate::desired::{Algorithm, Backend, BackendState};

/// Primes, each just short of a whole number of pages. Few, since a change of size reshuffles.
const MAGLEV_SIZES: [usize; 3] = [4093, 16381, 65521];
/// With this many places each, shares differ by 1% at most.
const PLACES_PER_BACKEND: usize = 100;

/// A backend that takes new clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taker {
    pub identity: u64,
    pub id: BackendId,
}

/// The rank that backends must have to take new clients: the best of any, so that draining ones,
/// or ones that lack a port, are used only when there is nothing better.
pub(crate) fn rank(backend: &Backend) -> Option<(BackendState, usize)> {
    let lacking = backend.ports.iter().filter(|port| port.is_none()).count();
    (backend.state < BackendState::Lingering && lacking < backend.ports.len())
        .then_some((backend.state, lacking))
}

/// The most pages that this many pools and backends can need.
pub const fn most_pages(pools: u32, backends: u32) -> u32 {
    // The largest size starts where the one before runs out, at under two pages for each backend.
    pools * MAGLEV_SIZES[0].div_ceil(PICKS_PER_PAGE) as u32 + 2 * backends
}

pub(crate) fn length(algorithm: Algorithm, takers: usize) -> usize {
    match algorithm {
        Algorithm::Maglev if takers > 1 => {
            let fitting = MAGLEV_SIZES.into_iter().find(|size| *size >= takers * PLACES_PER_BACKEND);
            fitting.unwrap_or(MAGLEV_SIZES[MAGLEV_SIZES.len() - 1])
        }
        _ => takers,
    }
}

pub fn sequence(algorithm: Algorithm, takers: &[Taker]) -> Vec<BackendId> {
    match algorithm {
        Algorithm::Maglev if takers.len() > 1 => maglev(takers),
        _ => takers.iter().map(|taker| taker.id).collect(),
    }
}

/// The last page repeats the start, so that an index into a longer, earlier sequence finds a backend.
pub(crate) fn pages(sequence: &[BackendId]) -> impl Iterator<Item = Page> {
    (0..sequence.len())
        .step_by(PICKS_PER_PAGE)
        .map(|start| std::array::from_fn(|offset| sequence[(start + offset) % sequence.len()]))
}

/// Each backend walks its own permutation of the places, and in turn takes the next that is free
/// (Eisenbud et al., NSDI 2016). Only identities matter, so every node builds the same table.
fn maglev(takers: &[Taker]) -> Vec<BackendId> {
    let size = length(Algorithm::Maglev, takers.len());
    let mut takers = takers.to_vec();
    takers.sort_unstable_by_key(|taker| taker.identity);
    let mut walks: Vec<_> = takers
        .iter()
        .map(|taker| {
            let hash = mix(taker.identity) as usize;
            (taker.id, (hash >> 32) % size, (hash & 0xffff_ffff) % (size - 1) + 1)
        })
        .collect();
    let mut table = vec![0; size];
    for turn in 0..size {
        let (id, place, step) = &mut walks[turn % takers.len()];
        while table[*place] != 0 {
            *place += *step;
            *place -= if *place >= size { size } else { 0 };
        }
        table[*place] = *id;
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn takers(count: u16) -> Vec<Taker> {
        (1..=count).map(|id| Taker { identity: mix(id.into()), id }).collect()
    }

    #[test]
    fn maglev_gives_equal_shares() {
        for count in [2, 3, 40, 41, 163, 164, 655] {
            let mut places = vec![0_usize; count.into()];
            for id in sequence(Algorithm::Maglev, &takers(count)) {
                places[usize::from(id) - 1] += 1;
            }
            let (least, most) = (*places.iter().min().unwrap(), *places.iter().max().unwrap());
            assert!(least >= PLACES_PER_BACKEND && most - least <= 1, "{count}: {least} to {most}");
        }
    }

    #[test]
    fn maglev_ignores_the_order_of_backends() {
        let mut reversed = takers(7);
        reversed.reverse();
        assert_eq!(sequence(Algorithm::Maglev, &reversed), sequence(Algorithm::Maglev, &takers(7)));
    }

    #[test]
    fn removing_a_backend_leaves_nearly_all_other_places_alone() {
        let (before, after) =
            (sequence(Algorithm::Maglev, &takers(10)), sequence(Algorithm::Maglev, &takers(9)));
        let moved = before.iter().zip(&after).filter(|(old, new)| **old != 10 && old != new).count();
        assert!(moved < before.len() / 50, "{moved} of {} moved", before.len());
    }

    #[test]
    fn round_robin_keeps_the_order_and_pads_its_page_with_it() {
        let sequence = sequence(Algorithm::RoundRobin, &takers(3));
        let pages: Vec<_> = pages(&sequence).collect();
        assert_eq!((sequence, pages.len()), (vec![1, 2, 3], 1));
        assert_eq!(pages[0][..5], [1, 2, 3, 1, 2]);
    }

    #[test]
    fn no_pool_needs_more_pages_than_are_set_aside() {
        for count in 1..2000 {
            let pages = length(Algorithm::Maglev, count as usize).div_ceil(PICKS_PER_PAGE);
            assert!(pages <= most_pages(1, count) as usize, "{count} backends");
        }
    }
}
