//! The loads from which the programs pick under `LeastAssociations`.

use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use ulb_layout::loads::{Loads, MAX_PARTS, PLACES};
use ulb_layout::{Scheduler, mix};

use super::Census;
use crate::picks::{Share, WeightedBackend};

/// The load of one association on a backend of weight 1.
const UNIT: u32 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

/// A walk misses some of the clients that come meanwhile, and the programs' own tally does not. So such a count replaces
/// the loads only if there has been no quiet one for a while. Make a new value with each write.
#[derive(Default)]
pub struct Patience {
    busy_since: Option<Instant>,
}

impl Patience {
    /// Whether the count that has just ended should replace the loads.
    pub fn accepts(&mut self, was_quiet: bool, now: Instant) -> bool {
        was_quiet || now >= *self.busy_since.get_or_insert(now) + PATIENCE
    }
}

/// A group's scheduler while these backends take its new clients.
pub fn scheduler(shares: &[Share]) -> Scheduler {
    let words = shares.iter().flat_map(|share| {
        let backends =
            share.backends.iter().map(|it| it.identity ^ mix(u64::from(it.id) << 16 | u64::from(it.weight)));
        backends.chain([share.weight.into()])
    });
    Scheduler::least_associations(words.fold(0, |digest, word| mix(digest ^ word)) as u32)
}

/// The nodes that pick at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pickers {
    /// A hash spreads new clients evenly over the homes, so each pick stands for one on every home.
    pub homes: u32,
    /// This node's own, so that homes break ties differently.
    pub seed: u32,
}

/// Each Service keeps its share of new clients, so it is a part of its own, or several if it has too many backends
/// for one. The result is empty if the group must go by round robin.
pub fn parts(shares: &[Share], census: &Census, pickers: Pickers) -> Vec<Loads> {
    let count: usize = shares.iter().map(|share| share.backends.len().div_ceil(PLACES)).sum();
    if count > MAX_PARTS.into() || shares.iter().any(|share| share.backends.is_empty()) {
        return Vec::new();
    }
    let total: f64 = shares.iter().map(|share| f64::from(share.weight)).sum();
    let (mut parts, mut covered) = (Vec::new(), 0.0);
    for share in shares {
        for backends in deal(&share.backends, census) {
            covered += f64::from(share.weight) / total * weight_of(&backends) / weight_of(&share.backends);
            let last_point =
                if parts.len() + 1 == count { u32::MAX } else { (covered * f64::from(u32::MAX)) as u32 };
            parts.push(Loads { last_point, ..part(backends, census, pickers) });
        }
    }
    parts
}

pub(super) fn weight_of(backends: &[WeightedBackend]) -> f64 {
    backends.iter().map(|backend| f64::from(backend.weight)).sum()
}

/// Divides backends between the fewest parts, so that each part has light and heavy ones.
fn deal(backends: &[WeightedBackend], census: &Census) -> Vec<Vec<WeightedBackend>> {
    let (mut backends, hands) = (backends.to_vec(), backends.len().div_ceil(PLACES));
    backends.sort_by_key(|backend| load(backend, census));
    (0..hands).map(|hand| backends.iter().skip(hand).step_by(hands).copied().collect()).collect()
}

fn part(mut backends: Vec<WeightedBackend>, census: &Census, pickers: Pickers) -> Loads {
    backends.sort_by_key(|backend| mix(backend.identity ^ u64::from(pickers.seed)));
    let mut part = Loads { used: backends.len() as u32, words: [Loads::UNUSED; PLACES], ..Loads::zeroed() };
    for (place, backend) in backends.iter().enumerate() {
        part.words[place] = Loads::word(load(backend, census), place);
        part.steps[place] = step(backend) * pickers.homes;
        part.backends[place] = backend.id;
    }
    part
}

fn step(backend: &WeightedBackend) -> u32 {
    UNIT / u32::from(backend.weight)
}

fn load(backend: &WeightedBackend, census: &Census) -> u64 {
    u64::from(census.of(backend.id)) * u64::from(step(backend))
}
