//! The maps of `limits.perClient`. The table of clocks exists only while a group has a rate.

use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result};
use ulb_layout::client_rate::{self, BUCKETS, ClockBucket};
use ulb_layout::{GroupId, Prefix};

use super::map::Map;
use super::on_demand::OnDemand;
use super::sys;

const CLOCKS: &str = "CLIENT_CLOCKS";
const CLOCKS_AT: &str = "CLIENT_CLOCKS_AT";

pub struct ClientRates {
    intervals: Map<Prefix, u64>,
    /// The table's only owner, so the table needs no pin.
    clocks_at: Map<u32, i32>,
}

/// The programs find this pin when they are loaded.
pub(super) fn pin_array(folder: &Path) -> Result<()> {
    OnDemand::new(CLOCKS, CLOCKS_AT, sys::create_inner_array::<ClockBucket>).pin_array(folder)
}

impl ClientRates {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        Ok(Self { intervals: Map::open(folder, "CLIENT_RATES")?, clocks_at: Map::open(folder, CLOCKS_AT)? })
    }

    pub fn has_table(&self) -> Result<bool> {
        Ok(self.clocks_at.get(&0)?.is_some())
    }

    /// The nanoseconds between one source's packets, for each group that has a rate.
    pub(super) fn intervals(&self) -> Result<impl Iterator<Item = (GroupId, u64)>> {
        Ok(self.intervals.entries()?.into_iter().map(|(key, interval)| (key.scope as GroupId, interval)))
    }

    pub(super) fn set(&self, group: GroupId, interval: Option<u64>) -> Result<()> {
        if interval.is_some() && !self.has_table()? {
            let table = sys::create_inner_array::<ClockBucket>(CLOCKS, BUCKETS)
                .context("making the table for limits.perClient")?;
            self.clocks_at.put(&0, &table.as_raw_fd())?;
        }
        self.intervals.set(&client_rate::key(group), interval.as_ref())?;
        if interval.is_none() && self.intervals.keys()?.is_empty() {
            self.clocks_at.set(&0, None)?;
        }
        Ok(())
    }
}
