//! What each command does: the parts of the agent, put together.

mod ready;
mod run;
mod standalone;
mod supervise;

use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;
use tracing::Level;
use ulb_verbs::ignoring_closed_output;
use ulb_verbs::wire::Request;

use self::supervise::until_stopped;
use crate::cli::{Ask, Command};
use crate::inspect::client;
use crate::logging::{self, LogFormat};
use crate::snapshots::StateDir;
use crate::{check, engine};

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run(flags) => {
            logging::start(flags.log_level, flags.log_format);
            until_stopped(|stopping| run::run(flags, stopping)).await
        }
        Command::Standalone(flags) if flags.check => standalone::check(&flags),
        Command::Standalone(flags) => {
            logging::start(Level::INFO, flags.log_format);
            // The file is read before signals are caught, so that a signal can end a read from a pipe.
            let input = standalone::Input::read(&flags)?;
            until_stopped(|stopping| standalone::run(flags, input, stopping)).await
        }
        Command::Ask(Ask { verb, flags }) => {
            let ask = move || client::ask(&flags.pin_dir, &Request::new(flags.namespace, verb), flags.output);
            ignoring_closed_output(spawn_blocking(ask).await?)
        }
        Command::Relay { request, pin_dir } => {
            spawn_blocking(move || client::relay(&pin_dir, &request)).await?
        }
        Command::CheckEcho { pod } => check::echo(&pod).await,
        Command::CheckSend { seconds, probes } => {
            check::send(&probes, Duration::from_secs(seconds.into())).await
        }
        Command::Cleanup { pin_dir, state_dir } => {
            logging::start(Level::INFO, LogFormat::Text);
            engine::cleanup(&pin_dir).await?;
            state_dir.map_or(Ok(()), |path| StateDir(path).remove_snapshots())
        }
        Command::MountBpffs { path } => {
            logging::start(Level::INFO, LogFormat::Text);
            engine::mount_bpffs(&path)
        }
    }
}
