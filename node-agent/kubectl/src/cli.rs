//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use serde::Serialize;
use ulb_verbs::{Format, Verb};

/// Inspects ulb's UDP balancers, on every node at once.
#[derive(Parser)]
#[command(name = "kubectl-ulb", bin_name = "kubectl ulb", version)]
pub struct Cli {
    #[command(flatten)]
    pub options: Options,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options", about = None, long_about = None)]
pub struct Options {
    /// The balancer's namespace. [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// With `status` and no name: list the balancers of every namespace.
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
    /// The kubeconfig's context. [default: the current one]
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// How the answer is printed.
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
    /// Ask only this node. Repeat it for several.
    #[arg(long = "node", global = true, value_name = "NAME")]
    pub nodes: Vec<String>,
    /// How long a node may stay silent before it counts as down. A slow agent on a live node gets longer.
    #[arg(long, global = true, value_name = "SECONDS", env = "ULB_NODE_TIMEOUT", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub node_timeout: u32,
    /// The namespace that ulb is installed in.
    #[arg(
        long,
        global = true,
        value_name = "NAMESPACE",
        env = "ULB_NAMESPACE",
        default_value = "ulb-system"
    )]
    pub ulb_namespace: String,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Verb(Verb),
    /// Send real datagrams through each node, to a short-lived pod on each node.
    ///
    /// It makes balancers, Services and pods, and removes them again. They go into ulb's namespace, unless
    /// --namespace names another.
    Check(Check),
    /// Print a script that completes `kubectl-ulb` in a shell.
    ///
    /// To complete `kubectl ulb` too, with the balancers' names, put a link to this program on your
    /// PATH under the name kubectl_complete-ulb.
    Completion { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Check {
    /// A free VIP to send to. Repeat it for the other family. [default: each node's own addresses]
    #[arg(long = "address", value_name = "IP")]
    pub addresses: Vec<IpAddr>,
    /// How that VIP is announced. [default: Layer2]
    #[arg(long, value_name = "MODE", requires = "addresses", ignore_case = true)]
    pub announce: Option<Announce>,
    /// The balancers' UDP port. [default: a free one from 20000 to 29999]
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub port: Option<u16>,
    /// Send replies through the ingress node, as `replyPath: ViaIngress` does.
    #[arg(long)]
    pub via_ingress: bool,
    /// How long to wait for the pods, then for the balancers, and then for the agents.
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..=3600))]
    pub timeout: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[value(rename_all = "verbatim")]
pub enum Announce {
    Layer2,
    Bgp,
    Route,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use ulb_public_names::{check, flags};

    #[test]
    fn the_flags_have_their_public_names() -> anyhow::Result<()> {
        check("flags-kubectl", &flags(super::Cli::command()))
    }
}
