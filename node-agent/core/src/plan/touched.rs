//! Which balancers a new desired state bears on.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::host::NodeHops;
use super::placer::Placer;
use crate::collections::diff;
use crate::desired::{Cluster, Desired, Place};
use crate::network::Network;

pub(super) enum Touched {
    /// Something has changed that any balancer's entries may depend on.
    All,
    /// By UID.
    Some {
        /// Their configs may differ from those in the maps.
        configs: BTreeSet<String>,
        /// These are placed again even with the same config, because their roles or routes have changed.
        outdated: BTreeSet<String>,
        /// The last plan refused these. Even a config that is in the maps can be, after a change of the host or the nodes.
        refused: BTreeSet<String>,
    },
}

impl Touched {
    /// A `refused` balancer is tried with each plan, because any change may make room for it.
    pub fn between(old: &Desired, new: &Desired, refused: &BTreeSet<String>) -> Self {
        if old.cluster != new.cluster || old.runs_bfd != new.runs_bfd {
            return Self::All;
        }
        let changed = new.balancers.changes_since(&old.balancers).map(|it| it.key);
        let configs = changed.chain(old.unconfigured.symmetric_difference(&new.unconfigured));
        let mut outdated = BTreeSet::new();
        if !Arc::ptr_eq(&old.roles, &new.roles) {
            let (old, new) = (&old.roles, &new.roles);
            outdated.extend(diff(&old.homes, &new.homes, PartialEq::eq).map(|it| it.key.clone()));
            outdated.extend(diff(&old.port_shares, &new.port_shares, PartialEq::eq).map(|it| it.key.clone()));
        }
        Self::Some { configs: configs.cloned().collect(), outdated, refused: refused.clone() }
    }

    /// Adds those that a change of the network bears on. Most such changes are of this node's pods, and leave the way to
    /// every other node as it is.
    pub fn and_network(self, [old, new]: [&Network; 2], cluster: Option<&Cluster>, placer: &Placer) -> Self {
        let (Self::Some { configs, mut outdated, refused }, Some(cluster)) = (self, cluster) else {
            return Self::All;
        };
        let shared =
            |network| (NodeHops::new(Some(cluster), network), BTreeSet::from_iter(network.gateways()));
        if new.has_other_addresses_than(old, |address| placer.uses(address)) || shared(old) != shared(new) {
            return Self::All;
        }
        let is_remote = |place: &Place| matches!(place, Place::Node(node) if *node != cluster.this_node);
        let near = placer
            .placed
            .iter()
            .filter(|(_, it)| !it.balancer.backends.iter().all(|it| is_remote(&it.place)));
        outdated.extend(near.map(|(uid, _)| uid.clone()));
        Self::Some { configs, outdated, refused }
    }

    /// `None` is all.
    pub fn uids(&self) -> Option<impl Iterator<Item = &String>> {
        match self {
            Self::All => None,
            Self::Some { configs, outdated, refused } => {
                Some(BTreeSet::from_iter(configs.iter().chain(outdated).chain(refused)).into_iter())
            }
        }
    }

    /// Whether nothing has changed for the balancer, and it is only tried again.
    pub fn only_retries(&self, uid: &str) -> bool {
        matches!(self, Self::Some { configs, .. } if !configs.contains(uid))
            && self.retries(uid)
            && !self.outdates(uid)
    }

    pub fn retries(&self, uid: &str) -> bool {
        matches!(self, Self::Some { refused, .. } if refused.contains(uid))
    }

    /// Whether the balancer's entries may change although its config does not.
    pub fn outdates(&self, uid: &str) -> bool {
        match self {
            Self::All => true,
            Self::Some { outdated, .. } => outdated.contains(uid),
        }
    }
}

/// Whether the two differ only in neighbours that lead to no node and are not `in_use`. Clients on the segment come and go
/// in that way.
pub(super) fn are_alike(
    [old, new]: [&Network; 2],
    cluster: Option<&Cluster>,
    in_use: &BTreeSet<(u32, IpAddr)>,
) -> bool {
    diff(&old.neighbours, &new.neighbours, PartialEq::eq).all(|change| !in_use.contains(change.key))
        && Network { neighbours: new.neighbours.clone(), ..old.clone() } == *new
        && NodeHops::new(cluster, old) == NodeHops::new(cluster, new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_balancer_is_only_retried_unless_its_config_or_its_role_has_changed() {
        let refused = ["edited", "moved", "same"].map(String::from).into();
        let mut new = Desired::default();
        new.balancers.insert("edited".into(), Arc::default());
        Arc::make_mut(&mut new.roles).homes.insert("moved".into(), Arc::default());
        let touched = Touched::between(&Desired::default(), &new, &refused);
        assert!(touched.uids().unwrap().eq(&refused));
        assert!(refused.iter().filter(|uid| touched.only_retries(uid)).eq(["same"]));
    }
}
