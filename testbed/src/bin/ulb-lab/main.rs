#![forbid(unsafe_code)]

mod demo;
mod running;
mod setup;

use std::ffi::OsString;
use std::net::SocketAddr;

use anyhow::Result;
use clap::Parser;

use crate::running::Running;
use crate::setup::Options;

/// A Kubernetes cluster in namespaces, with ulb on it. Needs root.
#[derive(Parser)]
enum Verb {
    /// Start a cluster, balance some clients, check the outcome, and remove the cluster.
    Demo(Options),
    /// Start a cluster that stays until `down`.
    Up(running::Options),
    /// Remove that cluster.
    Down,
    /// Run kubectl against it.
    #[command(disable_help_flag = true)]
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run a command on one of its hosts: client, server1, server2, router1, control, node1, node2...
    Exec {
        host: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Send a datagram from its client host, and print the answer.
    Ask {
        /// Such as 203.0.113.10:5683 or [2001:db8::10]:5683.
        server: SocketAddr,
    },
    /// What `up` leaves running.
    #[command(hide = true)]
    Hold(running::Options),
}

fn main() -> Result<()> {
    match Verb::parse() {
        Verb::Demo(options) => demo::run(&options),
        Verb::Up(_) => running::up(),
        Verb::Hold(options) => running::hold(&options),
        Verb::Down => running::down(),
        Verb::Kubectl { arguments } => {
            Running::find()?.exec("control", &[vec!["kubectl".into()], arguments].concat())
        }
        Verb::Exec { host, command } => Running::find()?.exec(&host, &command),
        Verb::Ask { server } => Running::find()?.ask(server),
    }
}
