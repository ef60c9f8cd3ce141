//! The flags and defaults that several commands have.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use ulb_core::room::LEAST_INITIAL;
use ulb_layout::MAX_ASSOCIATIONS;

use crate::engine::XdpChoice;

/// Where hosts usually mount the BPF file system.
pub const BPFFS: &str = "/sys/fs/bpf";
pub const PIN_DIR: &str = "/sys/fs/bpf/ulb";
pub const STATE_DIR_VARIABLE: &str = "ULB_STATE_DIR";
pub const HAND_OFF_PORT: u16 = 4799;
pub const DEFAULT_ASSOCIATIONS: u32 = 1 << 20;

#[derive(Args)]
pub struct DataplaneFlags {
    /// Where the XDP program runs.
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub xdp_mode: XdpChoice,
    /// The folder, on a BPF file system, in which programs and maps outlive the agent.
    #[arg(long, value_name = "DIR", default_value = PIN_DIR)]
    pub pin_dir: PathBuf,
    /// The kernel routing table for `announce.mode: Route`.
    #[arg(long, value_name = "N", default_value_t = 119, value_parser = route_table)]
    pub route_table: u32,
    /// Start each table with room for this many associations, and grow it up to --max-associations. [default: start at full size]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(i64::from(LEAST_INITIAL)..=i64::from(MAX_ASSOCIATIONS)))]
    pub initial_associations: Option<u32>,
    /// A folder in which to save the associations, so that they outlast a reboot. [default: none]
    #[arg(long, value_name = "DIR", env = STATE_DIR_VARIABLE)]
    pub state_dir: Option<PathBuf>,
}

impl DataplaneFlags {
    pub fn check(&self, max_associations: u32) -> Result<()> {
        let initial = self.initial_associations.unwrap_or(0);
        ensure!(
            initial <= max_associations,
            "--initial-associations {initial} is more than --max-associations {max_associations}: lower it, or leave it out"
        );
        Ok(())
    }
}

fn route_table(text: &str) -> Result<u32, &'static str> {
    // The kernel itself looks routes up in these.
    let is_usable = |table: &u32| !matches!(table, 0 | 253 | 255);
    text.parse().ok().filter(is_usable).ok_or("must be a table's number, but not 0, 253 or 255")
}

pub fn port() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..)
}

pub fn capacity() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(MAX_ASSOCIATIONS))
}
