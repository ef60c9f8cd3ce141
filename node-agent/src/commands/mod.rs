//! What each command does: the parts of the agent, put together.

mod ready;
mod run;
mod standalone;

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use tracing::{Level, info, warn};
use ulb_verbs::ignoring_closed_output;
use ulb_verbs::wire::Request;

use crate::cli::{Ask, Command};
use crate::engine;
use crate::inspect::client;
use crate::logging::{self, Format};

const LONGEST_HANDOVER: Duration = Duration::from_secs(3);

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run(flags) => {
            logging::start(flags.log_level, flags.log_format);
            until_stopped(|stopping| run::run(flags, stopping)).await
        }
        Command::Standalone(flags) if flags.check => standalone::check(&flags),
        Command::Standalone(flags) => {
            logging::start(Level::INFO, flags.log_format);
            // Before signals are caught, so that they can end a read from a pipe.
            let config = standalone::Config::read(&flags)?;
            until_stopped(|_| standalone::run(flags, config)).await
        }
        Command::Ask(Ask { verb, flags }) => {
            let ask = move || client::ask(&flags.pin_dir, &Request::new(flags.namespace, verb), flags.output);
            ignoring_closed_output(spawn_blocking(ask).await?)
        }
        Command::Relay { request, pin_dir } => {
            spawn_blocking(move || client::relay(&pin_dir, &request)).await?
        }
        Command::Cleanup { pin_dir } => {
            logging::start(Level::INFO, Format::Text);
            engine::cleanup(&pin_dir).await
        }
        Command::MountBpffs { path } => {
            logging::start(Level::INFO, Format::Text);
            engine::mount_bpffs(&path)
        }
    }
}

/// The agent is told of a signal, and then runs on until it drops that receiver.
async fn until_stopped<Agent: Future<Output = Result<()>>>(
    agent: impl FnOnce(watch::Receiver<bool>) -> Agent,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let (stop, stopping) = watch::channel(false);
    let stopped = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        stop.send_replace(true);
        if timeout(LONGEST_HANDOVER, stop.closed()).await.is_err() {
            warn!("no other node has taken over this one's roles");
        }
    };
    tokio::select! {
        result = agent(stopping) => return result,
        () = stopped => {}
    }
    info!("stopping; the kernel goes on forwarding until `ulb-agent cleanup`");
    Ok(())
}

/// Runs the engine on this thread, until it or one of the tasks beside it fails.
async fn supervise(engine: impl Future<Output = Result<()>>, mut tasks: JoinSet<Result<()>>) -> Result<()> {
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
