//! Divides the balancers into scopes, each with its own election, and chooses their candidates.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ulb_layout::MAX_HOMES;

use crate::desired::{Balancer, Cluster, Config};
use crate::peer::{BalancerHash, hash_name};

/// What one election is about: balancers that share announced addresses and so need the same leader,
/// balancers that share routed addresses and so need the same ingress nodes, or a single balancer that is neither.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Scope {
    /// Each balancer's id and UID. Never empty.
    pub balancers: Vec<(BalancerHash, String)>,
    /// The addresses that the leader announces.
    pub addresses: BTreeSet<IpAddr>,
    /// Those of them that are announced even if another host has them.
    pub forced: BTreeSet<IpAddr>,
    /// The addresses for which every ingress node announces a route. Empty if there are `addresses`.
    pub routed: BTreeSet<IpAddr>,
    pub candidates: Arc<BTreeSet<String>>,
    /// Whether this node is a candidate, or would be one if there were room for more.
    pub is_ingress: bool,
    /// The UIDs of the balancers with SNAT.
    pub with_snat: Vec<String>,
}

impl Scope {
    pub fn ids(&self) -> impl Iterator<Item = BalancerHash> {
        self.balancers.iter().map(|(id, _)| *id)
    }

    pub fn uids(&self) -> impl Iterator<Item = &str> {
        self.balancers.iter().map(|(_, uid)| uid.as_str())
    }

    pub fn is_announced(&self) -> bool {
        !self.addresses.is_empty()
    }

    /// A node's rank differs from scope to scope, which spreads the addresses over the candidates.
    pub fn rank_of(&self, node: &str) -> u32 {
        ulb_layout::mix(self.balancers[0].0.0 ^ hash_name(node)) as u32
    }
}

pub(super) fn scopes(config: &Config, cluster: &Cluster) -> Vec<Scope> {
    // All scopes use the same order, so a node has few peers however many balancers there are.
    let mut ranked: Vec<_> = cluster.nodes_with_agent().collect();
    ranked.sort_by_cached_key(|node| (cluster.leaving.contains(*node), hash_name(node)));
    let of_all_nodes = Arc::new(first(&ranked, |_| true));

    let scope = |(balancers, addresses): (Vec<&Balancer>, BTreeSet<_>)| {
        let selections: Vec<_> = balancers.iter().filter_map(|it| it.ingress_nodes.as_ref()).collect();
        let reranked = speakers_first(&ranked, &balancers, cluster);
        let candidates = match (selections.first(), &reranked) {
            (None, None) => Arc::clone(&of_all_nodes),
            (None, Some(ranked)) => Arc::new(first(ranked, |_| true)),
            (Some(one), _) => {
                let ranked = reranked.as_ref().unwrap_or(&ranked);
                let common = first(ranked, |node| selections.iter().all(|nodes| nodes.contains(node)));
                // With no node in common, it is better to serve one balancer than none.
                Arc::new(if common.is_empty() { first(ranked, |node| one.contains(node)) } else { common })
            }
        };
        let this_node = &cluster.this_node;
        let is_ingress =
            candidates.contains(this_node) || selections.iter().all(|nodes| nodes.contains(this_node));
        let (addresses, routed) = match balancers[0].routing {
            None => (addresses, BTreeSet::new()),
            Some(_) => (BTreeSet::new(), addresses),
        };
        let forced = balancers.iter().flat_map(|it| it.forced_addresses()).collect();
        let with_snat = balancers.iter().filter(|it| !it.snat.is_empty()).map(|it| it.uid.clone()).collect();
        let balancers = balancers.iter().map(|it| (BalancerHash::of(&it.uid), it.uid.clone())).collect();
        Scope { balancers, addresses, forced, routed, candidates, is_ingress, with_snat }
    };
    linked_by_addresses(config, cluster).into_iter().map(scope).collect()
}

fn first(ranked: &[&String], is_admitted: impl Fn(&String) -> bool) -> BTreeSet<String> {
    ranked.iter().copied().filter(|node| is_admitted(node)).take(MAX_HOMES).cloned().collect()
}

/// Prefers the nodes with a BGP session. They get the packets, and a node that is drained must hear of their routes.
/// `None` if that makes no difference.
fn speakers_first<'a>(
    ranked: &[&'a String],
    balancers: &[&Balancer],
    cluster: &Cluster,
) -> Option<Vec<&'a String>> {
    let speakers = balancers.iter().map(|it| it.bgp_nodes.as_ref()).collect::<Option<Vec<_>>>()?;
    let mut ranked = ranked.to_vec();
    ranked.sort_by_cached_key(|node| {
        (cluster.leaving.contains(*node), !speakers.iter().any(|it| it.contains(*node)))
    });
    Some(ranked)
}

fn linked_by_addresses<'a>(
    config: &'a Config,
    cluster: &Cluster,
) -> Vec<(Vec<&'a Balancer>, BTreeSet<IpAddr>)> {
    let of_nodes: BTreeSet<_> = cluster.nodes.values().flatten().collect();
    let announced = |balancer: &Balancer| -> Vec<_> {
        let addresses = balancer.vips.iter().map(|vip| vip.address);
        let is_routed = balancer.routing.is_some();
        let addresses =
            addresses.filter(|address| (balancer.announce || is_routed) && !of_nodes.contains(address));
        // One address may be announced in both ways, each by its own election.
        addresses.map(|address| (address, is_routed)).collect()
    };
    let mut users = BTreeMap::<_, Vec<&Balancer>>::new();
    for balancer in config.balancers.values() {
        announced(balancer).into_iter().for_each(|key| users.entry(key).or_default().push(balancer));
    }

    let (mut sets, mut taken) = (Vec::new(), BTreeSet::new());
    for balancer in config.balancers.values() {
        let (mut set, mut addresses, mut reached) = (Vec::new(), BTreeSet::new(), vec![&**balancer]);
        while let Some(next) = reached.pop() {
            if taken.insert(&next.uid) {
                set.push(next);
                for key @ (address, _) in announced(next) {
                    addresses.insert(address);
                    reached.extend(users.remove(&key).unwrap_or_default());
                }
            }
        }
        if !set.is_empty() {
            sets.push((set, addresses));
        }
    }
    sets
}
