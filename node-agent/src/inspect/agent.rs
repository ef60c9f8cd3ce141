//! The running agent, as the verbs that only read see it.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;
use ulb_core::announce::routes::RouteStatus;
use ulb_core::desired::Desired;
use ulb_core::programmed::Programmed;

use super::id_skew::IdSkew;
use crate::channel::Latest;
use crate::engine::{Engine, Inspector};

#[derive(Clone)]
pub struct Agent {
    pub inspector: Inspector,
    pub(super) programmed: Latest<Programmed>,
    desired: Latest<Desired>,
    routes: watch::Receiver<Arc<RouteStatus>>,
    pub(super) pin_dir: PathBuf,
    pub(super) id_skews: watch::Sender<Vec<IdSkew>>,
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
        }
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
