//! What an election wants done.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::{BalancerId, Status};
use crate::desired::Roles;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// What to program, once `informed`.
    pub roles: Arc<Roles>,
    /// Every peer has had its chance to answer. Once so, it stays so.
    pub informed: bool,
    /// What to tell whoever listens.
    pub status: Arc<Status>,
    /// Whose heartbeats to listen to, and whether each is a fellow, who gets the quicker ones.
    pub watched: BTreeMap<String, bool>,
    /// The fellows that don't answer, or whose agent doesn't.
    pub missing: BTreeSet<String>,
    /// Whose associations to copy.
    pub sources: BTreeMap<String, Source>,
    /// The addresses that this node announces, and another does too.
    pub contested: BTreeSet<IpAddr>,
    /// The UIDs of the balancers that this node could serve once it has caught up.
    pub catching_up: BTreeSet<String>,
    /// This node has a role that another could take.
    pub replaceable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// A new one calls for a new catch-up.
    pub epoch: u64,
    pub balancers: BTreeSet<BalancerId>,
}
