//! Gives the maps the room that the balancers need, and takes back what they have stopped needing.
//!
//! A resize has three steps. The table gets a spill table, here or in [`super::growth`]. New programs are verified on
//! another thread. Then the entries are copied and the hooks moved, between two rounds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{error, info};
use ulb_core::desired::Desired;
use ulb_core::network::Network;
use ulb_core::plan::Capacity;
use ulb_core::room::{Demand, Room, Tally, UNUSED};
use ulb_layout::spill::TableId;

use super::growth::{Growth, LONGEST_WAIT, RETRY};
use crate::dataplane::{Dataplane, Maps, Staged};
use crate::heap;

/// So that a balancer that is made again finds its tables.
const KEPT_UNUSED: Duration = Duration::from_secs(60);
/// How long a switch waits for a moment at which nobody changes the tables, before the engine does other work.
const GATE_TRIES: u32 = 5;
const GATE_PAUSE: Duration = Duration::from_millis(1);

enum Step {
    Idle,
    Verifying(Room, JoinHandle<Result<Staged>>),
    Verified(Room, Result<Staged>),
    Failed(Instant),
}

pub(super) struct Resizer {
    maps: Arc<Maps>,
    pub growth: Arc<Growth>,
    step: Step,
    tally: Tally,
    /// The size that the config maps should have.
    config: Capacity,
    /// See [`Demand::expected`].
    pub expected: [u32; 3],
    /// Since when no balancer has needed each table, and lastly the config maps.
    unused_since: [Option<Instant>; 4],
    /// Why the last resize failed.
    failure: Option<String>,
    /// Whether the last round had to do without room that its balancers need.
    is_short: bool,
    /// Until when rounds wait for the resize that is under way.
    deadline: Option<Instant>,
}

