//! What the maps hold for one client's packet, with the names that people know.

use std::net::SocketAddr;

use ulb_core::desired;
use ulb_layout::{Backend, BackendId, Frontend, NodeRoute, Scheduler};

use super::learned_ids::IdLookup;
use super::payload::ServerId;

pub struct ClientFacts {
    pub frontend: Frontend,
    pub is_in_source_ranges: bool,
    pub has_own_flow: bool,
    /// Whether the client's address and port are among those that the balancer serves.
    pub is_from_own_group: bool,
    pub server_id: ServerId,
    pub learned_id: IdLookup,
    /// The backend that has that server id, or to which that learned id leads.
    pub named: Option<LiveBackend>,
    /// The backend whose own port the packet is for.
    pub port_owner: Option<LiveBackend>,
    pub association: Option<ClientAssociation>,
    /// The name of the client's home, unless that is this node.
    pub other_home: Option<String>,
    pub scheduler: Scheduler,
    /// The backend that a new client would get.
    pub pick: Option<LiveBackend>,
    /// Whether its load chose that backend.
    pub is_least_loaded: bool,
    /// How many clients a second `affinity.rebalance` may move.
    pub rebalance_rate: Option<u32>,
    /// Whether a new client would fall in a share that is dropped, while others are served.
    pub is_in_dropped_share: bool,
    pub split: Option<desired::Split>,
    /// One source's packets a second.
    pub client_rate: Option<u32>,
    /// New clients a second.
    pub rate_limit: Option<u32>,
    /// The balancer's limit on associations, if it has that many.
    pub reached_limit: Option<u32>,
}

pub struct ClientAssociation {
    /// `None` if it is gone.
    pub backend: Option<LiveBackend>,
    /// In seconds.
    pub idle: u32,
    pub established: bool,
    /// Under SNAT.
    pub mapped: Option<SocketAddr>,
}

pub struct LiveBackend {
    pub id: BackendId,
    pub entry: Backend,
    /// For a remote pod, its node's entry in `NODES`.
    pub node_route: Option<NodeRoute>,
    pub config: desired::Backend,
}

impl ClientFacts {
    pub fn associated(&self) -> Option<&LiveBackend> {
        self.association.as_ref()?.backend.as_ref()
    }

    pub fn backend(&self, id: BackendId) -> Option<&LiveBackend> {
        [self.associated(), self.named.as_ref(), self.pick.as_ref(), self.port_owner.as_ref()]
            .into_iter()
            .flatten()
            .find(|it| it.id == id)
    }
}
