//! What a source, Kubernetes or a file, wants this host to do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Desired {
    /// By UID. A source keeps the `Arc` of a balancer that did not change, which spares its plan.
    pub balancers: BTreeMap<String, Arc<Balancer>>,
    /// UIDs whose config is missing or unreadable. What the maps hold for them stays.
    pub frozen: BTreeSet<String>,
    /// `None` on a single host.
    pub cluster: Option<Arc<Cluster>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub this_node: String,
    /// Each node's own addresses, the preferred one of each family first.
    pub nodes: BTreeMap<String, Vec<IpAddr>>,
    pub keys: HandOffKeys,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HandOffKeys {
    /// Signs, and is accepted.
    pub current: [u8; 16],
    /// Is only accepted.
    pub other: Option<[u8; 16]>,
}

impl fmt::Debug for HandOffKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HandOffKeys(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Balancer {
    /// Associations belong to the UID: they last as long as it does, across restarts too.
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// Quoted back once this is programmed.
    pub revision: String,
    /// Names the balancer in hand-offs. Unused on a single host.
    pub vni: u32,
    pub vips: Vec<Vip>,
    pub ports: Vec<u16>,
    pub algorithm: Algorithm,
    pub affinity: Affinity,
    /// `None` admits everyone.
    pub source_ranges: Option<Vec<IpNet>>,
    /// Whether an outside server's packet to a client with no association makes one.
    pub server_initiated: bool,
    /// Both families. Round robin follows this order.
    pub backends: Vec<Backend>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vip {
    pub address: IpAddr,
    /// Whether this host takes clients' packets for it. If not, it only delivers hand-offs.
    pub ingress: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Maglev,
    RoundRobin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    AddressAndPort,
    Address,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// What its clients are tied to: a pod's UID, or an outside server's address.
    pub identity: String,
    /// For people: the pod's name, or the address.
    pub name: String,
    pub address: IpAddr,
    pub place: Place,
    pub state: BackendState,
    /// Its port for each of the balancer's `ports`, in that order. `None` where it has none.
    pub ports: Vec<Option<u16>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Outside,
    /// A pod on the named node.
    Node(String),
}

/// A backend in any state keeps its clients. The source leaves out one that should lose them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackendState {
    /// Takes new clients.
    Ready,
    /// Serving, but unready or terminating: takes new clients only if none is `Ready`.
    Draining,
    /// Not serving, or in no EndpointSlice, for a short while yet: takes no new clients.
    Lingering,
}
