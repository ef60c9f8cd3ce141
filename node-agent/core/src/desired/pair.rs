//! Does for the hosts of a pair what the operator does for nodes. Each works it out alone, from its own file.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Balancer, Cluster, Config};
use crate::peer::hash_name;

/// A VNI has 24 bits, and 0 means none.
const VNIS: u64 = (1 << 24) - 1;

/// A file's config, for a member of `cluster`. A balancer that is the same in `last` keeps its `Arc`.
pub fn paired(file: &Config, cluster: &Arc<Cluster>, force_announce: bool, last: &Config) -> Config {
    let mut taken = BTreeSet::new();
    let balancers = file.balancers.iter().map(|(uid, balancer)| {
        // By the name, so that hosts whose files differ still agree on the balancers that both have.
        let first = hash_name(uid) % VNIS;
        let vni = (first..).map(|number| (number % VNIS + 1) as u32).find(|vni| taken.insert(*vni));
        let balancer = Balancer {
            vni: vni.expect("there are more VNIs than balancers"),
            force_announce: balancer.force_announce || force_announce && balancer.announce,
            ..Balancer::clone(balancer)
        };
        let same = last.balancers.get(uid).filter(|last| ***last == balancer);
        (uid.clone(), same.cloned().unwrap_or_else(|| Arc::new(balancer)))
    });
    Config { balancers: balancers.collect(), cluster: Some(Arc::clone(cluster)), ..file.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::desired::HandOffKeys;

    #[test]
    fn balancers_whose_names_hash_alike_get_different_vnis() {
        let (this_node, nodes, inside, leaving, without_agent) = Default::default();
        let keys = HandOffKeys { current: [0; 16], other: None };
        let cluster =
            Cluster { this_node, nodes, keys, inside, leaving, without_agent, has_pods: false }.into();
        let balancers = (0..20_000).map(|number| (number.to_string(), Arc::default())).collect();
        let file = Config { balancers, ..Config::default() };
        let hashes = BTreeSet::from_iter(file.balancers.keys().map(|uid| hash_name(uid) % VNIS));
        let config = paired(&file, &cluster, false, &Config::default());
        let vnis = BTreeSet::from_iter(config.balancers.values().map(|balancer| balancer.vni));
        assert!(hashes.len() < vnis.len() && vnis.len() == file.balancers.len());
        assert!(vnis.iter().all(|vni| (1..1 << 24).contains(vni)));
    }
}
