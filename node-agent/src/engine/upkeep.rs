//! Holding groups to their shares, caps and idle timeouts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;
use ulb_core::plan::{Family, Placed, PlacedBalancers};
use ulb_core::upkeep::{self, Excess, Leaps, Periods, TableUsage};
use ulb_layout::GroupId;

use super::entry::TableEntry;
use super::sweep::Sweeper;

pub struct Upkeep {
    sweeper: Arc<Sweeper>,
    sweep: Option<JoinHandle<()>>,
    looked_for_idle: Instant,
    /// No client counts as idle since before this tick.
    idle_since: u32,
    /// Only replicated groups have an entry.
    periods: BTreeMap<GroupId, Periods>,
    leaps: Leaps,
}

/// What a sweep is to do, by group.
#[derive(Default)]
struct SweepTasks {
    now: u32,
    timeouts: BTreeMap<GroupId, Duration>,
    periods: BTreeMap<GroupId, Periods>,
    leaps: Leaps,
    /// Whether any group with a timeout has associations. A backend's node may have only reply records.
    has_associations: bool,
    exceeded_caps: BTreeMap<GroupId, u32>,
}

impl Upkeep {
    pub fn new(sweeper: Arc<Sweeper>) -> Self {
        Self {
            sweeper,
            sweep: None,
            looked_for_idle: Instant::now(),
            idle_since: 0,
            periods: BTreeMap::new(),
            leaps: Leaps::default(),
        }
    }

    /// For restored clients, which may have been sending while the host was down.
    pub fn restart_idle_timeouts(&mut self, tick: u32) {
        self.idle_since = tick;
    }

    pub fn each_second(&mut self, placed: &PlacedBalancers, now: Instant) -> Result<()> {
        self.leaps.follow(self.sweeper.maps.host.tick());
        let mut tasks = self.survey(placed)?;
        self.periods.clone_from(&tasks.periods);
        if self.sweep.as_ref().is_some_and(|sweep| !sweep.is_finished()) {
            return Ok(());
        }
        match tasks.timeouts.values().min().copied().map(upkeep::sweep_period) {
            Some(period) if now >= self.looked_for_idle + period => self.looked_for_idle = now,
            _ => tasks.timeouts.clear(),
        }
        if !tasks.timeouts.is_empty() || !tasks.exceeded_caps.is_empty() {
            (tasks.leaps, tasks.now) = (self.leaps.clone(), self.sweeper.maps.host.tick());
            let sweeper = Arc::clone(&self.sweeper);
            self.sweep = Some(spawn_blocking(move || {
                tasks
                    .run(&sweeper)
                    .unwrap_or_else(|error| warn!("a sweep failed, and will be tried again: {error:#}"));
            }));
        }
        Ok(())
    }

    /// Also tells the programs which groups are within their share.
    fn survey(&self, placed: &PlacedBalancers) -> Result<SweepTasks> {
        let (maps, mut tasks, mut shielded) = (&self.sweeper.maps, SweepTasks::default(), Vec::new());
        // The shares are of a table's full size, since it grows before it evicts.
        for (family, capacity) in Family::BOTH.into_iter().zip(maps.bounds.most.tables) {
            let (mut ids, mut usages) = (Vec::new(), Vec::new());
            for placed @ Placed { balancer, groups, .. } in placed.values().map(Arc::as_ref) {
                let Some(id) = groups.iter().find(|group| group.family == family).map(|group| group.id)
                else {
                    continue;
                };
                let (limit, associations) = (balancer.limits.associations, maps.associations(id)?);
                let longest_idle = maps.host.tick().saturating_sub(self.idle_since);
                let timeout = balancer.idle_timeout.filter(|timeout| timeout.as_secs() < longest_idle.into());
                tasks.timeouts.extend(timeout.map(|timeout| (id, timeout)));
                tasks.has_associations |= balancer.idle_timeout.is_some() && associations > 0;
                // A single host has no VNIs.
                if balancer.vni != 0 {
                    let before = self.periods.get(&id).copied().unwrap_or_default();
                    tasks.periods.insert(id, before.follow(balancer.period_shift(), maps.host.tick()));
                }
                tasks
                    .exceeded_caps
                    .extend(limit.filter(|cap| associations > u64::from(*cap)).map(|cap| (id, cap)));
                ids.push(id);
                usages.push(TableUsage {
                    limit,
                    associations,
                    makes_associations: placed.makes_associations(),
                });
            }
            let within = upkeep::within_share(capacity, &usages);
            shielded.extend(ids.into_iter().zip(within));
        }
        maps.host.set_shielded(shielded);
        Ok(tasks)
    }
}

impl SweepTasks {
    fn run(&self, sweeper: &Sweeper) -> Result<()> {
        if !self.timeouts.is_empty() {
            self.expire(sweeper)?;
        }
        if self.exceeded_caps.is_empty() {
            return Ok(());
        }
        let mut worths: BTreeMap<_, _> =
            self.exceeded_caps.keys().map(|group| (*group, Vec::new())).collect();
        sweeper.maps.walk_associations(|key, value| {
            worths.entry(key.group()).and_modify(|worths| worths.push(value.worth()));
            Ok(())
        })?;
        let excess = |(group, worths)| Some((group, Excess::of(worths, self.exceeded_caps[&group])?));
        let mut excesses: BTreeMap<_, _> = worths.into_iter().filter_map(excess).collect();
        sweeper.trim(|entry| excesses.get_mut(&entry.group).is_some_and(|excess| excess.takes(entry.value)))
    }

    /// A reply record ages as its association does, so the backend's node need not be told of an expiry.
    fn expire(&self, sweeper: &Sweeper) -> Result<()> {
        let is_idle = |entry: &TableEntry| {
            self.timeouts.get(&entry.group).is_some_and(|timeout| {
                let periods = self.periods.get(&entry.group).copied().unwrap_or_default();
                let latest = periods.at_latest(&entry.key(), self.leaps.at_latest(entry.value));
                upkeep::is_idle(latest, *timeout, self.now)
            })
        };
        if self.has_associations {
            sweeper.remove_associations(is_idle, |_| {})?;
        }
        sweeper.remove_peer_records(is_idle)?;
        sweeper.revoke_reply_records(is_idle)
    }
}
