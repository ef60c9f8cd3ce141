//! Sends this node's associations to its followers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::warn;
use ulb_core::peer::{BalancerHash, Protocol, SLOW_HEARTBEAT_INTERVAL};
use ulb_core::programmed::Programmed;
use ulb_core::replication::{MAX_BATCH, Request, Response};

use super::store::{FeedItem, Store};
use crate::channel::Latest;
use crate::clock::unix_milliseconds;
use crate::engine::Changes;
use crate::peer::{Reader, Writer};

/// The pause after a batch of changes, in which the next one gathers.
const PACE: Duration = Duration::from_millis(5);

/// Queues the kernel's reports of changed associations for the followers.
pub async fn read_changes(store: &Arc<Store>, mut changes: Changes) -> Result<()> {
    let mut lost = changes.lost();
    loop {
        let mut records = Vec::new();
        changes.next_batch(&mut records).await?;
        // A node that follows later begins with a catch-up.
        if store.has_followers() {
            let store = Arc::clone(store);
            spawn_blocking(move || store.broadcast_changes(&records)).await??;
        }
        if std::mem::replace(&mut lost, changes.lost()) != lost {
            store.broadcast(FeedItem::Overrun);
        }
        sleep(PACE).await;
    }
}

/// Has the followers catch up after each take-over. They copy their own associations too, but may lack some.
pub async fn watch_transfers(store: &Store) -> Result<()> {
    let (mut replica, mut seen) = (store.replica.clone(), 0);
    loop {
        if std::mem::replace(&mut seen, replica.transfers()) != seen {
            store.broadcast(FeedItem::Transferred);
        }
        replica.reprogrammed().await?;
    }
}

/// Queues the associations that `forget` has removed for the followers.
pub async fn read_removals(store: &Arc<Store>) -> Result<()> {
    let mut removals = store.replica.forgotten();
    loop {
        match removals.recv().await {
            Ok(removed) => {
                let store = Arc::clone(store);
                spawn_blocking(move || store.broadcast_removals(&removed)).await?;
            }
            Err(RecvError::Lagged(_)) => warn!("some removals were too many to pass on to other nodes"),
            Err(closed) => bail!(closed),
        }
    }
}

/// Queues the clients that this node has moved for the followers.
pub async fn read_moves(store: &Arc<Store>) -> Result<()> {
    let mut moves = store.replica.moved();
    loop {
        match moves.recv().await {
            Ok(moved) => store.blocking(move |store| store.broadcast_moves(&moved)).await?,
            Err(RecvError::Lagged(_)) => store.broadcast(FeedItem::Overrun),
            Err(closed) => bail!(closed),
        }
    }
}

pub async fn serve(
    store: &Arc<Store>,
    programmed: Latest<Programmed>,
    reader: Reader,
    writer: Writer,
) -> Result<()> {
    let (outbox, queue) = mpsc::channel(4);
    let (follow, followed) = watch::channel(BTreeSet::new());
    let changes = pass_on(store, store.feed(), followed, &outbox);
    let writes = write(store, queue, writer, reader.protocol());
    tokio::try_join!(answer(store, programmed, reader, follow, &outbox), changes, writes).map(drop)
}

async fn answer(
    store: &Arc<Store>,
    mut programmed: Latest<Programmed>,
    mut reader: Reader,
    follow: watch::Sender<BTreeSet<BalancerHash>>,
    outbox: &mpsc::Sender<Response>,
) -> Result<()> {
    // Until the first plan, the ids in the table can't be translated.
    programmed.wait_for(Option::is_some).await?;
    loop {
        match reader.receive().await? {
            Request::Follow(balancers) => follow.send(balancers)?,
            Request::CatchUp(balancers, digest) => {
                let (batches, protocol) = (outbox.clone(), reader.protocol());
                let send = move |entries| {
                    Ok(batches.blocking_send(Response::Entries(unix_milliseconds(), entries))?)
                };
                let catch_up = store.blocking(move |store| {
                    store.send_missing(&balancers, &digest, protocol, send)?;
                    store.replica.resting_ports(|uid| {
                        protocol >= Protocol::V3 && balancers.contains(&BalancerHash::of(uid))
                    })
                });
                for ports in catch_up.await?.chunks(MAX_BATCH) {
                    outbox.send(Response::Resting(ports.to_vec())).await?;
                }
                outbox.send(Response::CaughtUp).await?;
            }
            Request::Revoke(ended) => {
                store.revocations.add(ended.into_iter().map(|entry| (None, entry)));
                outbox.send(Response::Revoking).await?;
            }
        }
    }
}

async fn pass_on(
    store: &Store,
    mut feed: broadcast::Receiver<FeedItem>,
    followed: watch::Receiver<BTreeSet<BalancerHash>>,
    outbox: &mpsc::Sender<Response>,
) -> Result<()> {
    loop {
        let response = match feed.recv().await {
            Ok(FeedItem::Entries(time, entries)) => {
                let (groups, followed) = (store.groups(), followed.borrow());
                let wanted =
                    entries.iter().filter(|entry| groups.is_among(entry.association.group, &followed));
                Response::Entries(time, wanted.copied().collect())
            }
            Ok(FeedItem::Transferred) => Response::Overrun,
            Ok(FeedItem::Overrun) | Err(RecvError::Lagged(_)) => {
                store.metrics.count_overrun();
                // The catch-up will bring what is still queued.
                feed = feed.resubscribe();
                Response::Overrun
            }
            Err(closed) => bail!(closed),
        };
        if !matches!(&response, Response::Entries(_, entries) if entries.is_empty()) {
            outbox.send(response).await?;
        }
    }
}

async fn write(
    store: &Store,
    mut queue: mpsc::Receiver<Response>,
    mut writer: Writer,
    protocol: Protocol,
) -> Result<()> {
    while let Some(mut response) =
        timeout(SLOW_HEARTBEAT_INTERVAL, queue.recv()).await.unwrap_or(Some(Response::KeepAlive))
    {
        if let Response::Entries(_, entries) = &mut response {
            let groups = store.groups();
            entries.iter_mut().for_each(|entry| *entry = entry.sent_in(protocol, &groups));
            store.metrics.count_sent(entries.len());
        }
        writer.send(&response).await?;
    }
    Ok(())
}