impl Resizer {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self {
            growth: Arc::new(Growth::new(Arc::clone(&maps))),
            step: Step::Idle,
            tally: Tally::default(),
            config: maps.capacity(),
            expected: [0; 3],
            unused_since: [None; 4],
            failure: None,
            is_short: false,
            deadline: None,
            maps,
        }
    }

    /// A table that can't grow is no problem of the node's, because a node with a problem gives up its addresses.
    pub fn problem(&self) -> Option<&String> {
        self.failure.as_ref().filter(|_| self.is_short)
    }

    /// Call this before each round. It waits only for what the round can't do without, and no longer than
    /// [`LONGEST_WAIT`] for one resize. It fails only if there are no programs at all. Returns whether it has waited.
    pub async fn make_room(
        &mut self,
        dataplane: &mut Dataplane,
        desired: &Desired,
        network: &Network,
    ) -> Result<bool> {
        let mut demand = self.tally.follow(&desired.balancers);
        demand.expected = std::mem::take(&mut self.expected);
        self.note_use(&demand, !desired.unconfigured.is_empty());
        if !dataplane.programs.are_loaded() {
            return self.load(dataplane, &demand, network).await.map(|()| true);
        }
        let mut has_waited = false;
        while !matches!(self.step, Step::Failed(_)) {
            match self.begin(&demand) {
                Ok(()) => self.advance(dataplane, network),
                Err(error) => self.fail(&error),
            }
            match self.step {
                Step::Failed(_) => break,
                _ if self.is_enough(&demand) => break,
                // A resize has just ended, which was in the way of the next.
                Step::Idle => {}
                _ => {
                    let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + LONGEST_WAIT);
                    if Instant::now() >= deadline {
                        break;
                    }
                    _ = tokio::time::timeout_at(deadline.into(), self.due()).await;
                    has_waited = true;
                }
            }
        }
        self.is_short = self.failure.is_some() && !self.is_enough(&demand);
        Ok(has_waited)
    }

    /// Takes up a resize that an earlier agent began. What needs more memory is left to [`Self::advance`], which may fail.
    pub fn resume(&self, dataplane: &mut Dataplane, network: &Network) -> Result<()> {
        if self.maps.spills.targets() != [None; 3] {
            self.growth.begun.notify_one();
        }
        dataplane.finish_switch(mtus(network))
    }

    /// Loads the first programs.
    async fn load(&mut self, dataplane: &mut Dataplane, demand: &Demand, network: &Network) -> Result<()> {
        let room = self.maps.bounds.wanted(self.maps.coming_room(), demand);
        let reload = dataplane.reload(room)?;
        let mut staged = Some(spawn_blocking(|| reload.prepare()).await??);
        self.config = room.config;
        while let Some(waiting) = staged {
            staged = self.switch(dataplane, waiting, network)?;
        }
        Ok(())
    }

    /// The config of a balancer that is `unconfigured` may come at any moment, so it may need any table.
    fn note_use(&mut self, demand: &Demand, is_any_unconfigured: bool) {
        let used = demand.tables.into_iter().chain([!demand.is_empty()]);
        for (since, is_used) in self.unused_since.iter_mut().zip(used) {
            *since = (!is_used && !is_any_unconfigured).then(|| since.unwrap_or_else(Instant::now));
        }
    }

    fn begin(&mut self, demand: &Demand) -> Result<()> {
        let room = Room { config: self.config, ..self.maps.coming_room() };
        let wanted = self.maps.bounds.wanted(room, demand);
        self.config = wanted.config;
        for (id, (from, to)) in TableId::ALL.into_iter().zip(room.tables.into_iter().zip(wanted.tables)) {
            if from != to {
                self.growth.begin(id, from, to)?;
            }
        }
        Ok(())
    }

    /// A spill table serves a balancer as well as its table, except that it learns no ids and is too small for a restore.
    fn is_enough(&self, demand: &Demand) -> bool {
        let (bounds, now, coming) = (&self.maps.bounds, self.maps.room(), self.maps.coming_room());
        let wanted = bounds.wanted(coming, demand);
        let has_table = |id: usize| {
            let must_be_done = demand.expected[id] > 0 || demand.learning[id] && now.tables[id] <= UNUSED;
            (if must_be_done { now } else { coming }).tables[id] >= wanted.tables[id]
        };
        // Ids that are handed out now might lie past the end of smaller config maps.
        let is_shrinking = match &self.step {
            Step::Verifying(room, _) | Step::Verified(room, _) => self.shrinks_to(room.config),
            Step::Idle | Step::Failed(_) => false,
        };
        (0..3).all(has_table) && bounds.can_plan(now.config, demand) && (!is_shrinking || demand.is_empty())
    }

    fn shrinks_to(&self, config: Capacity) -> bool {
        config.backends < self.maps.capacity().backends
    }

    /// Waits until [`Self::advance`] has something to do. Cancelling it loses nothing.
    pub async fn due(&mut self) {
        match &mut self.step {
            Step::Idle => self.growth.begun.notified().await,
            Step::Verifying(room, task) => {
                self.step = Step::Verified(*room, task.await.map_err(Into::into).flatten())
            }
            Step::Verified(..) => tokio::time::sleep(GATE_PAUSE).await,
            Step::Failed(at) => {
                tokio::time::sleep_until((*at + RETRY).into()).await;
                self.step = Step::Idle;
            }
        }
    }

    pub fn advance(&mut self, dataplane: &mut Dataplane, network: &Network) {
        if let Err(error) = self.try_to_advance(dataplane, network) {
            self.fail(&error);
        }
    }

    fn try_to_advance(&mut self, dataplane: &mut Dataplane, network: &Network) -> Result<()> {
        self.step = match std::mem::replace(&mut self.step, Step::Idle) {
            // A balancer has come meanwhile, and its ids might lie past the end.
            Step::Verified(room, staged)
                if self.shrinks_to(room.config) && !self.maps.groups()?.is_empty() =>
            {
                self.config = self.maps.capacity();
                staged?.discard()?;
                Step::Idle
            }
            Step::Verified(room, staged) => {
                let waiting = self.switch(dataplane, staged?, network)?;
                waiting.map_or(Step::Idle, |staged| Step::Verified(room, Ok(staged)))
            }
            step => step,
        };
        let is_due = self.maps.spills.targets() != [None; 3] || self.config != self.maps.capacity();
        if is_due && matches!(self.step, Step::Idle) {
            let room = Room { config: self.config, ..self.maps.coming_room() };
            let reload = dataplane.reload(room)?;
            self.deadline = None;
            self.step = Step::Verifying(room, spawn_blocking(|| reload.prepare()));
        }
        Ok(())
    }

    /// Gives `staged` back if the tables are busy.
    fn switch(
        &mut self,
        dataplane: &mut Dataplane,
        staged: Staged,
        network: &Network,
    ) -> Result<Option<Staged>> {
        let maps = Arc::clone(&self.maps);
        let try_close = |_| maps.gate.try_close().ok_or_else(|| std::thread::sleep(GATE_PAUSE)).ok();
        let Some(alone) = (0..GATE_TRIES).find_map(try_close) else { return Ok(Some(staged)) };
        let (before, started) = (self.maps.room(), Instant::now());
        dataplane.switch_to(staged, &alone, mtus(network))?;
        drop(alone);
        let room @ Room { tables: [ipv4, ipv6, reply_records], config } = self.maps.room();
        if room != before {
            info!(ipv4, ipv6, reply_records, backends = config.backends, took = ?started.elapsed(), "resized the maps");
        }
        self.failure = None;
        self.growth.changed.notify_one();
        heap::trim();
        Ok(None)
    }

    fn fail(&mut self, error: &anyhow::Error) {
        let failure = format!("can't resize the maps, and will try again: {error:#}");
        error!("{failure}");
        self.failure = Some(failure);
        // A verification that is under way goes on.
        if matches!(self.step, Step::Idle) {
            self.step = Step::Failed(Instant::now());
            // Balancers may come before the next try, so `give_back` must decide anew.
            if self.shrinks_to(self.config) {
                self.config = self.maps.capacity();
            }
        }
    }

    /// Starts to give back what has long been unused, if it is empty and no migration is to fill it.
    pub fn each_second(&mut self, dataplane: &Dataplane) {
        if matches!(self.step, Step::Idle) && dataplane.old_maps.is_empty() {
            self.give_back().unwrap_or_else(|error| error!("can't give back an unused map: {error:#}"));
        }
    }

    fn give_back(&mut self) -> Result<()> {
        let (maps, room, least) = (&self.maps, self.maps.room(), self.maps.bounds.least());
        let is_due = self.unused_since.each_mut().map(|since| {
            let is_due = since.is_some_and(|since| since.elapsed() >= KEPT_UNUSED);
            *since = if is_due { Some(Instant::now()) } else { *since };
            is_due
        });
        for id in TableId::ALL.into_iter().filter(|id| is_due[*id as usize]) {
            let (from, to) = (room.tables[id as usize], least.tables[id as usize]);
            if from != to && maps.table(id).is_empty()? {
                self.growth.begin(id, from, to)?;
            }
        }
        if is_due[3] && maps.groups()?.is_empty() {
            maps.own_clients.release()?;
            self.config = least.config;
            self.growth.begun.notify_one();
        }
        Ok(())
    }
}

fn mtus(network: &Network) -> impl Fn(u32) -> u32 {
    |ifindex| network.links.get(&ifindex).map_or(0, |link| link.mtu)
}
