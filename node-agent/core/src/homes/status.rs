//! What a node says of itself in its heartbeats.

use std::collections::{BTreeMap, BTreeSet};

use super::BalancerId;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// For each balancer that it is a candidate of, or still has a role in.
    pub standings: BTreeMap<BalancerId, Standing>,
    /// The peers that it has caught up with, and is following.
    pub in_step: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub fitness: Fitness,
    /// It is programmed, and has caught up.
    pub ready: bool,
    /// Of equally fit nodes, the highest fills a vacancy. It is sent, and not derived, so that nodes
    /// whose configs differ don't each wait for the other.
    pub rank: u32,
    /// Its claim to announce, or 0. The highest stands.
    pub term: u32,
    /// It is one of the homes of a balancer that nobody announces.
    pub home: bool,
}

/// A role passes to any node that is fitter than its holder, and never between equals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// Takes no role, but carries on in one until it sees a successor.
    #[default]
    Unfit,
    /// Takes a role only if no willing node can.
    Reluctant,
    Willing,
}

impl Standing {
    /// The term of a claim that a restarted agent found in the maps, and has yet to confirm.
    pub const INHERITED: u32 = 1;

    pub fn has_role(&self) -> bool {
        self.term != 0 || self.home
    }

    pub fn can_serve(&self) -> bool {
        self.ready && self.fitness != Fitness::Unfit
    }
}
