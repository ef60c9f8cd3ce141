//! Sends this node's status to whoever asks, and listens to that of the nodes that matter here.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::{info, warn};
use ulb_core::homes::wire::{Malformed, Response};
use ulb_core::homes::{BEAT, SILENCE, SLOW_BEAT, Status};

use super::link::{Link, Output};
use super::metrics::Refusal;
use super::{Event, Node};

/// Between changes sent to a node that is no fellow. There may be hundreds of those.
const PACE: Duration = Duration::from_millis(20);

fn is_fellow(node: &Node, peer: &str) -> bool {
    node.outcome.borrow().watched.get(peer) == Some(&true)
}

fn beat(node: &Node, peer: &str) -> Duration {
    if is_fellow(node, peer) { BEAT } else { SLOW_BEAT }
}

pub async fn send(node: &Node, peer: &str, mut output: Output) -> Result<()> {
    let mut outcome = node.outcome.clone();
    loop {
        let status = Arc::clone(&outcome.borrow().status);
        output.send(&Response::Status(Status::clone(&status))).await?;
        if !is_fellow(node, peer) {
            sleep(PACE).await;
        }
        loop {
            let changed = outcome.wait_for(|now| !Arc::ptr_eq(&now.status, &status));
            if timeout_at(Instant::now() + beat(node, peer), changed).await.is_ok_and(|it| it.is_ok()) {
                break;
            }
            // An election that has ended must not seem to go on.
            outcome.has_changed()?;
            output.send(&Response::Beat).await?;
        }
    }
}

/// Runs until it is dropped.
pub async fn listen(node: Arc<Node>, peer: String) {
    // Whether the last trouble that was logged was a refusal, if there is any trouble.
    let mut logged = None;
    loop {
        let next_attempt = Instant::now() + beat(&node, &peer);
        let Err(error) = session(&node, &peer, &mut logged).await else { continue };
        node.metrics.count_refusal(&error);
        if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::ConnectionRefused) {
            node.tell(&peer, Event::Refused).await;
        }
        let refusal = Refusal::of(&error);
        match refusal {
            _ if logged.replace(refusal.is_some()) == Some(refusal.is_some()) => {}
            Some(refusal) => warn!(peer, "can't talk to an agent: {refusal}"),
            None => info!(peer, "out of touch with an agent: {error:#}"),
        }
        sleep_until(next_attempt).await;
    }
}

async fn session(node: &Node, peer: &str, logged: &mut Option<bool>) -> Result<()> {
    let Link { mut input, peer_key, .. } = Link::dial(node, peer, false).await?;
    let work = async {
        let mut last = None;
        loop {
            match input.receive_within(SILENCE * 2).await? {
                Response::Status(status) => last = Some(Arc::new(status)),
                Response::Beat => {}
                _ => bail!(Malformed),
            }
            if logged.take().is_some() {
                info!(peer, "in touch with an agent");
            }
            node.tell(peer, Event::Heard(last.clone().context(Malformed)?)).await;
        }
    };
    peer_key.guard(node.cluster.clone(), work).await
}
