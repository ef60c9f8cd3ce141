//! Counts each backend's associations when that is due. From the counts it writes the loads for
//! `LeastAssociations`, starts `affinity.rebalance`, and publishes the skew.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;
use ulb_core::desired::Algorithm;
use ulb_core::level::loads::{self, Patience, Pickers};
use ulb_core::level::{Census, FairShares, NOISE};
use ulb_core::plan::{Family, Placed, PlacedBalancers, PlacedGroup};
use ulb_layout::loads::LoadKey;
use ulb_layout::{Address, GroupId, Scheduler};

use super::{Rebalancer, census, is_first_home};
use crate::dataplane::Maps;
use crate::engine::Snapshot;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A pause lasts so many times as long as the count before it, which bounds their share of a CPU.
const PAUSE_FACTOR: u32 = 50;
/// How often a group is counted if only its skew needs that.
const SKEW_PERIOD: Duration = Duration::from_secs(60);
/// Pods start one after another, and a client should not be moved for each.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// Changes whenever some backend's count may have.
#[derive(Clone, Copy, Default, PartialEq)]
struct Activity {
    made: u64,
    held: u64,
    turns: u64,
    /// How often the agent has given clients other backends, which the programs' tally does not show.
    replacements: u64,
}

pub struct Surveyor {
    rebalancer: Rebalancer,
    maps: Arc<Maps>,
    skews: watch::Sender<BTreeMap<GroupId, f64>>,
    levelled: Levelled,
    /// Only for the groups that use `LeastAssociations` or `affinity.rebalance`.
    followed: BTreeMap<GroupId, Followed>,
    /// The keys in `LOADS`. `None` until they have been read.
    written: Option<BTreeSet<LoadKey>>,
    pause_ends: Instant,
    skews_due: Instant,
}

struct Followed {
    /// What `shares` and `scheduler` were made from.
    placed: Arc<Placed>,
    shares: FairShares,
    shares_since: Instant,
    scheduler: Scheduler,
    loads: Option<WrittenLoads>,
    /// As of the last look at whether clients should move.
    judged: Option<Activity>,
}

struct WrittenLoads {
    /// They are wrong, and not just old, once this has changed.
    basis: (Scheduler, Pickers),
    activity: Activity,
    patience: Patience,
    keys: Vec<LoadKey>,
}

/// What a count is to do for a group.
#[derive(Default)]
struct Task {
    /// Before the count.
    activity: Activity,
    write_loads: Option<Pickers>,
    /// Whether the loads can't wait.
    is_urgent: bool,
    judge: bool,
    measure_skew: bool,
}

type Tasks = Vec<(Arc<Placed>, usize, Task)>;

/// The balancers that need counts all the time. Most don't, and a change should not cost a look at each of those.
#[derive(Default)]
struct Levelled {
    balancers: PlacedBalancers,
    /// What they were found in.
    all: PlacedBalancers,
}

impl Levelled {
    fn among(&mut self, all: &PlacedBalancers) -> PlacedBalancers {
        for change in all.changes_since(&self.all) {
            match change.new.filter(|placed| is_levelled(placed)) {
                Some(placed) => self.balancers.insert(change.key.clone(), Arc::clone(placed)),
                None => self.balancers.remove(change.key),
            };
        }
        self.all = all.clone();
        self.balancers.clone()
    }
}

fn is_levelled(placed: &Placed) -> bool {
    placed.balancer.algorithm == Algorithm::LeastAssociations || placed.balancer.rebalance_rate.is_some()
}

impl Surveyor {
    pub fn new(rebalancer: Rebalancer, skews: watch::Sender<BTreeMap<GroupId, f64>>) -> Self {
        let (maps, now) = (Arc::clone(&rebalancer.replica.inspector.maps), Instant::now());
        let (followed, skews_due) = (BTreeMap::new(), now + SKEW_PERIOD);
        Self {
            rebalancer,
            maps,
            skews,
            levelled: Levelled::default(),
            followed,
            written: None,
            pause_ends: now,
            skews_due,
        }
    }

