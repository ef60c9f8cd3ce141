//! Writes what `decide` returned: first the agents' passwords and ConfigMaps, then statuses and Events.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DeleteParams;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::{info, warn};

use super::newcomers::Newcomers;
use super::{bgp_peers, gateway_api, status};
use crate::decide::{ConfigMapChanges, Event, PendingWrites, StatusPatch, StatusUpdate};
use crate::world::{BalancerId, Delta, Key, Ledger, Update};
use crate::writer::{WriteResult, Writer, concurrently};

/// Further statuses are left to later passes, so that new config never waits behind thousands of them.
const STATUS_WRITES_PER_PASS: usize = 128;

pub async fn apply(
    writer: &Writer,
    writes: &mut PendingWrites<'_>,
    newcomers: &mut Newcomers,
) -> Vec<WriteResult> {
    let mut results =
        concurrently(writes.passwords.iter().map(|it| bgp_peers::write_passwords(writer, it))).await;
    results.extend(write_config_maps(writer, &writes.config_maps).await);
    warn_of_pods(writer, &writes.pod_warnings).await;
    let statuses =
        writes.take_statuses(STATUS_WRITES_PER_PASS, |update| newcomers.hold_back(update, Instant::now()));
    results.extend(write_statuses(writer, statuses).await);
    let pool_status = async |(name, body): &(String, Value)| {
        Ok(Update::Pools(Delta::written(writer.patch_cluster_status(name, body.clone()).await?)))
    };
    results.extend(concurrently(writes.pool_statuses.iter().map(pool_status)).await);
    results.extend(
        concurrently(writes.peer_statuses.iter().map(|it| bgp_peers::write_status(writer, it))).await,
    );
    let class_status = async |(key, body): &(Key, Value)| {
        Ok(Update::GatewayClasses(gateway_api::patch(writer, key, body.clone()).await?))
    };
    results.extend(concurrently(writes.class_statuses.iter().map(class_status)).await);
    writer.metrics.set_pools(&writes.plan.pools.pools);
    results
}

/// Either request fails if another operator has written since we read.
async fn write_ledger(writer: &Writer, ledger: &ConfigMap) -> WriteResult {
    let written = match ledger.metadata.resource_version {
        Some(_) => writer.merge_patch(Ledger::NAME, json!(ledger)).await?,
        None => writer.create(ledger).await?,
    };
    Ok(Update::Ledger(Delta::written(written)))
}

async fn write_config_maps(writer: &Writer, changes: &ConfigMapChanges) -> Vec<WriteResult> {
    let apply = async |map| Ok(Update::ConfigMaps(Delta::written(writer.apply(map).await?)));
    let delete = async |key: &Key| {
        writer.delete::<ConfigMap>(&key.name, &DeleteParams::default()).await?;
        Ok(Update::ConfigMaps(Delta::deleted(key.clone())))
    };
    let mut results = concurrently(changes.ledger.iter().map(|ledger| write_ledger(writer, ledger))).await;
    results.extend(concurrently(changes.cluster.iter().map(apply)).await);
    results.extend(concurrently(changes.balancers.iter().map(apply)).await);
    results.extend(concurrently(changes.unwanted.iter().map(delete)).await);
    results
}

async fn warn_of_pods(writer: &Writer, warnings: &[Event]) {
    for Event { regarding, reason, message, .. } in warnings {
        warn!(balancer = %regarding, reason, detail = message, "a pod is at fault");
    }
    concurrently(warnings.iter().map(|event| writer.publish(event))).await;
}

async fn write_statuses(writer: &Writer, updates: Vec<StatusUpdate>) -> Vec<WriteResult> {
    let mut writes = Vec::new();
    for StatusUpdate { id, gauges, patch, .. } in updates {
        match gauges {
            Some(gauges) => writer.metrics.set_balancer(&id, gauges),
            None => writer.metrics.remove_balancer(&id),
        }
        writes.extend(patch.map(|patch| write_status(writer, id, patch)));
    }
    let (results, events): (_, Vec<_>) = concurrently(writes).await.into_iter().unzip();
    // Users wait for the statuses, so none of those waits for an Event. A status says what its Events do, so a lost
    // Event is not worth a retry.
    let publish = async |events: Vec<Event>| {
        for event in &events {
            let _ = writer.publish(event).await;
        }
    };
    concurrently(events.into_iter().map(publish)).await;
    results
}

/// Also returns the Events that are due.
async fn write_status(writer: &Writer, id: BalancerId, patch: StatusPatch) -> (WriteResult, Vec<Event>) {
    let written = status::patch(writer, &id, patch.body).await;
    let events = if written.is_ok() { patch.events } else { Vec::new() };
    for event in &events {
        info!(balancer = %id, reason = event.reason, detail = event.message, "status changed");
    }
    (written, events)
}
