//! The running agent, as the verbs that only read see it.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;
use ulb_core::announce::routes::RouteStatus;
use ulb_core::desired::Desired;
use ulb_core::programmed::Programmed;

use super::id_skew::IdSkew;
use crate::channel::{Latest, constant};
use crate::engine::{Engine, Inspector};
use crate::pair::PeerStates;

#[derive(Clone)]
pub struct Agent {
    pub inspector: Inspector,
    pub(super) programmed: Latest<Programmed>,
    desired: Latest<Desired>,
    routes: watch::Receiver<Arc<RouteStatus>>,
    pub(super) pin_dir: PathBuf,
    pub(super) id_skews: watch::Sender<Vec<IdSkew>>,
    pub(super) peers: watch::Receiver<PeerStates>,
}

impl Agent {
    pub fn new(
        engine: &Engine,
        desired: Latest<Desired>,
        routes: watch::Receiver<Arc<RouteStatus>>,
        pin_dir: PathBuf,
    ) -> Self {
        Self {
            inspector: engine.inspector(),
            programmed: engine.programmed(),
            desired,
            routes,
            pin_dir,
            id_skews: Default::default(),
            peers: constant(PeerStates::new()),
        }
    }

    /// For a host of a pair.
    pub fn with_peers(self, peers: watch::Receiver<PeerStates>) -> Self {
        Self { peers, ..self }
    }

    /// `None` until the first desired state has been tried.
    pub fn programmed(&self) -> Option<Arc<Programmed>> {
        self.programmed.borrow().clone()
    }

    pub fn routes(&self) -> Arc<RouteStatus> {
        self.routes.borrow().clone()
    }

    pub fn desired(&self) -> Arc<Desired> {
        self.desired.borrow().clone().unwrap_or_default()
    }
}
