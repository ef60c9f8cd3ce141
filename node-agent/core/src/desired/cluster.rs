//! The nodes that work together, and the keys that they share.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub this_node: String,
    /// Each node's own addresses, the preferred one of each family first.
    pub nodes: BTreeMap<String, Vec<IpAddr>>,
    pub keys: HandOffKeys,
    /// The ranges of pods and Services. A backend's packet to one is never taken for one to a client.
    pub inside: Vec<IpNet>,
    /// Nodes that are being drained or removed, and should give up their roles.
    pub leaving: BTreeSet<String>,
    /// Nodes that should run no agent, and so are never candidates.
    pub without_agent: BTreeSet<String>,
    /// False for a pair of standalone hosts.
    pub has_pods: bool,
}

impl Cluster {
    pub fn nodes_with_agent(&self) -> impl Iterator<Item = &String> {
        self.nodes.keys().filter(|node| !self.without_agent.contains(*node))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HandOffKeys {
    /// This node signs with this key, and accepts it.
    pub current: [u8; 16],
    /// During a rotation, this node accepts this key too.
    pub other: Option<[u8; 16]>,
}

impl fmt::Debug for HandOffKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HandOffKeys(..)")
    }
}
