//! What replication must know of each backend group.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use ulb_layout::table::Key;
use ulb_layout::{HomeSet, Port};

use crate::desired::{Config, Roles};
use crate::peer::BalancerHash;
use crate::portable::{Association, group_identities, seed_of};

/// By a group's identity.
#[derive(Debug, Default)]
pub struct ReplicatedGroups(BTreeMap<u64, ReplicatedGroup>);

#[derive(Clone, Debug)]
struct ReplicatedGroup {
    balancer: BalancerHash,
    period_shift: u8,
    /// Only the seeds are filled in. Most groups have the same.
    homes: Arc<HomeSet>,
    /// This node's index in `homes`, if it is a home.
    place: Option<usize>,
}

impl ReplicatedGroups {
    pub fn new(config: &Config, roles: &Roles) -> Self {
        let this_node = config.cluster.as_ref().map(|cluster| &cluster.this_node);
        let (mut groups, mut sets) = (Vec::new(), BTreeMap::new());
        for (uid, balancer) in &config.balancers {
            let nodes = roles.homes.get(uid).map(|homes| &homes.nodes);
            let (homes, place) = sets.entry(nodes).or_insert_with(|| {
                let (mut homes, mut nodes) = (HomeSet::default(), nodes.into_iter().flatten());
                homes.seeds.iter_mut().zip(nodes.clone()).for_each(|(seed, node)| *seed = seed_of(node));
                (Arc::new(homes), nodes.position(|node| Some(node) == this_node))
            });
            let group = ReplicatedGroup {
                balancer: BalancerHash::of(uid),
                period_shift: balancer.period_shift(),
                homes: Arc::clone(homes),
                place: *place,
            };
            groups.extend(group_identities(uid).map(|identity| (identity, group.clone())));
        }
        Self(groups.into_iter().collect())
    }

    /// Whether the group belongs to one of these balancers.
    pub fn is_among(&self, group: u64, balancers: &BTreeSet<BalancerHash>) -> bool {
        self.0.get(&group).is_some_and(|group| balancers.contains(&group.balancer))
    }

    /// Whether this node is the client's home.
    pub(super) fn is_home(&self, association: &Association) -> bool {
        let group = self.0.get(&association.group);
        group.is_some_and(|group| group.place == Some(group.homes.place_of(&key(association.client))))
    }

    /// The association's tick, rounded up to the end of its period. All nodes agree on that.
    pub(super) fn period(&self, association: &Association) -> u32 {
        let shift = self.0.get(&association.group).map_or(0, |group| group.period_shift);
        key(association.client).end_of_period(association.tick, shift)
    }
}

pub(super) fn key(client: SocketAddr) -> Key<3> {
    Key::association(0, client.ip().into(), Port::new(client.port()))
}
