//! Gives a snapshot to an engine whose tables are new.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::time::sleep_until;
use tracing::info;
use ulb_core::desired::{Backend, BackendState, Config, Place, ServiceSet};
use ulb_core::family::Family;
use ulb_core::portable::{Association, SnatMapping};
use ulb_core::snapshots::AwaitedBackends;
use ulb_verbs::snapshot::{SavedAssociation, SavedBackend, SnapshotFile};

use super::folder::StateDir;
use crate::channel::{Latest, Publisher};
use crate::clock;
use crate::engine::{Engine, Importer};

const BATCH: usize = 4096;

/// Call this before the engine runs. Returns the backends that restored clients wait for.
pub fn restore(engine: &mut Engine, folder: &StateDir) -> Option<AwaitedBackends> {
    let file = (!engine.has_predecessor()).then(|| folder.load())??;
    let awaited = AwaitedBackends::new(file.backends().map(backend));
    engine.expect_clients(file.associations().map(|saved| saved.client.ip()));
    let importer = engine.importer();
    engine.fill_before_attaching(Box::new(move || merge(&file, &importer)));
    Some(awaited)
}

/// Each association keeps its tick, so a peer's copy that was used since then wins as in any other conflict.
fn merge(file: &SnapshotFile, importer: &Importer) -> Result<()> {
    let (ids, now) = (importer.id_map(), clock::tick());
    let mut associations = file.associations().map(|saved| portable(&saved, now)).peekable();
    while associations.peek().is_some() {
        let batch = Vec::from_iter(associations.by_ref().take(BATCH));
        let updates = batch.iter().filter_map(|association| importer.prepare(&ids, association).transpose());
        importer.merge(&mut updates.collect::<Result<Vec<_>>>()?)?;
        importer.adopt_ids(&ids, &batch)?;
    }
    info!(age_seconds = now.saturating_sub(file.tick), "restored the associations from a snapshot");
    Ok(())
}

fn portable(saved: &SavedAssociation, now: u32) -> Association {
    Association {
        group: Family::of(saved.client.ip()).identity(&saved.backend.balancer_uid),
        client: saved.client,
        backend: saved.backend.digest,
        frontend: saved.vip,
        // A host's clock may be behind just after it boots.
        tick: saved.tick.clamp(1, now),
        established: saved.established,
        snat: saved.snat.map(|(mapped, made_at)| SnatMapping { mapped, made_at }),
        ids: saved.ids,
    }
}

fn backend(saved: &SavedBackend) -> (String, Backend) {
    let backend = Backend {
        identity: saved.identity.clone(),
        name: saved.name.clone(),
        address: saved.address,
        place: saved.node.clone().map_or(Place::Outside, Place::Node),
        state: BackendState::Absent,
        ports: Vec::new(),
        weight: 0,
        services: ServiceSet::EMPTY,
        server_id: None,
        holder: None,
    };
    (saved.balancer_uid.clone(), backend)
}

/// The stage after the source, which adds the awaited pods to its config.
pub async fn await_backends(
    mut awaited: AwaitedBackends,
    mut source: Latest<Config>,
    output: Publisher<Config>,
) -> Result<()> {
    loop {
        let config = source.borrow_and_update().clone();
        if let Some(config) = config {
            output.send_replace(Some(Arc::new(awaited.apply(&config, Instant::now()))));
        }
        let deadline = awaited.deadline();
        tokio::select! {
            changed = source.changed() => changed?,
            () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
        }
    }
}
