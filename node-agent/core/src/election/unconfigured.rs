//! Balancers whose config is missing. This node keeps its roles in them until other nodes take over.

use std::collections::{BTreeMap, BTreeSet};

use super::liveness::{Liveness, PeerState};
use super::scope::Scope;
use super::status::Candidacy;
use crate::desired::{Cluster, Config, Roles};
use crate::peer::BalancerHash;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Unconfigured {
    uids: BTreeSet<String>,
    /// All other nodes, because only the config says which of them are candidates.
    pub successors: Vec<String>,
}

impl Unconfigured {
    pub fn new(config: &Config, cluster: &Cluster) -> Self {
        if config.unconfigured.is_empty() {
            return Self::default();
        }
        let others = cluster.nodes_with_agent().filter(|node| **node != cluster.this_node);
        Self { uids: config.unconfigured.clone(), successors: others.cloned().collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.uids.is_empty()
    }

    /// Returns the part of its `held` roles that this node keeps, and the claims that it makes to them.
    pub fn keep(
        &self,
        this_node: &str,
        held: &Roles,
        scopes: &[Scope],
        peers: &BTreeMap<String, PeerState>,
    ) -> (Roles, BTreeMap<BalancerHash, Candidacy>) {
        if self.uids.is_empty() {
            return Default::default();
        }
        let mut roles = Roles { held_back: BTreeSet::new(), admitted: BTreeSet::new(), ..held.clone() };
        roles.homes.retain(|uid, _| self.uids.contains(uid));
        for address in scopes.iter().flat_map(|scope| &scope.addresses) {
            roles.announced.remove(address);
        }

        // An agent that was away for long has inherited its addresses, but no homes.
        let may_be_ours = |uid: &&String| {
            roles.homes.get(*uid).is_none_or(|homes| homes.announcing && homes.nodes.contains(this_node))
        };
        let ours: Vec<_> = self.uids.iter().filter(may_be_ours).map(|uid| BalancerHash::of(uid)).collect();
        let is_taken = |id| {
            let live = peers.values().filter(|peer| peer.liveness == Liveness::Live);
            live.filter_map(|peer| peer.status.candidacies.get(id)).any(|it| it.has_role() && it.can_serve())
        };
        // Only the config says which address belongs to which balancer, so all are given up together.
        if roles.announced.is_empty() || ours.iter().all(is_taken) {
            roles.announced.clear();
            return (roles, BTreeMap::new());
        }
        let claim = Candidacy { term: Candidacy::INHERITED, ..Candidacy::default() };
        (roles, ours.into_iter().map(|id| (id, claim)).collect())
    }
}
