//! When a node may first attach native XDP, which resets many cards. An install starts all agents at once,
//! and the nodes should not all lose their links together.

use crate::desired::Cluster;

const MOST_WAVES: u64 = 10;
/// In seconds. A wave starts only early in its turn, so that its links are back before the next one starts.
const TURN: u64 = 15;
const START_WITHIN: u64 = 5;
/// In seconds. A node that has just booted carries little yet, so a later reset would cost more.
const JUST_BOOTED: u64 = 300;

/// Turns go by the wall clock, so that it does not matter when each agent started.
pub fn has_turn(cluster: &Cluster, unix_seconds: u64, uptime_seconds: u64) -> bool {
    let waves = MOST_WAVES.min(cluster.nodes_with_agent().count() as u64);
    let rank = cluster.nodes_with_agent().take_while(|node| **node != cluster.this_node).count() as u64;
    waves <= 1
        || uptime_seconds < JUST_BOOTED
        || (unix_seconds / TURN % waves == rank % waves && unix_seconds % TURN < START_WITHIN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::desired::HandOffKeys;

    const A_DAY: u64 = 86_400;

    fn cluster(nodes: u64, this_node: u64) -> Cluster {
        Cluster {
            this_node: format!("node{this_node}"),
            nodes: (0..nodes).map(|node| (format!("node{node}"), Vec::new())).collect(),
            keys: HandOffKeys { current: [0; 16], other: None },
            inside: Vec::new(),
            leaving: Default::default(),
            without_agent: Default::default(),
            has_pods: true,
        }
    }

    #[test]
    fn at_most_a_tenth_of_the_nodes_attach_within_ten_seconds_and_none_waits_150() {
        for nodes in [2, 3, 10, 35] {
            let views: Vec<_> = (0..nodes).map(|node| cluster(nodes, node)).collect();
            let may_attach = |seconds: std::ops::Range<u64>| {
                views.iter().filter(|view| seconds.clone().any(|now| has_turn(view, now, A_DAY))).count()
                    as u64
            };
            for start in 1_800_000_000..1_800_000_150 {
                assert!(may_attach(start..start + 10) <= nodes.div_ceil(10), "{nodes} nodes, at {start}");
                assert_eq!(may_attach(start..start + 150), nodes);
            }
        }
    }

    #[test]
    fn the_only_node_and_one_that_has_just_booted_do_not_wait() {
        let with_one_agent = Cluster { without_agent: ["node0".into()].into(), ..cluster(2, 1) };
        assert!(
            (0..150).all(|now| has_turn(&with_one_agent, now, A_DAY) && has_turn(&cluster(9, 4), now, 60))
        );
    }
}
