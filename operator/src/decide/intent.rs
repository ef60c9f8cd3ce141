//! An intent is a request for one balancer, in a form that is the same for every kind of resource.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use ulb_crds::config::{BalancerConfig, Routing};
use ulb_crds::endpoints::ServiceKey;
use ulb_crds::{Announce, IpFamily, NodeAddressType, NodeSelector};

use super::fault::Fault;
use crate::world::BalancerId;

pub struct Intent {
    pub id: BalancerId,
    pub uid: String,
    pub generation: i64,
    /// The older of two balancers wins a conflict.
    pub created: Timestamp,
    /// Whether any editor of a namespace can make this kind of resource. Grants then bind it even while the
    /// chart has none.
    pub is_tenant: bool,
    /// The VNI in the resource's status. It lets a balancer that has no config keep its VNI.
    pub recorded_vni: Option<u32>,
    pub recorded: RecordedAddresses,
    /// For a kind whose spec has no placement of its own that could be refused. An earlier config then follows
    /// this, the pool and the nodes, while it stands in for a refused spec.
    pub standing_placement: Option<Placement>,
    /// What the resource asks for, or why that is invalid.
    pub spec: Result<BalancerSpec, Fault>,
}

/// The addresses in the resource's status.
#[derive(Default)]
pub struct RecordedAddresses {
    pub addresses: Vec<IpAddr>,
    /// Whether the status says that ulb gave them from a pool.
    pub is_assigned: bool,
}

pub struct BalancerSpec {
    pub addresses: AddressSource,
    pub placement: Placement,
    /// The protocol and number of each port that kube-proxy serves on the same addresses.
    pub other_ports: Vec<(String, u16)>,
    /// The part of the config that the resource says by itself. The config stage sets the VNI, the
    /// addresses, and all that depends on the cluster.
    pub draft: BalancerConfig,
}

pub enum AddressSource {
    Listed(Vec<IpAddr>),
    /// The ingress nodes' own addresses, of one type or of any.
    IngressNodes(Option<NodeAddressType>),
    /// The addresses in the status of the Service with this name, in the balancer's namespace.
    ServiceStatus(String),
    Pool(PoolRequest),
    /// The addresses of another intent, which has agreed to that. They are judged by that intent's namespace.
    /// This intent must be no older than that one.
    SharedWith {
        owner: BalancerId,
        /// It takes only the addresses of these families, unless that leaves none.
        families: Vec<IpFamily>,
    },
}

#[derive(Default)]
pub struct PoolRequest {
    /// `None` is any pool that assigns automatically.
    pub pool: Option<String>,
    /// The very addresses that it wants: at most one of each of `families`.
    pub addresses: Vec<IpAddr>,
    /// Intents of one namespace that have the same key share their addresses.
    pub sharing_key: Option<String>,
    pub families: Vec<IpFamily>,
    /// Whether it is a fault that no pool has one of `families`, even though it has an address of another.
    pub needs_all_families: bool,
    /// Whether it goes on holding an address whose family has left `families`.
    pub keeps_other_families: bool,
    /// Whether it is refused, rather than given another address, if it can't have the one in its status.
    pub must_keep_recorded: bool,
}

/// Where a balancer's packets arrive. What it leaves unset comes from its addresses' pool or holder.
#[derive(Clone, Default)]
pub struct Placement {
    /// If this stays `None`, the draft has the answer.
    pub announce: Option<Announce>,
    /// `None` selects every node.
    pub node_selector: Option<NodeSelector>,
    /// Only the nodes that have an endpoint of this Service may announce.
    pub local_to: Option<ServiceKey>,
}

impl Intent {
    /// `None` if the spec is invalid.
    pub fn source(&self) -> Option<&AddressSource> {
        self.spec.as_ref().ok().map(|spec| &spec.addresses)
    }

    pub fn shares_with(&self) -> Option<&BalancerId> {
        match self.source()? {
            AddressSource::SharedWith { owner, .. } => Some(owner),
            _ => None,
        }
    }

    pub fn pool_request(&self) -> Option<&PoolRequest> {
        match self.source()? {
            AddressSource::Pool(request) => Some(request),
            _ => None,
        }
    }
}

impl PoolRequest {
    pub fn named(&self, family: IpFamily) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| IpFamily::of(address) == family)
    }
}

impl Placement {
    pub fn routing(&self) -> Option<Routing> {
        self.announce.as_ref()?.routing()
    }

    pub fn or(self, defaults: Self) -> Self {
        Self {
            announce: self.announce.or(defaults.announce),
            node_selector: self.node_selector.or(defaults.node_selector),
            local_to: self.local_to.or(defaults.local_to),
        }
    }
}
