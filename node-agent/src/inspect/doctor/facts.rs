//! What `doctor` knows of a host, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ipnet::IpNet;
use ulb_core::announce::bgp::SessionStatus;
use ulb_core::announce::routes::NoRoute;
use ulb_core::programmed::{Overtaken, XdpMode};

use super::paths::BalancerFinding;
use crate::inspect::id_skew::IdSkew;
use crate::inspect::untranslated::Untranslated;
use crate::pair::PeerStates;

pub struct HostFacts {
    /// The release, as `uname -r` prints it.
    pub kernel: String,
    /// The build, as `uname -v` prints it.
    pub kernel_build: String,
    pub pin_dir: PathBuf,
    pub has_bpffs: bool,
    pub agent: AgentState,
    pub uplinks: Vec<UplinkFacts>,
    /// The TC hooks that another owner's program stays ahead of. `None` with no agent.
    pub overtaken: Option<Vec<Overtaken>>,
    pub has_calico: bool,
    /// Whether packets reach backends by the kernel's forwarding, as they do pods. `None` with no agent.
    pub delivers: Option<bool>,
    /// The lowest MTU of any route to a backend, and that backend.
    pub lowest_mtu: Option<(u32, String)>,
    /// The sysctls that turn forwarding on for the families in use, where they are 0.
    pub forwarding_off: Vec<&'static str>,
    /// The chains on the forward hook whose policy is to drop, or why they can't be read.
    pub dropping_chains: Result<Vec<String>, String>,
    /// Whether a client's packet has lately reached a pod from one of the node's addresses.
    pub masquerades: bool,
    /// Conntrack's entries and its limit. `None` if connections are not tracked.
    pub conntrack: Option<(u64, u64)>,
    /// The fuller of the two families' tables. `None` with no agent.
    pub fullest_table: Option<TableFacts>,
    /// The balancers whose connection ids all name one backend.
    pub id_skews: Vec<IdSkew>,
    /// A balancer whose pods reply by direct server return (DSR).
    pub dsr_balancer: Option<String>,
    /// The backends whose replies leave from no VIP. `None` with no agent.
    pub untranslated: Option<Vec<Untranslated>>,
    /// The other hosts of a pair.
    pub peers: PeerStates,
    pub bgp_sessions: Vec<SessionStatus>,
    /// How many addresses have a route out.
    pub routes_out: usize,
    /// The balancers that lack a route, by the cause.
    pub unrouted: BTreeMap<NoRoute, BTreeSet<String>>,
    /// What is wrong with the routes and interfaces that particular balancers use.
    pub of_balancers: Vec<BalancerFinding>,
    /// See [`super::paths::segments`].
    pub segments: BTreeMap<IpNet, bool>,
}

/// Counts of associations.
#[derive(Clone, Copy)]
pub struct TableFacts {
    pub held: u64,
    /// The sum of the balancers' limits.
    pub promised: u64,
    pub capacity: u64,
}

pub enum AgentState {
    Absent,
    AwaitingConfig,
    Running {
        /// The host's problem, and those of balancers.
        problems: Vec<String>,
        unresolved: usize,
    },
}

#[derive(Clone)]
pub struct UplinkFacts {
    pub name: String,
    pub driver: String,
    pub mtu: u32,
    pub up: bool,
    /// The XDP mode, with the reason if it is not native. `None` with no agent.
    pub mode: Option<(XdpMode, Option<String>)>,
    /// The id of another owner's XDP program.
    pub foreign_program: Option<u32>,
    /// `rp_filter` affects only IPv4, so this is false where there are no IPv4 clients.
    pub strict_rp_filter: bool,
    /// Whether the routes to IPv4 clients lead out of this interface.
    pub is_return_path: bool,
}
