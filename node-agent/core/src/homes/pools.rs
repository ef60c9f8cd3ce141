//! What replication must know of each balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use ulb_layout::table::Key;
use ulb_layout::{Homes, Port};

use super::BalancerId;
use crate::desired::Desired;
use crate::portable::{Association, pool_identities, seed_of};

/// By a pool's identity.
#[derive(Debug, Default)]
pub struct Pools(BTreeMap<u64, Pool>);

#[derive(Clone, Debug)]
struct Pool {
    balancer: BalancerId,
    period_shift: u8,
    /// Only its seeds are filled in.
    homes: Homes,
    /// Where this node is among them.
    place: Option<usize>,
}

impl Pools {
    pub fn new(desired: &Desired) -> Self {
        let this_node = desired.cluster.as_ref().map(|cluster| &cluster.this_node);
        let mut pools = BTreeMap::new();
        for (uid, balancer) in &desired.balancers {
            let nodes = || desired.roles.homes.get(uid).into_iter().flat_map(|homes| &homes.nodes);
            let mut homes = Homes::default();
            homes.seeds.iter_mut().zip(nodes()).for_each(|(seed, node)| *seed = seed_of(node));
            let place = nodes().position(|node| Some(node) == this_node);
            let pool =
                Pool { balancer: BalancerId::of(uid), period_shift: balancer.period_shift(), homes, place };
            pools.extend(pool_identities(uid).map(|identity| (identity, pool.clone())));
        }
        Self(pools)
    }

    /// Whether the pool is that of one of these balancers.
    pub fn is_among(&self, pool: u64, balancers: &BTreeSet<BalancerId>) -> bool {
        self.0.get(&pool).is_some_and(|pool| balancers.contains(&pool.balancer))
    }

    /// Whether this node is the client's home.
    pub(super) fn is_home(&self, association: &Association) -> bool {
        let pool = self.0.get(&association.pool);
        pool.is_some_and(|pool| pool.place == Some(pool.homes.place_of(&key(association.client))))
    }

    /// An age as all nodes know it: the end of its period.
    pub(super) fn period(&self, association: &Association) -> u32 {
        let shift = self.0.get(&association.pool).map_or(0, |pool| pool.period_shift);
        key(association.client).end_of_period(association.tick, shift)
    }
}

pub(super) fn key(client: SocketAddr) -> Key<3> {
    Key::association(0, client.ip().into(), Port::new(client.port()))
}
