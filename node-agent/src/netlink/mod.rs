//! The host's network, through rtnetlink: a live view of it, and what the agent adds to it.

pub(crate) mod blocking;
mod events;
pub mod features;
mod filters;
mod follower;
mod hand_off;
mod host_routes;
mod loopback;
mod mirror;
mod multicast;
mod neighbours;
mod nexthops;
mod request;
mod routes;
mod rules;
#[cfg(test)]
mod tests;
mod veths;
mod xdp;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::{OnceCell, watch};
use ulb_core::announce::kernel::HostRoute;
use ulb_core::network::Network;

pub use self::filters::TcFilter;
use self::follower::FollowerHandle;
pub use self::rules::{Rule, source_rules};
pub use self::veths::{peers_by_address, veths_by_peer_address};
pub use self::xdp::reason_against_native_xdp;

/// An rtnetlink connection. It belongs to the network namespace of the thread that polls it.
#[derive(Clone)]
pub struct Netlink {
    handle: rtnetlink::Handle,
    follower: Arc<OnceCell<FollowerHandle>>,
}

impl Netlink {
    /// Must be called within a Tokio runtime.
    pub fn connect() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("opening a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self { handle, follower: Arc::default() })
    }

    /// The network as it is, and then each change, for as long as a clone of `self` or a receiver lives.
    ///
    /// The kernel does not announce an XDP program attached by `bpf_link`: it shows at the next full dump.
    pub async fn watch(&self) -> Result<watch::Receiver<Arc<Network>>> {
        let mut network = self.follower().await?.network.clone();
        network.mark_unchanged();
        Ok(network)
    }

    /// Has the kernel keep these next hops resolved, and releases those that ulb asked for earlier,
    /// in this process or another. An entry that goes missing is put back without a further call.
    pub async fn keep_neighbours(&self, wanted: &BTreeSet<(u32, IpAddr)>) -> Result<()> {
        self.follower().await?.keep_neighbours(wanted.clone()).await
    }

    /// Joins the solicited-node group of each IPv6 address, on its interface. Leaves the groups that
    /// ulb joined earlier, in this process or another.
    pub async fn keep_solicited_groups(&self, addresses: Vec<(u32, IpAddr)>) -> Result<()> {
        multicast::keep(&self.handle, addresses).await
    }

    /// Those that ulb has added, in this process or another.
    pub async fn host_routes(&self) -> Result<BTreeSet<HostRoute>> {
        host_routes::list(&self.handle).await
    }

    pub async fn add_host_route(&self, route: HostRoute) -> Result<()> {
        host_routes::add(&self.handle, route).await
    }

    pub async fn remove_host_route(&self, route: HostRoute) -> Result<()> {
        host_routes::remove(&self.handle, route).await
    }

    /// The index of the VXLAN device for the hand-offs that XDP can't encapsulate itself.
    pub async fn ensure_hand_off_device(&self, port: u16) -> Result<u32> {
        hand_off::ensure(&self.handle, port).await
    }

    pub async fn accept_local_on_loopback(&self) -> Result<()> {
        loopback::accept_local(&self.handle).await
    }

    pub async fn remove_hand_off_device(&self) -> Result<()> {
        hand_off::remove(&self.handle).await
    }

    async fn follower(&self) -> Result<&FollowerHandle> {
        self.follower.get_or_try_init(|| follower::start(self.handle.clone())).await
    }
}