    pub async fn run(mut self) -> Result<Infallible> {
        let mut snapshots = self.rebalancer.replica.inspector.snapshot.clone();
        // Until the first plan, an earlier agent's loads must stay.
        snapshots.wait_for(|snapshot| !snapshot.placed.is_empty()).await?;
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let result = match self.tasks(&snapshot, Instant::now()) {
                Ok(tasks) if tasks.is_empty() => Ok(()),
                Ok(tasks) => {
                    let result;
                    (result, self) = spawn_blocking(move || (self.count(&tasks), self)).await?;
                    result
                }
                Err(error) => Err(error),
            };
            drop(snapshot);
            if let Err(error) = result.and_then(|()| self.remove_outdated_loads()) {
                warn!("can't count the backends' associations, and will try again: {error:#}");
                self.written = None;
            }
            timeout(SHORTEST_PAUSE, snapshots.changed()).await.unwrap_or(Ok(()))?;
        }
    }

    fn tasks(&mut self, snapshot: &Snapshot, now: Instant) -> Result<Tasks> {
        let are_skews_due = now >= self.skews_due;
        let (mut before, mut tasks) = (std::mem::take(&mut self.followed), Tasks::new());
        let levelled = self.levelled.among(&snapshot.placed);
        let due = if are_skews_due { &snapshot.placed } else { &levelled };
        for placed in due.values().filter(|placed| placed.makes_associations()) {
            let is_followed = is_levelled(placed);
            for (index, group) in placed.groups.iter().enumerate() {
                let mut task = Task::default();
                if is_followed {
                    let followed = Followed::after(before.remove(&group.id), placed, group, now);
                    task = self.task_for(&followed, group.id, now)?;
                    self.followed.insert(group.id, followed);
                }
                task.measure_skew = are_skews_due
                    && group.backends.len() > 1
                    && self.maps.associations(group.id)? >= NOISE.into()
                    && is_first_home(&self.maps, placed)?;
                if task.write_loads.is_some() || task.judge || task.measure_skew {
                    tasks.push((Arc::clone(placed), index, task));
                }
            }
        }
        if are_skews_due {
            self.skews_due = now + SKEW_PERIOD;
            let counted =
                BTreeSet::from_iter(tasks.iter().map(|(placed, index, _)| placed.groups[*index].id));
            self.skews.send_modify(|skews| skews.retain(|group, _| counted.contains(group)));
        }
        Ok(tasks)
    }

    fn task_for(&self, followed: &Followed, group: GroupId, now: Instant) -> Result<Task> {
        let (balancer, activity) = (&followed.placed.balancer, self.activity(group)?);
        let (mut task, is_rested) = (Task { activity, ..Task::default() }, now >= self.pause_ends);
        if balancer.algorithm == Algorithm::LeastAssociations {
            let pickers = self.pickers(group)?;
            let current = followed.loads.as_ref().filter(|it| it.basis == (followed.scheduler, pickers));
            task.is_urgent = current.is_none_or(|it| it.activity.replacements != activity.replacements);
            task.write_loads =
                current.is_none_or(|it| is_rested && it.activity != activity).then_some(pickers);
        }
        task.judge = balancer.rebalance_rate.is_some()
            && is_rested
            && now >= followed.shares_since + SETTLING_TIME
            && followed.judged != Some(activity)
            && is_first_home(&self.maps, &followed.placed)?;
        Ok(task)
    }

    fn activity(&self, group: GroupId) -> Result<Activity> {
        Ok(Activity {
            made: self.maps.group_counters(group)?.made,
            held: self.maps.associations(group)?,
            turns: self.maps.turns.get(&group.into())?.unwrap_or(0),
            replacements: self.rebalancer.replica.sweeper.replacements.of(group),
        })
    }

    fn pickers(&self, group: GroupId) -> Result<Pickers> {
        let set = self.maps.homes.get(&group)?.unwrap_or_default();
        let homes = || set.nodes.iter().zip(set.seeds).filter(|(_, seed)| *seed != 0);
        let own = homes().find(|(node, _)| **node == Address::default());
        Ok(Pickers { homes: homes().count().max(1) as u32, seed: own.map_or(0, |(_, seed)| seed) })
    }

    fn count(&mut self, tasks: &Tasks) -> Result<()> {
        let started = Instant::now();
        for family in Family::BOTH {
            let all = tasks.iter().map(|(placed, index, task)| (placed, &placed.groups[*index], task));
            let tasks: Vec<_> = all.filter(|(_, group, _)| group.family == family).collect();
            // A node that has no copies needs no walk.
            let held =
                tasks.iter().map(|(_, group, _)| self.maps.associations(group.id)).sum::<Result<u64>>()?;
            let census = census(&self.maps, (held > 0).then_some(family))?;
            tasks
                .into_iter()
                .try_for_each(|(placed, group, task)| self.finish(placed, group, task, &census))?;
        }
        self.pause_ends = started + (started.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        Ok(())
    }

    fn finish(
        &mut self,
        placed: &Arc<Placed>,
        group: &PlacedGroup,
        task: &Task,
        census: &Census,
    ) -> Result<()> {
        let (shares, now) = (FairShares::of(placed, group), Instant::now());
        let skew = if is_first_home(&self.maps, placed)? { shares.skew(census) } else { 1.0 };
        self.skews.send_modify(|skews| _ = skews.insert(group.id, skew));
        let was_quiet = self.activity(group.id)? == task.activity;
        let Some(followed) = self.followed.get_mut(&group.id) else { return Ok(()) };
        let mut is_accepted = || followed.loads.as_mut().is_none_or(|it| it.patience.accepts(was_quiet, now));
        if let Some(pickers) = task.write_loads.filter(|_| task.is_urgent || is_accepted()) {
            let mut keys = Vec::new();
            for (number, part) in (0..).zip(loads::parts(&placed.shares(group), census, pickers)) {
                let key = LoadKey::new(group.id, followed.scheduler, number);
                self.maps.loads.put(&key, &part)?;
                keys.push(key);
            }
            self.written.iter_mut().for_each(|written| written.extend(&keys));
            let (basis, patience) = ((followed.scheduler, pickers), Patience::default());
            followed.loads = Some(WrittenLoads { basis, activity: task.activity, patience, keys });
        }
        if task.judge && (!shares.is_uneven(census) || start_moving(&self.rebalancer, placed)?) {
            followed.judged = Some(task.activity);
        }
        Ok(())
    }

    fn remove_outdated_loads(&mut self) -> Result<()> {
        let written =
            self.written.take().map_or_else(|| self.maps.loads.keys().map(BTreeSet::from_iter), Ok)?;
        let wanted = BTreeSet::from_iter(
            self.followed.values().flat_map(|it| &it.loads).flat_map(|it| it.keys.clone()),
        );
        written.difference(&wanted).try_for_each(|key| self.maps.loads.set(key, None))?;
        self.written = Some(wanted);
        Ok(())
    }
}

