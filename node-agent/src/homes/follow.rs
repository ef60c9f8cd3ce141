//! Copies a peer's associations: each change as it happens, and by a catch-up all that came before.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{debug, warn};
use ulb_core::homes::wire::{Malformed, Request, Response};
use ulb_core::homes::{BEAT, BalancerId};

use super::link::{IDLE, Input, Link, Output};
use super::store::unix_milliseconds;
use super::{Event, Node};

/// Between catch-ups, which in a flood would follow each other. For this long the last one counts
/// despite new gaps, so that a role can still pass to this node.
const REST: Duration = Duration::from_secs(1);

/// Runs until it is dropped.
pub async fn copy_from(node: Arc<Node>, peer: String, epoch: u64) {
    loop {
        let follower =
            Follower { node: &node, peer: &peer, epoch, caught_up: Notify::new(), overrun: Notify::new() };
        if let Err(error) = follower.run().await {
            node.metrics.count_refusal(&error);
            debug!(peer, "copying from an agent has stopped: {error:#}");
        }
        follower.tell_copied(BTreeSet::new()).await;
        sleep(BEAT).await;
    }
}

/// Tries again what the table could not take when it came.
pub async fn retry(node: Arc<Node>) -> Result<()> {
    let mut snapshots = node.store.inspector.snapshot.clone();
    loop {
        timeout(Duration::from_secs(1), snapshots.changed()).await.unwrap_or(Ok(()))?;
        if let Err(error) = node.store.blocking(|store| store.retry()).await {
            warn!("can't merge other nodes' associations: {error:#}");
        }
    }
}

struct Follower<'a> {
    node: &'a Node,
    peer: &'a str,
    epoch: u64,
    caught_up: Notify,
    overrun: Notify,
}

impl Follower<'_> {
    async fn run(&self) -> Result<()> {
        let Link { input, output, peer_key } = Link::dial(self.node, self.peer, true).await?;
        let work = async { tokio::try_join!(self.receive(input), self.ask(output)).map(drop) };
        peer_key.guard(self.node.cluster.clone(), work).await
    }

    async fn receive(&self, mut input: Input) -> Result<()> {
        loop {
            match input.receive_within(IDLE).await? {
                Response::Entries(sent, entries) => {
                    let count = entries.len();
                    let merged = self.node.store.blocking(move |store| store.receive(&entries)).await;
                    merged
                        .inspect_err(|error| warn!("can't merge another node's associations: {error:#}"))?;
                    self.node.metrics.count_received(count, unix_milliseconds().saturating_sub(sent));
                }
                Response::CaughtUp => self.caught_up.notify_one(),
                Response::Overrun => self.overrun.notify_one(),
                Response::Beat => {}
                Response::Status(_) => bail!(Malformed),
            }
        }
    }

    async fn ask(&self, mut output: Output) -> Result<()> {
        let (mut outcome, mut gaps) = (self.node.outcome.clone(), self.node.store.gaps());
        let (mut followed, mut has_gaps, mut rested) = (BTreeSet::new(), false, Instant::now());
        loop {
            let source = outcome.borrow_and_update().sources.get(self.peer).cloned();
            let wanted = source.map(|source| source.balancers).unwrap_or_default();
            if wanted != followed || has_gaps {
                output.send(&Request::Follow(wanted.clone())).await?;
                let missing =
                    if std::mem::take(&mut has_gaps) { wanted.clone() } else { &wanted - &followed };
                if !missing.is_empty() {
                    self.catch_up(missing, &mut output).await?;
                    rested = Instant::now() + REST;
                }
                followed = wanted;
                self.tell_copied(followed.clone()).await;
            }
            has_gaps = tokio::select! {
                changed = outcome.changed() => changed.map(|()| false)?,
                changed = gaps.changed() => changed.map(|()| true)?,
                () = self.overrun.notified() => true,
            };
            if has_gaps {
                sleep_until(rested.into()).await;
                // To become ready it must have copied all peers at once, which a flood could prevent.
                if outcome.borrow().catching_up.is_empty() {
                    self.tell_copied(BTreeSet::new()).await;
                }
            }
        }
    }

    async fn tell_copied(&self, balancers: BTreeSet<BalancerId>) {
        self.node.tell(self.peer, Event::Copied { epoch: self.epoch, balancers }).await;
    }

    async fn catch_up(&self, balancers: BTreeSet<BalancerId>, output: &mut Output) -> Result<()> {
        let _turn = self.node.turn.lock().await;
        let started = Instant::now();
        let request = self.node.store.blocking(|store| {
            let digest = store.digest(&balancers)?;
            Ok(Request::CatchUp(balancers, digest))
        });
        output.send(&request.await?).await?;
        self.caught_up.notified().await;
        debug!(peer = self.peer, took = ?started.elapsed(), "caught up with an agent");
        self.node.metrics.count_catch_up(started.elapsed());
        Ok(())
    }
}
