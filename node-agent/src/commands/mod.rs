//! What each command does: the parts of the agent, put together.

mod ready;
mod run;
mod standalone;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use tracing::{Level, info};
use ulb_verbs::ignoring_closed_output;
use ulb_verbs::wire::Request;

use crate::cli::{Ask, Command};
use crate::engine;
use crate::inspect::client;
use crate::logging::{self, Format};

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run(flags) => {
            logging::start(flags.log_level, flags.log_format);
            until_stopped(run::run(flags)).await
        }
        Command::Standalone(flags) if flags.check => standalone::check(&flags),
        Command::Standalone(flags) => {
            logging::start(Level::INFO, flags.log_format);
            // Before signals are caught, so that they can end a read from a pipe.
            let config = standalone::Config::read(&flags)?;
            until_stopped(standalone::run(flags, config)).await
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

async fn until_stopped(agent: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    tokio::select! {
        result = agent => return result,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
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
