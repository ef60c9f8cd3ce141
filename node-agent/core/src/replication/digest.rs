//! A summary of a table, from which a peer can tell what to send. So a node that has caught up with
//! one peer gets little from the other fourteen.

use ulb_layout::mix;

use super::groups::{ReplicatedGroups, key};
use crate::peer::Protocol;
use crate::portable::Association;

/// Clients are hashed into buckets, and each bucket holds a sum over its associations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest {
    /// The salt is new each time, so that two tables that once looked alike by chance don't do so again.
    pub(super) salt: u64,
    /// Empty for an empty table.
    pub(super) sums: Vec<u32>,
}

impl Digest {
    pub(super) const MAX_BUCKETS: usize = 1 << 17;

    /// A blank digest for about this many associations.
    pub fn new(associations: u64, salt: u64) -> Self {
        Self { salt, sums: vec![0; associations.div_ceil(8).min(Self::MAX_BUCKETS as u64) as usize] }
    }

    /// A blank digest that can be compared with this one.
    pub fn blank(&self) -> Self {
        Self { salt: self.salt, sums: vec![0; self.sums.len()] }
    }

    /// Whether this is the digest of an empty table, which lacks everything.
    pub fn is_empty(&self) -> bool {
        self.sums.is_empty()
    }

    pub fn add(&mut self, association: &Association, groups: &ReplicatedGroups, protocol: Protocol) {
        let Some((bucket, hash)) = self.place(association) else { return };
        let state = u64::from(groups.period(association)) << 1 | u64::from(association.established);
        let frontend = association.frontend.filter(|_| protocol != Protocol::V1);
        let state = state ^ frontend.map_or(0, |frontend| key(frontend).client_hash());
        let snat = association.snat.filter(|_| protocol >= Protocol::V3);
        let state = state ^ snat.map_or(0, |snat| mix(key(snat.mapped).client_hash()));
        let state = state ^ if protocol >= Protocol::V3 { association.ids.digest() } else { 0 };
        self.sums[bucket] =
            self.sums[bucket].wrapping_add(mix(mix(hash ^ association.backend) ^ state) as u32);
    }

    /// Whether the table that `self` sums up may lack this association, which is in `ours`.
    pub fn may_lack(&self, association: &Association, ours: &Self) -> bool {
        self.place(association).is_none_or(|(bucket, _)| ours.sums.get(bucket) != Some(&self.sums[bucket]))
    }

    fn place(&self, association: &Association) -> Option<(usize, u64)> {
        let hash = mix(key(association.client).client_hash() ^ association.group ^ self.salt);
        Some((hash.checked_rem(self.sums.len() as u64)? as usize, hash))
    }
}
