//! What a router has learnt, in the same terms for all daemons.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, bail};
use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    pub peer: IpAddr,
    pub established: bool,
    /// The peer's TCP port. A flap changes it, however brief it is.
    pub connection: Option<u16>,
    /// Grows with each UPDATE that brings routes. BIRD counts the routes, and the others the messages.
    pub updates: u64,
}

/// One path to a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub prefix: IpNet,
    /// The neighbour that sent it.
    pub peer: IpAddr,
    /// The global one, if there is a link-local one too.
    pub next_hop: IpAddr,
    /// Kept by graceful restart. With BIRD, all of a neighbour's routes count as stale until its End-of-RIB.
    pub stale: bool,
    pub as_path: Vec<u32>,
    /// As in `64512:100`.
    pub communities: BTreeSet<String>,
    /// As in `64512:1:2`.
    pub large_communities: BTreeSet<String>,
    /// BIRD gives 100 to a route from another AS, and the others give none.
    pub local_preference: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BfdState {
    AdminDown,
    Down,
    Init,
    Up,
}

impl BfdState {
    pub(super) fn parse(word: &str) -> Result<Self> {
        Ok(match word.to_lowercase().as_str() {
            "admindown" | "shutdown" => Self::AdminDown,
            "down" => Self::Down,
            "init" => Self::Init,
            "up" => Self::Up,
            _ => bail!("{word:?} is no BFD state"),
        })
    }
}
