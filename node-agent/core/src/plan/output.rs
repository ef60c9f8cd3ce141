//! What the planner returns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ulb_layout::{BackendId, GroupId};

use super::conflicts::Refusal;
use super::shares;
use super::transfer::Transfer;
use crate::collections::SharedMap;
use crate::desired::{Affinity, BackendHealth, Balancer, PortRange};
use crate::family::Family;
use crate::hooks::Needs;
use crate::image::Write;
use crate::picks::{Share, WeightedBackend};

#[derive(Debug, Default)]
pub struct Plan {
    /// The engine must make these in order.
    pub writes: Vec<Write>,
    /// The engine must meet these before the writes, so that a new pod's first answer finds its hook.
    pub needs: Needs,
    /// The interfaces that need the egress hook even if they are no uplinks: those by which a backend with no
    /// veth may answer, and loopback if the host may be its own client.
    pub exits: BTreeSet<u32>,
    /// The engine must carry these out between the [`Write::stages`].
    pub transfers: Vec<Transfer>,
    /// By UID. A refused balancer keeps the map entries that it had.
    pub refused: BTreeMap<String, Refusal>,
}

/// By UID.
pub type PlacedBalancers = SharedMap<String, Arc<Placed>>;

/// A balancer that is in the maps, and the ids that it has there.
#[derive(Debug)]
pub struct Placed {
    pub balancer: Arc<Balancer>,
    /// The health that was joined into `balancer`.
    pub health: Arc<BackendHealth>,
    pub groups: Vec<PlacedGroup>,
    /// Those of the balancer's ports that other balancers serve.
    pub taken_over: Vec<PortRange>,
}

impl Placed {
    pub fn served_ports(&self) -> impl Iterator<Item = PortRange> {
        self.balancer.ports.iter().copied().filter(|ports| !self.taken_over.contains(ports))
    }

    /// Whether it forwards no port, and so needs no backend.
    pub fn is_only_announced(&self) -> bool {
        self.served_ports().next().is_none()
    }

    /// The backends that take the group's new clients.
    pub fn shares(&self, group: &PlacedGroup) -> Vec<Share> {
        let backends: Vec<_> = group.backends.iter().map(|it| &self.balancer.backends[it.index]).collect();
        let weighted = |&place: &usize| group.backends[place].weighted(&self.balancer);
        shares::of(&self.balancer, &backends).iter().map(|share| share.map(weighted)).collect()
    }

    pub fn makes_associations(&self) -> bool {
        !self.is_only_announced() && self.balancer.affinity != Affinity::None
    }
}

#[derive(Debug)]
pub struct PlacedGroup {
    pub id: GroupId,
    pub family: Family,
    pub backends: Vec<PlacedBackend>,
}

#[derive(Clone, Copy, Debug)]
pub struct PlacedBackend {
    pub id: BackendId,
    /// The index in the balancer's `backends`.
    pub index: usize,
    /// See [`Balancer::backend_digest`].
    pub digest: u64,
    pub takes_new_clients: bool,
}

impl PlacedBackend {
    pub(super) fn weighted(&self, balancer: &Balancer) -> WeightedBackend {
        WeightedBackend { identity: self.digest, id: self.id, weight: balancer.backends[self.index].weight }
    }
}