impl Followed {
    fn after(before: Option<Self>, placed: &Arc<Placed>, group: &PlacedGroup, now: Instant) -> Self {
        let before = match before {
            Some(before) if Arc::ptr_eq(&before.placed, placed) => return before,
            before => before,
        };
        let shares = FairShares::of(placed, group);
        let shares_since = before.as_ref().filter(|it| it.shares == shares).map_or(now, |it| it.shares_since);
        let loads = before
            .and_then(|it| it.loads)
            .filter(|_| placed.balancer.algorithm == Algorithm::LeastAssociations);
        let scheduler = loads::scheduler(&placed.shares(group));
        Self { placed: Arc::clone(placed), shares, shares_since, scheduler, loads, judged: None }
    }
}

/// Returns false if the balancer's clients are being moved already. A run ends if the rate or the backends change, and
/// the next starts once those have settled.
fn start_moving(rebalancer: &Rebalancer, placed: &Arc<Placed>) -> Result<bool> {
    let Some((rate, claim)) = placed.balancer.rebalance_rate.zip(rebalancer.claim(&placed.balancer.uid))
    else {
        return Ok(false);
    };
    let (rebalancer, placed) = (rebalancer.clone(), Arc::clone(placed));
    std::thread::Builder::new().name("rebalance".into()).spawn(move || {
        let run =
            |targets| claim.run((&placed, targets), rate, |now| now.balancer.rebalance_rate == Some(rate));
        if let Err(error) = rebalancer.targets(&placed).and_then(run) {
            warn!("can't move clients to level the backends: {error:#}");
        }
    })?;
    Ok(true)
}
