//! What a node can tell its users about its routes: which are out, and why one is not.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::{Routes, RoutesOut};
use crate::announce::bgp::{SessionState, SessionStatus};
use crate::desired::{Balancer, Cluster, Routing};
use crate::family::Family;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteStatus {
    pub wanted: Arc<Routes>,
    pub out: Arc<RoutesOut>,
    pub sessions: Arc<Vec<SessionStatus>>,
    /// The kernel table for `announce.mode: Route`.
    pub table: u32,
    /// Why the last change of that table failed.
    pub table_problem: Option<String>,
}

/// Why an ingress node has no route out for an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoRoute {
    NoPeer,
    /// All of the balancer's sessions are down. This is the first that knows why, if one does.
    SessionDown {
        peer: String,
        problem: Option<String>,
    },
    NoBackend,
    /// An established session can't send it.
    HeldBack {
        peer: String,
        problem: String,
    },
    Kernel {
        problem: String,
    },
    /// The election does not allow it, or it is about to be sent. Neither is a fault.
    Waiting,
}

/// The VIPs that this node should have a route for. A node's own address needs none.
pub fn routed_vips<'a>(balancer: &'a Balancer, cluster: Option<&'a Cluster>) -> impl Iterator<Item = IpAddr> {
    let owners = move || balancer.vip_owners.iter().filter_map(move |node| cluster?.nodes.get(node));
    let taken = balancer.vips.iter().filter(|vip| vip.ingress && balancer.routing.is_some());
    taken.map(|vip| vip.address).filter(move |address| !owners().any(|own| own.contains(address)))
}

impl RouteStatus {
    /// The balancer's VIPs that have a route out. A former ingress node may still have some.
    pub fn out_for<'a>(&'a self, balancer: &'a Balancer) -> impl Iterator<Item = IpAddr> {
        let addresses = balancer.vips.iter().map(|vip| vip.address);
        addresses.filter(|address| balancer.routing.is_some() && self.out.addresses.contains(address))
    }

    /// Those of the [`routed_vips`] that have none.
    pub fn missing<'a>(
        &'a self,
        balancer: &'a Balancer,
        cluster: Option<&'a Cluster>,
    ) -> impl Iterator<Item = (IpAddr, NoRoute)> {
        let missing = routed_vips(balancer, cluster).filter(|address| !self.out.addresses.contains(address));
        missing.map(|address| (address, self.why_not_out(balancer, address)))
    }

    fn why_not_out(&self, balancer: &Balancer, address: IpAddr) -> NoRoute {
        let fault = match &balancer.routing {
            Some(Routing::Bgp { peers, .. }) => {
                let is_chosen = |it: &&SessionStatus| peers.as_ref().is_none_or(|all| all.contains(&it.peer));
                self.session_fault(&Vec::from_iter(self.sessions.iter().filter(is_chosen)), address)
            }
            _ => {
                let problem = self.table_problem.clone().filter(|_| self.wanted.kernel.contains(&address));
                problem.map(|problem| NoRoute::Kernel { problem })
            }
        };
        let has_backend = balancer.has_backend(Family::of(address));
        fault.unwrap_or(if has_backend { NoRoute::Waiting } else { NoRoute::NoBackend })
    }

    fn session_fault(&self, sessions: &[&SessionStatus], address: IpAddr) -> Option<NoRoute> {
        let Some(first) = sessions.iter().min_by_key(|it| it.problem.is_none()) else {
            return Some(NoRoute::NoPeer);
        };
        if sessions.iter().all(|it| it.state == SessionState::Down) {
            return Some(NoRoute::SessionDown { peer: first.peer.clone(), problem: first.problem.clone() });
        }
        let is_wanted = |peer| self.wanted.bgp.get(peer).is_some_and(|routes| routes.contains_key(&address));
        let mut senders =
            sessions.iter().filter(|it| it.state == SessionState::Established && is_wanted(&it.peer));
        senders.find_map(|it| Some(NoRoute::HeldBack { peer: it.peer.clone(), problem: it.problem.clone()? }))
    }
}

impl fmt::Display for NoRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoPeer => f.write_str("none of the balancer's BgpPeers selects this node"),
            Self::SessionDown { peer, problem: None } => write!(f, "the session with {peer} is starting"),
            Self::SessionDown { peer, problem: Some(problem) } => {
                write!(f, "the session with {peer} is down: {problem}")
            }
            Self::NoBackend => f.write_str("there is no backend of the address's family"),
            Self::HeldBack { peer, problem } => write!(f, "the session with {peer} is up, but {problem}"),
            Self::Kernel { problem } => f.write_str(problem),
            Self::Waiting => {
                f.write_str("the node is catching up, or leaves it to others, as when it is cordoned")
            }
        }
    }
}
