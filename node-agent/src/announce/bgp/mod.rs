//! The BGP speaker: it connects to each peer, and sends it this node's routes.

mod detector;
mod sessions;
mod socket;
mod statuses;
mod task;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::announce::bgp::{Identity, SessionStatus};
use ulb_core::announce::routes::Routes;
use ulb_core::desired::Config;
use ulb_core::network::Network;

use self::sessions::{Change, Sessions};
use crate::channel::{Latest, replace_if_changed};

pub struct Speaker {
    /// For the peers, and the node's name and addresses.
    pub config: Latest<Config>,
    pub routes: watch::Receiver<Arc<Routes>>,
    pub network: watch::Receiver<Arc<Network>>,
    /// Whether an earlier agent's programs were forwarding when this one started.
    pub was_forwarding: bool,
    /// When this turns true, the speaker closes its sessions and then drops the receiver.
    pub stopping: watch::Receiver<bool>,
    /// The output.
    pub sessions: watch::Sender<Arc<Vec<SessionStatus>>>,
}

impl Speaker {
    pub async fn run(mut self) -> Result<()> {
        let host_name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let (mut sessions, mut change) = (Sessions::new(self.was_forwarding), Change::Plan);
        while !*self.stopping.borrow_and_update() {
            if change == Change::Plan {
                let config = self.config.borrow_and_update().clone().unwrap_or_default();
                let routes = self.routes.borrow_and_update().clone();
                let network = self.network.borrow_and_update().clone();
                sessions.update(&config.bgp_peers, &routes, &identity(&config, &host_name), &network);
            }
            replace_if_changed(&self.sessions, Arc::new(sessions.statuses()));
            change = tokio::select! {
                change = sessions.changed() => change?,
                Ok(()) = self.config.changed() => Change::Plan,
                Ok(()) = self.routes.changed() => Change::Plan,
                Ok(()) = self.network.changed() => Change::Plan,
                Ok(()) = self.stopping.changed() => Change::Status,
            };
        }
        sessions.stop().await;
        Ok(())
    }
}

fn identity(config: &Config, host_name: &str) -> Identity {
    let Some(cluster) = &config.cluster else { return Identity { name: host_name.into(), address: None } };
    let mut addresses = cluster.nodes.get(&cluster.this_node).into_iter().flatten();
    let address = addresses.find_map(|it| if let IpAddr::V4(it) = it { Some(*it) } else { None });
    Identity { name: cluster.this_node.clone(), address }
}
