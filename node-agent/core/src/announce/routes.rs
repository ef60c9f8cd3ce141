//! Which host routes this node announces, and where.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::desired::PathAttributes;

/// The routes for one BGP peer.
pub type PeerRoutes = BTreeMap<IpAddr, Arc<PathAttributes>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    /// By the peer's name.
    pub bgp: BTreeMap<String, Arc<PeerRoutes>>,
    /// For the kernel's table.
    pub kernel: BTreeSet<IpAddr>,
    /// False while a new agent may yet find more routes to announce. Until then, an earlier agent's routes must
    /// stay. Once true, it stays true.
    pub is_complete: bool,
}
