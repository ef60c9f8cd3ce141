//! Copies associations between agents. [`ulb_core::replication`] decides how they are merged.
//!
//! Its input is an [`Assignment`], which says what to copy from whom. Its output is the progress made.

mod assignment;
mod feed;
mod follower;
mod metrics;
mod revocations;
mod store;
mod table;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{mpsc, watch};
use ulb_core::peer::Copied;
use ulb_core::programmed::Programmed;

pub use self::assignment::Assignment;
use self::follower::Followers;
pub use self::metrics::ReplicationMetrics;
use self::store::Store;
use crate::channel::Latest;
use crate::engine::{Changes, Replica};
use crate::peer::{Connector, Reader, Writer};

#[derive(Clone)]
pub struct Replication {
    store: Arc<Store>,
    programmed: Latest<Programmed>,
}

impl Replication {
    pub fn new(
        replica: Replica,
        programmed: Latest<Programmed>,
        assignment: watch::Receiver<Assignment>,
        metrics: ReplicationMetrics,
    ) -> Self {
        Self { store: Arc::new(Store::new(replica, assignment, metrics)), programmed }
    }

    /// Serves a follower's connection.
    pub async fn serve(&self, reader: Reader, writer: Writer) -> Result<()> {
        feed::serve(&self.store, self.programmed.clone(), reader, writer).await
    }

    /// Passes this node's `changes` on to its followers, and follows the assigned peers.
    pub async fn run(
        self,
        changes: Changes,
        connector: Connector,
        progress: mpsc::Sender<Copied>,
    ) -> Result<()> {
        tokio::try_join!(
            feed::read_changes(&self.store, changes),
            feed::read_removals(&self.store),
            feed::read_moves(&self.store),
            feed::watch_transfers(&self.store),
            follower::retry(&self.store),
            revocations::run(&self.store, connector.clone()),
            Followers::new(Arc::clone(&self.store), connector, progress).run(),
        )
        .map(drop)
    }
}
