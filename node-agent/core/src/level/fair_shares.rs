//! How many associations each backend should have, and how far a group is from that.

use std::collections::BTreeMap;

use ulb_layout::BackendId;

use super::Census;
use super::loads::weight_of;
use crate::desired::BackendState;
use crate::picks::Share;
use crate::plan::{Placed, PlacedGroup};

/// `affinity.rebalance` starts once a backend is off its share by more than this fraction.
const TOLERANCE: f64 = 0.1;
/// A backend that is over its share by fewer associations than this counts as level, since chance alone does that.
pub const NOISE: u32 = 20;

/// Each backend's part of the new clients, which is also its fair part of the associations. The backends that take
/// no new clients have none: they keep their own, and get no others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FairShares(BTreeMap<BackendId, f64>);

/// A backend's associations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub backend: BackendId,
    pub has: u32,
    pub should_have: u32,
}

impl Target {
    pub fn excess(&self) -> u32 {
        self.has.saturating_sub(self.should_have)
    }
}

impl FairShares {
    /// Draining backends take new clients if there is nothing better, but nobody should be moved to one.
    pub fn of(placed: &Placed, group: &PlacedGroup) -> Self {
        let mut takers = group.backends.iter().filter(|backend| backend.takes_new_clients);
        let are_ready = takers.all(|it| placed.balancer.backends[it.index].state == BackendState::Ready);
        if are_ready { Self::new(&placed.shares(group)) } else { Self::default() }
    }

    pub fn new(shares: &[Share]) -> Self {
        let served = || shares.iter().filter(|share| !share.backends.is_empty());
        let (total, mut parts) =
            (served().map(|share| f64::from(share.weight)).sum::<f64>(), BTreeMap::new());
        for share in served() {
            let per_weight = f64::from(share.weight) / total / weight_of(&share.backends);
            for backend in &share.backends {
                *parts.entry(backend.id).or_default() += per_weight * f64::from(backend.weight);
            }
        }
        Self(parts)
    }

    /// The most that any backend has, as a multiple of its share. 1 for a level group.
    pub fn skew(&self, census: &Census) -> f64 {
        let over = self.compare(census).filter(|(_, has, fair)| f64::from(*has) >= fair + f64::from(NOISE));
        over.map(|(_, has, fair)| f64::from(has) / fair).fold(1.0, f64::max)
    }

    /// Whether clients should be moved without being asked. One client more or less is never worth it.
    pub fn is_uneven(&self, census: &Census) -> bool {
        self.compare(census).any(|(_, has, fair)| (f64::from(has) - fair).abs() > (fair * TOLERANCE).max(1.0))
    }

    /// Each backend gets its share, rounded up or down. Those that already have the larger number are rounded up
    /// first, which takes the fewest moves.
    pub fn targets(&self, census: &Census) -> Vec<Target> {
        let round_down = |(backend, has, fair): (_, _, f64)| {
            (Target { backend, has, should_have: fair as u32 }, fair.fract())
        };
        let mut targets: Vec<_> = self.compare(census).map(round_down).collect();
        let left = self.total(census).saturating_sub(targets.iter().map(|(it, _)| it.should_have).sum());
        let claim =
            |(target, fraction): &(Target, f64)| (*fraction > 0.0 && target.excess() > 0, fraction.to_bits());
        targets.sort_by_key(|target| std::cmp::Reverse(claim(target)));
        targets.iter_mut().take(left as usize).for_each(|(target, _)| target.should_have += 1);
        targets.sort_by_key(|(target, _)| target.backend);
        targets.into_iter().map(|(target, _)| target).collect()
    }

    fn total(&self, census: &Census) -> u32 {
        self.0.keys().map(|backend| census.of(*backend)).sum()
    }

    /// Each backend, its associations, and its share of them. A third of 300 must come out as exactly 100.
    fn compare(&self, census: &Census) -> impl Iterator<Item = (BackendId, u32, f64)> {
        let total = f64::from(self.total(census));
        let snap =
            |fair: f64| if fair >= 0.5 && (fair - fair.round()).abs() < 1e-6 { fair.round() } else { fair };
        self.0.iter().map(move |(backend, part)| (*backend, census.of(*backend), snap(total * part)))
    }
}
