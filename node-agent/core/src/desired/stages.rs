//! The output of each stage: the source, the health checks and the election.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::balancer::{Backend, Balancer};
use super::cluster::Cluster;
use super::routing::BgpPeer;
use crate::collections::SharedMap;
use crate::snat::PortShare;

/// By UID.
pub type Balancers = SharedMap<String, Arc<Balancer>>;

/// What a source, Kubernetes or a file, asks of this host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// A source keeps the `Arc` of an unchanged balancer, so that it is not planned again.
    pub balancers: Balancers,
    /// The UIDs of balancers whose config is missing or unreadable. Their map entries stay as they are.
    pub unconfigured: BTreeSet<String>,
    /// `None` on a single host.
    pub cluster: Option<Arc<Cluster>>,
    /// The routers that this host talks to, by name.
    pub bgp_peers: Arc<BTreeMap<String, BgpPeer>>,
}

impl Config {
    /// Whether the change from `old` can matter to elections or replication. Most changes are to
    /// backends, and should wait for neither.
    pub fn affects_roles(&self, old: &Self) -> bool {
        let mut changes = self.balancers.changes_since(&old.balancers);
        old.cluster != self.cluster
            || old.unconfigured != self.unconfigured
            || changes.any(|change| change.old.map(|it| it.outline()) != change.new.map(|it| it.outline()))
    }
}

impl Balancer {
    /// All of it that matters to elections and replication.
    pub fn outline(&self) -> impl PartialEq {
        let announcing = (self.announce, self.force_announce, self.routing.is_some(), &self.bgp_nodes);
        (&self.uid, &self.vips, &self.snat, announcing, &self.ingress_nodes, self.period_shift())
    }
}

/// A config, and what the health checks say about its backends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckedConfig {
    pub config: Arc<Config>,
    /// By UID. A balancer with no failing backend has no entry.
    pub health: BTreeMap<String, Arc<BackendHealth>>,
}

/// One balancer's failing backends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendHealth {
    /// Every backend that fails its check. If all of a family fail, none of them is ejected.
    pub failing: BTreeSet<IpAddr>,
    /// Failing backends that take no new clients, and keep their old ones for now.
    pub ejecting: BTreeSet<IpAddr>,
    /// Failing backends that have lost their clients.
    pub ejected: Vec<Backend>,
}

/// What the election has decided. A single host holds no election, and only holds addresses back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// The addresses that this node announces. A single host announces all that it does not hold back.
    pub announced: BTreeSet<IpAddr>,
    /// The new addresses that this node would announce, but has not found free yet.
    pub held_back: BTreeSet<IpAddr>,
    /// The addresses that this node would announce without a probe, if it led.
    pub admitted: BTreeSet<IpAddr>,
    /// By UID. If a balancer has no entry, this node is its only home.
    pub homes: BTreeMap<String, Arc<Homes>>,
    /// By UID, for the balancers with SNAT.
    pub port_shares: BTreeMap<String, PortShare>,
}

/// One balancer's homes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Homes {
    /// The nodes that make associations now: at most [`ulb_layout::MAX_HOMES`].
    pub nodes: BTreeSet<String>,
    /// Whether `nodes` is a single node that announces the balancer's addresses.
    pub announcing: bool,
    /// Whether this node has caught up, and is sent every new association.
    pub has_copies: bool,
}
