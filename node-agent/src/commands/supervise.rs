//! Runs the agent's tasks until one fails, or a signal comes.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::heap;

const LONGEST_HANDOVER: Duration = Duration::from_secs(3);
const LONGEST_FAREWELL: Duration = Duration::from_secs(3);

/// A signal sets each receiver to true in turn. The agent then runs on until that one is dropped.
pub struct Stopping {
    /// For giving this node's roles to others.
    pub handover: watch::Receiver<bool>,
    /// For what must go on until then.
    pub farewell: watch::Receiver<bool>,
}

pub async fn until_stopped<Agent: Future<Output = Result<()>>>(
    agent: impl FnOnce(Stopping) -> Agent,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let (handover, farewell) = (watch::Sender::new(false), watch::Sender::new(false));
    let stopping = Stopping { handover: handover.subscribe(), farewell: farewell.subscribe() };
    let stopped = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        handover.send_replace(true);
        if timeout(LONGEST_HANDOVER, handover.closed()).await.is_err() {
            warn!("no other node has taken over this one's roles");
        }
        farewell.send_replace(true);
        let _ = timeout(LONGEST_FAREWELL, farewell.closed()).await;
    };
    tokio::select! {
        result = agent(stopping) => return result,
        () = stopped => {}
    }
    info!("stopping; the kernel goes on forwarding until `ulb-agent cleanup`");
    Ok(())
}

/// Runs the engine on this thread, until it or one of the tasks beside it fails.
pub async fn supervise(
    engine: impl Future<Output = Result<()>>,
    mut tasks: JoinSet<Result<()>>,
) -> Result<()> {
    tasks.spawn(heap::keep_trimmed());
    let failure = async {
        while let Some(ended) = tasks.join_next().await {
            ended.context("a part of the agent has crashed")??;
        }
        std::future::pending().await
    };
    tokio::select! {
        result = engine => result,
        result = failure => result,
    }
}
