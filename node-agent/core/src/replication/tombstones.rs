//! Associations that were removed on purpose, so that a node that missed it can't bring them back.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use crate::portable::Association;

/// In ticks.
const LIFETIME: u32 = 3600;
/// In ticks. `forget` runs on every node and is replicated too, so one removal arrives several times.
const DUPLICATE_WINDOW: u32 = 3;
const MAX_TOMBSTONES: usize = 1 << 18;

type TombstoneKey = (u64, SocketAddr, u64);

#[derive(Debug, Default)]
pub(super) struct Tombstones {
    /// The tick of each removal.
    removed: BTreeMap<TombstoneKey, u32>,
    oldest_first: VecDeque<(TombstoneKey, u32)>,
}

fn key(association: &Association) -> TombstoneKey {
    (association.group, association.client, association.backend)
}

impl Tombstones {
    /// `removal.tick` is when it was removed. Returns whether the removal was not known yet.
    pub fn add(&mut self, removal: &Association) -> bool {
        if self.removed_at(removal).is_some_and(|at| removal.tick <= at.saturating_add(DUPLICATE_WINDOW)) {
            return false;
        }
        if self.oldest_first.len() == MAX_TOMBSTONES {
            self.drop_oldest();
        }
        self.removed.insert(key(removal), removal.tick);
        self.oldest_first.push_back((key(removal), removal.tick));
        true
    }

    pub fn removed_at(&self, association: &Association) -> Option<u32> {
        self.removed.get(&key(association)).copied()
    }

    pub fn all(&self) -> impl Iterator<Item = Association> {
        self.removed.iter().map(|(&(group, client, backend), &tick)| Association {
            group,
            client,
            backend,
            frontend: None,
            tick,
            established: false,
            snat: None,
            ids: Default::default(),
        })
    }

    pub fn expire(&mut self, tick: u32) {
        while self.oldest_first.front().is_some_and(|(_, at)| at.saturating_add(LIFETIME) < tick) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        if let Some((key, at)) = self.oldest_first.pop_front()
            && self.removed.get(&key) == Some(&at)
        {
            self.removed.remove(&key);
        }
    }
}
