//! How the network learns which node takes an address. Each way of announcing has a file here for its
//! decisions, and one in the agent's `announce/` for its I/O.

pub mod bfd;
pub mod bgp;
pub mod gate;
pub mod kernel;
pub mod layer2;
pub mod probes;
pub mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use self::probes::Conflicts;
use crate::desired::Balancer;
use crate::hooks::Needs;
use crate::network::Mac;
use crate::plan::{Placed, PlacedBalancers};

/// What this node has to report of its announcing. Balancers go by their VNI.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Announcing {
    /// The balancers with an address that this node announces.
    pub balancers: BTreeSet<u32>,
    /// One for each balancer that has any: a held-back address if there is one.
    pub conflicts: BTreeMap<u32, Conflict>,
}

/// Another host answers for one of a balancer's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub address: IpAddr,
    pub mac: Mac,
    pub is_announced: bool,
}

impl Announcing {
    pub fn new(placed: &PlacedBalancers, needs: &Needs, conflicts: &Conflicts) -> Self {
        let announced: BTreeSet<_> = needs.announced.iter().map(|(_, address)| address).collect();
        let conflict = |address| {
            Some(Conflict {
                address,
                mac: *conflicts.get(&address)?,
                is_announced: announced.contains(&address),
            })
        };
        let of_balancer = |balancer: &Balancer| {
            let all = balancer.vips.iter().filter_map(|vip| conflict(vip.address));
            Some((balancer.vni, all.min_by_key(|conflict| conflict.is_announced)?))
        };
        let all = placed.values().map(|placed| &*placed.balancer).filter(|balancer| balancer.announce);
        Self {
            balancers: announced_balancers(placed, needs).map(|balancer| balancer.vni).collect(),
            conflicts: all.filter_map(of_balancer).collect(),
        }
    }

    /// Whether [`Self::new`] may tell these balancers apart. It can't if only their backends differ.
    pub fn depends_on_change(old: &PlacedBalancers, new: &PlacedBalancers) -> bool {
        fn outline(placed: Option<&Arc<Placed>>) -> Option<impl PartialEq> {
            placed.map(|placed| &placed.balancer).filter(|it| it.announce).map(|it| (it.vni, &it.vips))
        }
        new.changes_since(old).any(|change| outline(change.old) != outline(change.new))
    }
}

/// The balancers with an address that this node announces.
pub fn announced_balancers<'a>(
    placed: &'a PlacedBalancers,
    needs: &Needs,
) -> impl Iterator<Item = &'a Balancer> + use<'a> {
    let addresses: BTreeSet<_> = needs.announced.iter().map(|(_, address)| *address).collect();
    let balancers = placed.values().map(|placed| &*placed.balancer);
    balancers.filter(move |it| it.announce && it.vips.iter().any(|vip| addresses.contains(&vip.address)))
}
