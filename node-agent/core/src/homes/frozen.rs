//! Balancers with no config. What the maps hold for them stays, until other nodes announce them.

use std::collections::BTreeMap;

use super::peer::{Peer, Presence};
use super::seats::Seat;
use super::{BalancerId, Standing};
use crate::desired::{Cluster, Desired, Roles};

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Frozen {
    uids: Vec<String>,
    /// Without a config there is no telling which nodes are candidates, so these are all others.
    pub successors: Vec<String>,
}

impl Frozen {
    pub fn new(desired: &Desired, cluster: &Cluster) -> Self {
        if desired.frozen.is_empty() {
            return Self::default();
        }
        let others = cluster.nodes_with_agent().filter(|node| **node != cluster.this_node);
        Self { uids: desired.frozen.iter().cloned().collect(), successors: others.cloned().collect() }
    }

    /// What this node keeps of the roles that it has `held`, and its claims to those.
    pub fn keep(
        &self,
        this_node: &str,
        held: &Roles,
        seats: &[Seat],
        peers: &BTreeMap<String, Peer>,
    ) -> (Roles, BTreeMap<BalancerId, Standing>) {
        if self.uids.is_empty() {
            return Default::default();
        }
        let mut roles = held.clone();
        roles.homes.retain(|uid, _| self.uids.contains(uid));
        roles.announced.retain(|address| !seats.iter().any(|seat| seat.addresses.contains(address)));

        // An agent that was away for long knows its addresses, and no homes.
        let may_be_ours = |uid: &&String| {
            roles.homes.get(*uid).is_none_or(|homes| homes.announcing && homes.nodes.contains(this_node))
        };
        let ours: Vec<_> = self.uids.iter().filter(may_be_ours).map(|uid| BalancerId::of(uid)).collect();
        let is_taken = |id| {
            let live = peers.values().filter(|peer| peer.presence == Presence::Live);
            live.filter_map(|peer| peer.status.standings.get(id)).any(|it| it.has_role() && it.can_serve())
        };
        // Which address is whose is not known either, so they go together.
        if roles.announced.is_empty() || ours.iter().all(is_taken) {
            roles.announced.clear();
            return (roles, BTreeMap::new());
        }
        let claim = Standing { term: Standing::INHERITED, ..Standing::default() };
        (roles, ours.into_iter().map(|id| (id, claim)).collect())
    }
}
