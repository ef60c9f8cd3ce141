//! Runs the sweeps of SNAT's ports in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;
use ulb_layout::GroupId;

use super::{PortSweeper, PortUsage};
use crate::dataplane::Maps;
use crate::engine::ids::CurrentIds;

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// A pause lasts at least so many times as long as the sweep before it, which bounds their share of a CPU.
const PAUSE_FACTOR: u32 = 20;

/// It takes a sweeper, and gives it back with the time of its next sweep.
type Sweep = JoinHandle<(PortSweeper, Instant)>;

#[derive(Default)]
pub struct PortUpkeep {
    running: Option<Sweep>,
    waiting: Option<(PortSweeper, Instant)>,
    pub usage: watch::Sender<BTreeMap<GroupId, PortUsage>>,
}

impl PortUpkeep {
    pub fn each_second(&mut self, maps: &Arc<Maps>, ids: &CurrentIds, now: Instant) {
        if let Some(ended) = self.running.take_if(|sweep| sweep.is_finished()) {
            self.waiting = ended.now_or_never().and_then(Result::ok);
        }
        let is_due = self.running.is_none() && self.waiting.as_ref().is_none_or(|(_, at)| now >= *at);
        if !is_due || maps.snat.tables().is_none() {
            return;
        }
        let mut sweeper = self.waiting.take().map(|(sweeper, _)| sweeper).unwrap_or_default();
        let (maps, ids, usage) = (Arc::clone(maps), ids.clone(), self.usage.clone());
        self.running = Some(spawn_blocking(move || {
            match sweeper.sweep(&maps, || ids.get()) {
                Ok(counted) => drop(usage.send_replace(counted)),
                Err(error) => warn!("can't free SNAT ports, and will try again: {error:#}"),
            }
            (sweeper, Instant::now() + SHORTEST_PAUSE.max(now.elapsed() * PAUSE_FACTOR))
        }));
    }
}
