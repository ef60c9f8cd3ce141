//! A backend's own ports, and the server ids by which it has them.

use std::collections::{BTreeMap, BTreeSet};

use ulb_layout::connection_id::MAX_SERVER_ID_LENGTH;

use super::{BackendState, Balancer, PortRange};
use crate::family::Family;

/// A range of ports in blocks. The backend with server id n has the n-th.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortBlocks {
    pub range: PortRange,
    /// At least 1.
    pub size: u16,
}

impl PortBlocks {
    /// The ports past the last whole block are nobody's.
    pub fn count(self) -> u64 {
        (u64::from(self.range.last - self.range.first) + 1) / u64::from(self.size)
    }

    pub fn block(self, server_id: u64) -> Option<PortRange> {
        let first = (server_id < self.count()).then(|| self.range.first + server_id as u16 * self.size)?;
        Some(PortRange { first, last: first + (self.size - 1) })
    }
}

/// How one family of a balancer uses its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockUsage {
    pub owned: u64,
    pub vacant: u64,
    /// The ready backends that lack a block in some range.
    pub left_out: u64,
}

impl Balancer {
    pub fn blocks_of(&self, range: PortRange) -> Option<PortBlocks> {
        self.own_ports.iter().copied().find(|blocks| blocks.range == range)
    }

    /// By server id, the index in `backends` of the backend that it names: of several, the one in the best state.
    pub fn server_ids(&self, family: Family) -> BTreeMap<u64, usize> {
        let (mut seen, mut named) = (BTreeSet::new(), BTreeMap::new());
        if !self.reads_server_ids() && self.own_ports.is_empty() {
            return BTreeMap::new();
        }
        let of_family = self.backends.iter().enumerate().filter(|(_, it)| Family::of(it.address) == family);
        for (index, backend) in of_family.filter(|(_, backend)| seen.insert(&backend.identity)) {
            let id = backend.server_id.filter(|id| id >> (8 * MAX_SERVER_ID_LENGTH) == 0);
            if let Some(id) = id.filter(|_| backend.state != BackendState::Absent) {
                let claim = (backend.state, index);
                named.entry(id).and_modify(|best| *best = claim.min(*best)).or_insert(claim);
            }
        }
        named.into_iter().map(|(id, (_, index))| (id, index)).collect()
    }

    /// `None` if the balancer gives no backend its own ports.
    pub fn block_usage(&self, family: Family) -> Option<BlockUsage> {
        let counts = || self.own_ports.iter().map(|blocks| blocks.count());
        let (fewest, named) = (counts().min()?, self.server_ids(family));
        let owned = counts().map(|count| named.range(..count).count() as u64).sum();
        let served: BTreeSet<_> = named.range(..fewest).map(|(_, index)| *index).collect();
        let left_out = self.backends.iter().enumerate().filter(|(index, it)| {
            Family::of(it.address) == family && it.state == BackendState::Ready && !served.contains(index)
        });
        Some(BlockUsage { owned, vacant: counts().sum::<u64>() - owned, left_out: left_out.count() as u64 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_blocks_have_an_owner_up_to_the_last_port() {
        let blocks = |first, size| PortBlocks { range: PortRange { first, last: u16::MAX }, size };
        let written = |blocks: PortBlocks, id| blocks.block(id).map(|it| it.to_string());
        assert_eq!(written(blocks(49152, 1000), 15).as_deref(), Some("64152-65151"));
        assert_eq!(written(blocks(1, 1), 65534).as_deref(), Some("65535"));
        assert_eq!(written(blocks(1, u16::MAX), 0).as_deref(), Some("1-65535"));
        assert_eq!([16, 1 << 16, u64::MAX].map(|id| blocks(49152, 1000).block(id)), [None; 3]);
    }
}
