//! The bounds of one rebalance, toward shares that stay the same.

use std::collections::BTreeSet;

use ulb_layout::BackendId;

use super::{Move, Selection, Target, Targets};
use crate::desired::Algorithm;

/// Clients come, go and wake up meanwhile, so a plan is good for this many batches.
const BATCHES_PER_PLAN: usize = 10;

pub struct Run {
    /// Clients that come and go always leave something to move, so a run ends with the number that it first found.
    left: usize,
    batch_size: usize,
    /// These give no clients, so that nobody is moved twice.
    takers: BTreeSet<BackendId>,
}

impl Run {
    pub fn new(targets: &Targets, batch_size: usize) -> Self {
        Self { left: excess(targets), batch_size, takers: BTreeSet::new() }
    }

    pub fn is_done(&self) -> bool {
        self.left == 0
    }

    /// Starts the next plan, from a fresh count. `None` if nobody is left to move.
    pub fn plan(&mut self, mut targets: Targets, algorithm: Algorithm) -> Option<Selection> {
        let spare = |target: &mut Target| target.should_have = target.should_have.max(target.has);
        targets.values_mut().flatten().filter(|it| self.takers.contains(&it.backend)).for_each(spare);
        self.left = self.left.min(excess(&targets));
        // `LeastAssociations` gives all new clients to the same backends as the plan, which would overfill them.
        let batches = if algorithm == Algorithm::LeastAssociations { 1 } else { BATCHES_PER_PLAN };
        (!self.is_done()).then(|| Selection::new(&targets, self.left.min(self.batch_size * batches)))
    }

    /// Notes some of the latest plan's moves as made.
    pub fn note(&mut self, batch: &[Move]) {
        self.left -= batch.len();
        self.takers.extend(batch.iter().map(|it| it.to));
    }
}

fn excess(targets: &Targets) -> usize {
    targets.values().flatten().map(|target| target.excess() as usize).sum()
}
