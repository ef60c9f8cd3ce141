use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};

use crate::parts::Part;

/// Measures ulb beside its peers, on hosts in namespaces. Needs root.
#[derive(Parser)]
#[command(args_override_self = true)]
pub struct Options {
    /// The parts to run. [default: all]
    #[arg(value_enum, value_name = "PART")]
    parts: Vec<Part>,
    /// The folder with ulb-agent and ulb-operator.
    #[arg(long, value_name = "FOLDER", default_value = "target/release")]
    pub programs: PathBuf,
    /// Where the table, the JSON and the plot go.
    #[arg(long, value_name = "FOLDER", default_value = "target/bench")]
    pub output: PathBuf,
    /// How long each step of the ladder lasts. sbulb's benchmark has 60.
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u64).range(1..=3600))]
    pub step_seconds: u64,
    /// How many turns each system gets, where CPU a packet is measured.
    #[arg(long, value_name = "N", default_value_t = 21, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// How many EndpointSlice changes are timed at each size. Each takes over a second.
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = value_parser!(u32).range(1..))]
    pub changes: u32,
    /// How many new Services are timed with each pool and each client.
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    pub creations: u32,
    /// How many Services that are not ulb's are made.
    #[arg(long, value_name = "N", default_value_t = 5000, value_parser = value_parser!(u32).range(1..=10_000))]
    pub other_services: u32,
    /// How many associations are copied from node to node.
    #[arg(long, value_name = "N", default_value_t = 1 << 20, value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub copies: u32,
    /// How many clients ask a pod once each, by redirect.
    #[arg(long, value_name = "N", default_value_t = 1 << 20, value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub pod_clients: u32,
    /// Put the results into docs/performance.md. Other parts keep their figures there.
    #[arg(long)]
    pub publish: bool,
    /// Measure nothing, and take the results from an earlier run's JSON.
    #[arg(long, value_name = "FILE", conflicts_with = "parts")]
    pub from: Option<PathBuf>,
}

impl Options {
    /// In their own order, and each once.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let all = Part::value_variants().iter().copied();
        all.filter(|part| self.parts.is_empty() || self.parts.contains(part))
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let path = self.programs.join(name);
        path.canonicalize().with_context(|| {
            format!("there is no {}: run `make build`, or name its folder with --programs", path.display())
        })
    }
}
