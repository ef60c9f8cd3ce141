//! Saves in the background, on a thread that nothing else waits for.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{error, info};

use super::folder::StateDir;
use super::journal::{self, Journal};
use crate::engine::{Engine, Replica, Snapshot};
use crate::thread::run_alone;

/// The manual promises 10 s, which leaves a slow disk 6.
const INTERVAL: Duration = Duration::from_secs(4);

/// Clones share their series.
#[derive(Clone, Default)]
pub struct SnapshotMetrics {
    written_bytes: Counter,
    errors: Counter,
}

impl SnapshotMetrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "snapshot_written_bytes",
            "Bytes of associations saved to disk",
            self.written_bytes.clone(),
        );
        registry.register("snapshot_errors", "Failed attempts to save the associations", self.errors.clone());
    }
}

pub struct Saver {
    folder: StateDir,
    replica: Replica,
    snapshot: watch::Receiver<Arc<Snapshot>>,
    /// [`Replica::forgettings`] before the last save.
    forgettings: u64,
    /// `None` if the next save must start a file.
    journal: Option<Journal>,
    is_failing: bool,
    metrics: SnapshotMetrics,
}

impl Saver {
    pub fn new(engine: &Engine, folder: StateDir, metrics: SnapshotMetrics) -> Self {
        let (replica, snapshot) = (engine.replica(), engine.snapshot());
        Self { folder, forgettings: 0, replica, snapshot, journal: None, is_failing: false, metrics }
    }

    /// When `stopping` turns true, this saves once more and then drops that receiver.
    pub async fn run(mut self, mut stopping: watch::Receiver<bool>) -> Result<()> {
        run_alone("snapshots", async move {
            // Until the first plan, the tables may have yet to be restored.
            tokio::select! {
                biased;
                _ = self.snapshot.wait_for(|it| !it.placed.is_empty()) => {}
                _ = stopping.wait_for(|stopping| *stopping) => return Ok(()),
            }
            self.save();
            loop {
                let is_last = timeout(INTERVAL, stopping.wait_for(|stopping| *stopping)).await.is_ok();
                self.save();
                if is_last {
                    return Ok(());
                }
            }
        })
        .await
    }

    fn save(&mut self) {
        let (saved, folder) = (self.try_save(), self.folder.0.display());
        match &saved {
            Ok(()) if self.is_failing => info!("saving the associations in {folder} again"),
            Err(error) if !self.is_failing => error!(
                "can't save the associations in {folder}: {error:#}. Forwarding goes on, and the last snapshot stays. \
                 Make room there, or give another --state-dir"
            ),
            _ => {}
        }
        self.is_failing = saved.is_err();
        if self.is_failing {
            self.metrics.errors.inc();
            let _ = self.folder.discard_next();
        }
    }

    fn try_save(&mut self) -> Result<()> {
        // A file can't say that one association has ended.
        let has_forgotten =
            std::mem::replace(&mut self.forgettings, self.replica.forgettings()) != self.forgettings;
        let continued =
            self.journal.take().filter(|it| !has_forgotten && !it.is_bloated() && self.folder.has_snapshot());
        let is_new = continued.is_none();
        let mut journal = continued.map_or_else(|| Journal::start(self.folder.create_next()?), Ok)?;
        let snapshot = self.snapshot.borrow().clone();
        self.metrics.written_bytes.inc_by(journal.save(journal::backends(&snapshot), &self.replica)?);
        if is_new {
            self.folder.promote()?;
        }
        self.journal = Some(journal);
        Ok(())
    }
}
