//! Keeps the associations on disk, for when the kernel loses its tables. [`ulb_verbs::snapshot`] has the format, and
//! [`ulb_core::snapshots`] the decisions.

mod folder;
mod journal;
mod restore;
mod saver;

use std::path::PathBuf;

use anyhow::Result;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::task::JoinSet;
use ulb_core::desired::Config;

pub use self::folder::StateDir;
use self::restore::{await_backends, restore};
use self::saver::{Saver, SnapshotMetrics};
use crate::channel::Latest;
use crate::engine::Engine;

/// Without a folder, this does nothing. Call it before the engine runs.
///
/// It replaces `config` by one that has the pods which restored clients wait for. Returns a function that adds this
/// module's series to a scrape.
pub fn start(
    engine: &mut Engine,
    folder: Option<PathBuf>,
    config: &mut Latest<Config>,
    stopping: watch::Receiver<bool>,
    tasks: &mut JoinSet<Result<()>>,
) -> impl Fn(&mut Registry) + use<> {
    let metrics = folder.map(StateDir).map(|folder| {
        if let Some(awaited) = restore(engine, &folder) {
            let (output, extended) = watch::channel(None);
            tasks.spawn(await_backends(awaited, std::mem::replace(config, extended), output));
        }
        let metrics = SnapshotMetrics::default();
        tasks.spawn(Saver::new(engine, folder, metrics.clone()).run(stopping));
        metrics
    });
    move |registry| metrics.iter().for_each(|metrics| metrics.register(registry))
}
