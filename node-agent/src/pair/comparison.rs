//! Each host compares every other's config with its own.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};
use ulb_core::desired::Config;
use ulb_core::peer::{Channel, Outline};

use crate::channel::Latest;
use crate::peer::{Connector, HandshakeFailure, Reader, Writer};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerState {
    Agrees,
    Differs(String),
    Refuses(HandshakeFailure),
    /// With the last error.
    OutOfTouch(String),
}

/// By the peer's address.
pub type PeerStates = BTreeMap<String, PeerState>;

/// Clones share their states.
#[derive(Clone)]
pub struct Comparison {
    config: Latest<Config>,
    states: watch::Sender<PeerStates>,
}

impl Comparison {
    pub fn new(config: Latest<Config>) -> Self {
        Self { config, states: watch::Sender::default() }
    }

    pub fn states(&self) -> watch::Receiver<PeerStates> {
        self.states.subscribe()
    }

    pub fn register(&self, registry: &mut Registry) {
        let differs = Family::<[(&str, String); 1], Gauge>::default();
        for (peer, state) in self.states.borrow().iter() {
            differs
                .get_or_create(&[("peer", peer.clone())])
                .set(matches!(state, PeerState::Differs(_)).into());
        }
        registry.register(
            "peer_config_differs",
            "Whether another host of the pair has another config",
            differs,
        );
    }

    /// Serves a peer's connection.
    pub async fn send(self, mut writer: Writer) -> Result<()> {
        loop {
            let config = self.config.borrow().clone();
            if let Some(config) = config {
                writer.send(&Outline::of(&config)).await?;
            }
            sleep(INTERVAL).await;
        }
    }

    pub async fn run(self, connector: Connector) -> Result<()> {
        let cluster = connector.cluster.borrow().clone();
        let peers = cluster.nodes.keys().filter(|peer| **peer != cluster.this_node);
        try_join_all(peers.map(|peer| self.listen(&connector, peer))).await.map(drop)
    }

    async fn listen(&self, connector: &Connector, peer: &str) -> Result<()> {
        loop {
            if let Err(error) =
                connector.dial(peer, Channel::Outlines, |reader, _| self.receive(peer, reader)).await
            {
                let refusal = HandshakeFailure::of(&error).map(PeerState::Refuses);
                self.note(peer, refusal.unwrap_or_else(|| PeerState::OutOfTouch(format!("{error:#}"))));
            }
            sleep(INTERVAL).await;
        }
    }

    async fn receive(&self, peer: &str, mut reader: Reader) -> Result<()> {
        loop {
            let outline: Outline = reader.receive_within(5 * INTERVAL).await?;
            let config = self.config.borrow().clone().unwrap_or_default();
            self.note(peer, outline.difference_from(&config).map_or(PeerState::Agrees, PeerState::Differs));
        }
    }

    /// The heartbeats log the other states.
    fn note(&self, peer: &str, state: PeerState) {
        self.states.send_modify(|states| match (states.insert(peer.to_owned(), state.clone()), &state) {
            (Some(before), _) if before == state => {}
            (_, PeerState::Differs(how)) => {
                warn!(peer, "the other host {how}: give both the same file and peers")
            }
            (Some(PeerState::Differs(_)), PeerState::Agrees) => {
                info!(peer, "the other host has the same config again")
            }
            _ => {}
        });
    }
}
