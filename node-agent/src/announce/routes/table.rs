//! Keeps the kernel's table for `announce.mode: Route`. Its routes outlast the agent, as forwarding does.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tracing::{info, warn};
use ulb_core::announce::kernel::{HostRoute, HostRouteKind, host_routes};
use ulb_core::announce::routes::Routes;
use ulb_core::network::Network;

use crate::netlink::Netlink;

/// How soon a route returns that someone else has removed, and a failed change is tried again.
const REPAIR_EVERY: Duration = Duration::from_secs(5);

pub struct KernelTable {
    netlink: Netlink,
    table: u32,
    /// What an earlier agent left, and this one has not wanted yet.
    inherited: BTreeSet<HostRoute>,
    served_before: BTreeSet<IpAddr>,
    added: BTreeSet<HostRoute>,
    next_repair: Instant,
    last_problem: Option<String>,
}

impl KernelTable {
    pub async fn open(table: u32, served_before: BTreeSet<IpAddr>) -> Result<Self> {
        let netlink = Netlink::connect()?;
        let inherited = netlink.host_routes().await?;
        Ok(Self {
            netlink,
            table,
            inherited,
            served_before,
            added: BTreeSet::new(),
            next_repair: Instant::now(),
            last_problem: None,
        })
    }

    pub fn is_in_use(&self) -> bool {
        !self.added.is_empty() || self.last_problem.is_some()
    }

    pub fn problem(&self) -> Option<String> {
        self.last_problem.clone()
    }

    pub fn next_repair(&self) -> Instant {
        self.next_repair
    }

    /// Tries every change. Returns the wanted addresses that now have their route.
    pub async fn update(&mut self, routes: &Routes, network: &Network) -> BTreeSet<IpAddr> {
        let wanted = host_routes(&routes.kernel, self.table, network);
        let is_repair = self.next_repair <= Instant::now();
        if is_repair {
            self.next_repair = Instant::now() + REPAIR_EVERY;
        }
        let mut result = Ok(());
        for route in if is_repair { wanted.clone() } else { &wanted - &self.added } {
            let added = self.netlink.add_host_route(route).await;
            if added.is_ok() && self.added.insert(route) && !self.inherited.remove(&route) {
                log(route, "added a route");
            }
            result = result.and(added);
        }
        if routes.is_complete {
            // An agent that has no use for the table leaves alone the routes of a second agent on its host.
            let is_ours =
                |route: &HostRoute| !wanted.is_empty() || self.served_before.contains(&route.address);
            self.added.extend(self.inherited.extract_if(.., is_ours));
        }
        for route in (&self.added - &wanted).into_iter().rev() {
            let removed = self.netlink.remove_host_route(route).await;
            if removed.is_ok() {
                self.added.remove(&route);
                log(route, "removed a route");
            }
            result = result.and(removed);
        }
        let problem = result.err().map(|error| format!("{error:#}"));
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.last_problem) {
            warn!("{problem}");
        }
        self.last_problem = problem;
        wanted
            .intersection(&self.added)
            .filter(|it| it.kind == HostRouteKind::Exported)
            .map(|it| it.address)
            .collect()
    }
}

fn log(HostRoute { kind, table, address }: HostRoute, what: &str) {
    if kind == HostRouteKind::Exported {
        info!(%address, table, "{what}");
    }
}
