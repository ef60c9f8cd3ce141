//! The BGP speaker: it connects to each peer, and sends it this node's routes.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::announce::bgp::SessionStatus;
use ulb_core::announce::routes::Routes;
use ulb_core::desired::Config;
use ulb_core::network::Network;

use crate::channel::Latest;

#[expect(dead_code, reason = "the sessions come next")]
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
    pub async fn run(self) -> Result<()> {
        Ok(())
    }
}
