//! The command line.

mod ask;
mod shared;
mod standalone;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use tracing::Level;

use crate::logging::LogFormat;
pub use ask::Ask;
pub use shared::BPFFS;
use shared::{DEFAULT_ASSOCIATIONS, DataplaneFlags, PIN_DIR, capacity, port};
pub use standalone::{Standalone, expand_sbulb_flags};

/// Programs ulb's UDP load balancer into this host's kernel.
#[derive(Parser)]
#[command(name = "ulb-agent", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run on a Kubernetes node, with the config that the operator writes.
    Run(Run),
    /// Run on a single host, from UdpBalancer manifests or from sbulb's flags.
    Standalone(Standalone),
    #[command(flatten)]
    Ask(Ask),
    /// Pass a request of `kubectl ulb` to the running agent, until the input closes.
    #[command(hide = true)]
    Relay {
        request: String,
        #[arg(long, default_value = PIN_DIR)]
        pin_dir: PathBuf,
    },
    /// Answer the datagrams of `kubectl ulb check`.
    #[command(hide = true)]
    CheckEcho { pod: String },
    /// Send the datagrams of `kubectl ulb check`, and wait this many seconds for each answer.
    #[command(hide = true)]
    CheckSend { seconds: u32, probes: String },
    /// Stop forwarding, forget all associations, and remove what ulb has put on this host.
    Cleanup {
        /// The folder that the agent was given.
        #[arg(long, value_name = "DIR", default_value = PIN_DIR)]
        pin_dir: PathBuf,
        /// The folder whose snapshots to remove too. Otherwise the next agent restores them.
        #[arg(long, value_name = "DIR", env = shared::STATE_DIR_VARIABLE)]
        state_dir: Option<PathBuf>,
    },
    /// Mount the BPF file system, unless it is there.
    MountBpffs {
        #[arg(default_value = BPFFS)]
        path: PathBuf,
    },
}

#[derive(Args)]
pub struct Run {
    /// This node's name in the cluster.
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,
    /// The namespace that ulb is installed in.
    #[arg(long, env = "POD_NAMESPACE")]
    pub namespace: String,
    /// An interface that clients' packets arrive on. Repeat it for several. [default: from the routes]
    #[arg(long = "interface", value_name = "NAME")]
    pub interfaces: Vec<String>,
    #[command(flatten)]
    pub dataplane: DataplaneFlags,
    /// How many associations each address family has room for.
    #[arg(long, value_name = "N", default_value_t = DEFAULT_ASSOCIATIONS, value_parser = capacity())]
    pub max_associations: u32,
    /// The port on which nodes hand packets to each other (UDP), and agents talk (TCP).
    #[arg(long, value_name = "PORT", default_value_t = shared::HAND_OFF_PORT, value_parser = port())]
    pub hand_off_port: u16,
    /// How long a backend that is not serving keeps its clients.
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    pub not_serving_grace: u32,
    /// The TCP port for health checks and metrics.
    #[arg(long, value_name = "PORT", default_value_t = 9478, value_parser = port())]
    pub http_port: u16,
    /// Leave out the metrics that have a series for each backend.
    #[arg(long)]
    pub no_backend_metrics: bool,
    /// error, warn, info, debug or trace.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: Level,
    /// How log lines are written.
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}
