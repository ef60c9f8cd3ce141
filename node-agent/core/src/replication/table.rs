//! What the replicator asks of this node's associations.

use super::entry::Entry;
use crate::portable::Association;

pub trait ReplicaTable {
    type Error;

    /// Merges each entry's association, unless its client has another live backend.
    fn add(&self, entries: &[Entry]) -> Result<Vec<Insertion>, Self::Error>;
    /// Changes or removes the client's association, if that still names the backend of `old`.
    fn replace(&self, old: &Association, new: Option<&Association>) -> Result<(), Self::Error>;
    /// The table's association for the client of `like`.
    fn find(&self, like: &Association) -> Result<Option<Association>, Self::Error>;
    /// Whether the association's balancer, backend and SNAT address are programmed.
    fn knows(&self, association: &Association) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Insertion {
    Merged,
    /// The client has used another frontend since, and the table has kept this association.
    Outdated(Association),
    /// The client has another backend, and the table has kept this association.
    Conflict(Association),
    /// Its balancer, backend or SNAT address is not programmed.
    Unknown,
}

impl Insertion {
    /// What became of `offered`, now that the table holds `held` for its client.
    pub fn of(offered: &Association, held: Association) -> Self {
        if held.backend != offered.backend {
            Self::Conflict(held)
        } else if held.tick > offered.tick && held.frontend != offered.frontend {
            Self::Outdated(held)
        } else {
            Self::Merged
        }
    }
}
