//! Which of a SNAT address's ports each node hands out. No two nodes' ports overlap, even if they can't hear each other.
//!
//! Each candidate has a block of its own, by its place among the candidates' names. Where all are homes, the blocks are
//! equal and cover all ports. A leader is the only home, so there the blocks are small, and it also gets the *common*
//! ports that they leave.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::Zeroable;
use ulb_layout::snat::{PORTS, PortSpan, SnatPool};
use ulb_layout::{Address, MAX_HOMES};

use crate::desired::{Cluster, Homes};
use crate::plan::hand_off_address;

/// The standbys' blocks together are one part in so many, which leaves a leader over 200,000 ports on four addresses.
const STANDBYS_PART: u16 = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortShare {
    pub candidates: Arc<BTreeSet<String>>,
    /// Whether the candidates elect a leader.
    pub has_leader: bool,
    /// The election gives them to one node at a time.
    pub common: CommonPorts,
}

/// Which of the common ports a node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommonPorts {
    #[default]
    None,
    /// Those that lie in no block, however many candidates there are.
    Lasting,
    All,
}

impl PortShare {
    fn block_length(&self) -> u16 {
        match self.candidates.len() as u16 {
            0 | 1 => PORTS.count,
            count if self.has_leader => PORTS.count / (STANDBYS_PART * (count - 1)),
            count => PORTS.count / count,
        }
    }

    /// The common ports come first, so that the block is still free when they pass to another node.
    fn spans(&self, node: &str) -> [PortSpan; 2] {
        let Some(place) = self.candidates.iter().position(|candidate| candidate == node) else {
            return Default::default();
        };
        let length = self.block_length();
        let blocks = length * self.candidates.len() as u16;
        let skipped = match self.common {
            CommonPorts::None => PORTS.count,
            // A pair's blocks take the most.
            CommonPorts::Lasting => blocks.max(2 * (PORTS.count / STANDBYS_PART)),
            CommonPorts::All => blocks,
        };
        let common = (skipped < PORTS.count)
            .then(|| PortSpan { first: PORTS.first + skipped, count: PORTS.count - skipped });
        [common.unwrap_or_default(), PortSpan { first: PORTS.first + length * place as u16, count: length }]
    }

    /// For each block, the home that knows its ports first. If there is none, only a node without copies asks another.
    fn asked(&self, homes: &Homes, cluster: &Cluster) -> [Address; MAX_HOMES] {
        let any = homes.nodes.first().filter(|_| self.has_leader || !homes.has_copies);
        let mut owners = self.candidates.iter().map(|owner| homes.nodes.get(owner));
        std::array::from_fn(|_| {
            let node = owners.next().flatten().or(any).filter(|node| **node != cluster.this_node);
            node.and_then(|node| hand_off_address(cluster, node)).map(Address::from).unwrap_or_default()
        })
    }
}

/// A pool without its addresses. `among` is `None` where this node is the only home.
pub fn pool(among: Option<(&PortShare, &Homes, &Cluster)>) -> SnatPool {
    let Some((share, homes, cluster)) = among else {
        return SnatPool { spans: [PortSpan::default(), PORTS], ..SnatPool::zeroed() };
    };
    SnatPool {
        spans: share.spans(&cluster.this_node),
        ports_per_node: share.block_length().into(),
        asked: share.asked(homes, cluster),
        ..SnatPool::zeroed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first node has the common ports.
    fn spans(count: usize, has_leader: bool, common: CommonPorts) -> Vec<[PortSpan; 2]> {
        let candidates = Arc::new(BTreeSet::from_iter((0..count).map(|number| format!("node{number}"))));
        let of = |(place, node): (usize, &String)| {
            let common = if has_leader && place == 0 { common } else { CommonPorts::None };
            PortShare { candidates: Arc::clone(&candidates), has_leader, common }.spans(node)
        };
        candidates.iter().enumerate().map(of).collect()
    }

    #[test]
    fn no_port_is_two_nodes_and_a_leader_has_room_for_200_000_clients_on_four_addresses() {
        for (count, has_leader) in (1..=MAX_HOMES).flat_map(|count| [(count, false), (count, true)]) {
            let all = spans(count, has_leader, CommonPorts::All);
            let ports =
                |span: &PortSpan| u32::from(span.first)..u32::from(span.first) + u32::from(span.count);
            let mut seen = vec![false; 1 << 16];
            for port in all.as_flattened().iter().flat_map(ports) {
                assert!(
                    port >= 1024 && !std::mem::replace(&mut seen[port as usize], true),
                    "{count}: {port}"
                );
            }
            assert!(all.iter().all(|[_, block]| block.count >= 860));
            assert!(!has_leader || 4 * all[0].iter().flat_map(ports).count() > 206_000);
        }
    }

    #[test]
    fn the_lasting_ports_are_in_no_block_whoever_the_candidates_are() {
        let all = (2..=MAX_HOMES).map(|count| spans(count, true, CommonPorts::Lasting));
        let lasting = BTreeSet::from_iter(all.clone().map(|spans| (spans[0][0].first, spans[0][0].count)));
        assert_eq!(lasting, [(26_828, 38_708)].into());
        assert!(all.flatten().all(|[_, block]| block.first + block.count <= 26_828));
    }
}
