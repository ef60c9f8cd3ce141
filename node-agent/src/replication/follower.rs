//! Copies peers' associations: each change as it happens, and all earlier ones by a catch-up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{debug, warn};
use ulb_core::peer::{BalancerHash, Channel, Copied, HEARTBEAT_INTERVAL, Protocol};
use ulb_core::replication::{Request, Response};

use super::store::Store;
use crate::clock::unix_milliseconds;
use crate::peer::{Connector, IDLE_TIMEOUT, PeerTasks, Reader, Writer};

/// The least time between catch-ups, which in a flood would never stop. For this long the last catch-up
/// counts despite new gaps, so that a role can still pass to this node.
const CATCH_UP_PAUSE: Duration = Duration::from_secs(1);

/// Merges again the entries that the table could not take when they came.
pub async fn retry(store: &Arc<Store>) -> Result<()> {
    let mut replica = store.replica.clone();
    loop {
        timeout(Duration::from_secs(1), replica.reprogrammed()).await.unwrap_or(Ok(()))?;
        if let Err(error) = store.blocking(|store| store.retry()).await {
            warn!("can't merge other nodes' associations: {error:#}");
        }
    }
}

/// Keeps a [`FollowerSession`] running for each assigned peer.
pub struct Followers {
    store: Arc<Store>,
    connector: Connector,
    progress: mpsc::Sender<Copied>,
    /// Catch-ups run one at a time, so that each leaves little for the next to copy.
    turn: Mutex<()>,
}

impl Followers {
    pub fn new(store: Arc<Store>, connector: Connector, progress: mpsc::Sender<Copied>) -> Arc<Self> {
        Arc::new(Self { store, connector, progress, turn: Mutex::default() })
    }

    pub async fn run(self: Arc<Self>) -> Result<()> {
        let (mut assignment, mut tasks) = (self.store.assignment.clone(), PeerTasks::new());
        loop {
            tasks.keep(
                assignment
                    .borrow_and_update()
                    .sources
                    .iter()
                    .map(|(peer, source)| (peer.clone(), source.epoch)),
                |(peer, epoch)| Arc::clone(&self).follow(peer.clone(), *epoch),
            );
            tokio::select! {
                changed = assignment.changed() => changed?,
                error = tasks.crashed() => return Err(error.into()),
            }
        }
    }

    /// Runs until it is dropped.
    async fn follow(self: Arc<Self>, peer: String, epoch: u64) {
        loop {
            let (caught_up, overrun) = Default::default();
            let follower = FollowerSession { shared: &self, peer: &peer, epoch, caught_up, overrun };
            let session = |reader, writer| follower.run(reader, writer);
            if let Err(error) = self.connector.dial(&peer, Channel::Replication, session).await {
                debug!(peer, "copying from an agent has stopped: {error:#}");
            }
            follower.report(BTreeSet::new()).await;
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }
}

/// One connection to one peer.
struct FollowerSession<'a> {
    shared: &'a Followers,
    peer: &'a str,
    epoch: u64,
    caught_up: Notify,
    overrun: Notify,
}

impl FollowerSession<'_> {
    async fn run(&self, reader: Reader, writer: Writer) -> Result<()> {
        let protocol = reader.protocol();
        tokio::try_join!(self.receive(reader), self.request(writer, protocol)).map(drop)
    }

    async fn receive(&self, mut reader: Reader) -> Result<()> {
        let (store, protocol) = (&self.shared.store, reader.protocol());
        loop {
            match reader.receive_within(IDLE_TIMEOUT).await? {
                Response::Entries(sent, entries) => {
                    let count = entries.len();
                    let merged = store.blocking(move |store| store.receive(entries, protocol)).await;
                    merged
                        .inspect_err(|error| warn!("can't merge another node's associations: {error:#}"))?;
                    store.metrics.count_received(count, unix_milliseconds().saturating_sub(sent));
                }
                Response::Resting(ports) => store.blocking(move |store| store.replica.rest(&ports)).await?,
                Response::CaughtUp => self.caught_up.notify_one(),
                Response::Overrun => self.overrun.notify_one(),
                Response::KeepAlive | Response::Revoking => {}
            }
        }
    }

    async fn request(&self, mut writer: Writer, protocol: Protocol) -> Result<()> {
        let (mut assignment, mut gaps) = (self.shared.store.assignment.clone(), self.shared.store.gaps());
        let (mut followed, mut has_gaps, mut next_catch_up) = (BTreeSet::new(), false, Instant::now());
        loop {
            let source = assignment.borrow_and_update().sources.get(self.peer).cloned();
            let wanted = source.map(|source| source.balancers).unwrap_or_default();
            if wanted != followed || has_gaps {
                writer.send(&Request::Follow(wanted.clone())).await?;
                let missing =
                    if std::mem::take(&mut has_gaps) { wanted.clone() } else { &wanted - &followed };
                if !missing.is_empty() {
                    self.catch_up(missing, &mut writer, protocol).await?;
                    next_catch_up = Instant::now() + CATCH_UP_PAUSE;
                }
                followed = wanted;
                self.report(followed.clone()).await;
            }
            has_gaps = tokio::select! {
                changed = assignment.changed() => changed.map(|()| false)?,
                changed = gaps.changed() => changed.map(|()| true)?,
                () = self.overrun.notified() => true,
            };
            if has_gaps {
                sleep_until(next_catch_up.into()).await;
                // A node becomes ready only when it has copied all its peers at the same time. A flood
                // could prevent that for ever, so until then gaps are not reported.
                if !assignment.borrow().is_catching_up {
                    self.report(BTreeSet::new()).await;
                }
            }
        }
    }

    async fn report(&self, balancers: BTreeSet<BalancerHash>) {
        // This fails only if nobody wants the progress.
        let _ = self
            .shared
            .progress
            .send(Copied { peer: self.peer.to_owned(), epoch: self.epoch, balancers })
            .await;
    }

    async fn catch_up(
        &self,
        balancers: BTreeSet<BalancerHash>,
        writer: &mut Writer,
        protocol: Protocol,
    ) -> Result<()> {
        let _turn = self.shared.turn.lock().await;
        let started = Instant::now();
        let request = self.shared.store.blocking(move |store| {
            let digest = store.digest(&balancers, protocol)?;
            Ok(Request::CatchUp(balancers, digest))
        });
        writer.send(&request.await?).await?;
        self.caught_up.notified().await;
        debug!(peer = self.peer, took = ?started.elapsed(), "caught up with an agent");
        self.shared.store.metrics.count_catch_up(started.elapsed());
        Ok(())
    }
}
