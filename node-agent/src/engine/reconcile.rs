//! One round: plan, attach, write, prune, report. And what follows from it: sweeps and retries.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{debug, error, info, warn};
use ulb_core::desired::Desired;
use ulb_core::hooks;
use ulb_core::image::Write;
use ulb_core::network::Network;
use ulb_core::plan::{HandOffDevice, Plan, Planner, Retired};
use ulb_core::programmed::{Outcome, Programmed};

use super::attach::Attacher;
use super::sweep::{Dead, Sweeper};
use super::{Inspector, Settings, Snapshot};
use crate::dataplane::Dataplane;
use crate::netlink::Netlink;

/// Between an id's retirement and its sweep. A program that read the id just before has ended by then.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub struct Reconciler {
    settings: Settings,
    dataplane: Dataplane,
    netlink: Netlink,
    attacher: Attacher,
    /// `None` after a failed write, when only the maps know what they hold.
    planner: Option<Planner>,
    device: Option<HandOffDevice>,
    sweeper: Arc<Sweeper>,
    sweep: Option<JoinHandle<Result<Retired>>>,
    /// When to try again after a failure, and how long the wait is.
    retry: Option<(Instant, Duration)>,
    programmed: watch::Sender<Option<Arc<Programmed>>>,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

impl Reconciler {
    pub async fn new(settings: Settings, dataplane: Dataplane, netlink: Netlink) -> Result<Self> {
        let sweeper = Arc::new(Sweeper::new(Arc::clone(&dataplane.maps)));
        Ok(Self {
            attacher: Attacher::new(settings.xdp_mode),
            planner: Some(planner_from_maps(&sweeper).await?),
            settings,
            dataplane,
            netlink,
            device: None,
            sweeper,
            sweep: None,
            retry: None,
            programmed: watch::Sender::new(None),
            snapshot: watch::Sender::default(),
        })
    }

    pub fn programmed(&self) -> watch::Receiver<Option<Arc<Programmed>>> {
        self.programmed.subscribe()
    }

    pub fn inspector(&self) -> Inspector {
        Inspector { sweeper: Arc::clone(&self.sweeper), snapshot: self.snapshot.subscribe() }
    }

    /// Returns whether a round is due.
    pub fn each_second(&mut self, tick: u32, now: Instant) -> bool {
        self.dataplane.maps.host.set_tick(tick);
        self.start_sweep();
        match self.retry {
            Some((at, _)) => now >= at,
            None => self.attacher.has_lost_a_hook(&self.dataplane),
        }
    }

    pub async fn reconcile(&mut self, desired: &Desired, network: &Arc<Network>) {
        let started = Instant::now();
        let (plan, result) = match self.write(desired, network).await {
            Ok((plan, host)) => (Some(plan), host),
            Err(error) => (None, Err(error)),
        };
        let problem = result.err().map(|error| format!("{error:#}"));
        self.retry = problem.as_ref().map(|_| {
            let wait = self.retry.map_or(Duration::from_secs(1), |(_, last)| LONGEST_BACKOFF.min(last * 2));
            (started + wait, wait)
        });
        let writes = plan.as_ref().map_or(0, |plan| plan.writes.len());
        debug!(writes, took = ?started.elapsed(), "reconciled");
        self.take_snapshot(network, (writes > 0).then(|| started.elapsed()), problem.is_some());
        self.report(desired, plan.as_ref(), problem);
    }

    /// The outer error means that the maps are not as planned. The inner one is about hooks and devices.
    async fn write(&mut self, desired: &Desired, network: &Arc<Network>) -> Result<(Plan, Result<()>)> {
        let mut planner = match self.planner.take() {
            Some(planner) => planner,
            None => self.recover().await?,
        };
        let device = self.ensure_device(network).await;
        let plan = planner.plan(desired, network, self.device);
        let uplinks =
            hooks::uplinks(&self.settings.interfaces, &plan.needs, desired.cluster.as_deref(), network);
        let device_index = self.device.map(|device| device.ifindex);
        let attached =
            self.attacher.attach(&mut self.dataplane, network, &uplinks.ifindexes, &plan.needs, device_index);
        self.apply(&plan.writes)?;
        self.planner = Some(planner);

        let pruned = self.attacher.prune(&mut self.dataplane);
        let neighbours = self.netlink.keep_neighbours(&plan.needs.neighbours).await;
        let chosen = uplinks.problem.map_or(Ok(()), |problem| Err(anyhow!(problem)));
        Ok((plan, chosen.and(device).and(attached).and(pruned).and(neighbours)))
    }

    fn apply(&self, writes: &[Write]) -> Result<()> {
        writes.iter().try_for_each(|write| {
            if let Write::ResetPoolCounters(pool) = write {
                self.sweeper.reset(*pool);
            }
            self.dataplane.maps.write(write)
        })
    }

    async fn ensure_device(&mut self, network: &Network) -> Result<()> {
        let Some(port) = self.settings.hand_off_port else { return Ok(()) };
        if self.device.is_none_or(|device| !network.links.get(&device.ifindex).is_some_and(|link| link.up)) {
            self.device =
                Some(HandOffDevice { ifindex: self.netlink.ensure_hand_off_device(port).await?, port });
        }
        Ok(())
    }

    async fn recover(&mut self) -> Result<Planner> {
        // Its ids belong to the old planner, and the new one may hand them out at once.
        if let Some(sweep) = self.sweep.take() {
            let _ = sweep.await;
        }
        planner_from_maps(&self.sweeper).await
    }

    fn start_sweep(&mut self) {
        let Some(planner) = self.planner.as_mut().filter(|_| self.sweep.is_none()) else { return };
        let (retired, sweeper) = (planner.take_retired(), Arc::clone(&self.sweeper));
        if !retired.is_empty() {
            self.sweep = Some(tokio::spawn(async move {
                tokio::time::sleep(GRACE).await;
                spawn_blocking(move || sweeper.remove_dead(&Dead::retired(&retired)).map(|()| retired))
                    .await?
            }));
        }
    }

    /// Waits for the running sweep, and frees its ids. Returns whether a round is due.
    pub async fn swept(&mut self) -> bool {
        let Some(sweep) = &mut self.sweep else { return std::future::pending().await };
        let swept = sweep.await.map_err(Into::into).flatten();
        self.sweep = None;
        let released = swept.and_then(|ids| {
            let writes = self.planner.as_mut().map(|planner| planner.release(&ids));
            self.apply(&writes.unwrap_or_default())
        });
        if let Err(error) = released {
            warn!("a sweep failed, and will be tried again: {error:#}");
            self.planner = None;
            return true;
        }
        // A balancer may have been refused for want of ids.
        self.programmed
            .borrow()
            .iter()
            .flat_map(|last| last.balancers.values())
            .any(|last| last.result.is_err())
    }

    fn take_snapshot(&self, network: &Arc<Network>, change: Option<Duration>, failed: bool) {
        self.snapshot.send_modify(|last| {
            *last = Arc::new(Snapshot {
                placed: self.planner.as_ref().map_or(&last.placed, Planner::placed).clone(),
                network: Arc::clone(network),
                last_change: change.unwrap_or(last.last_change),
                changes: last.changes + u64::from(change.is_some()),
                failures: last.failures + u64::from(failed),
            });
        });
    }

    /// With no `plan`, the writes failed, and each balancer is at best as it was.
    fn report(&self, desired: &Desired, plan: Option<&Plan>, problem: Option<String>) {
        let last = self.programmed.borrow().clone();
        let known = last.as_deref().cloned().unwrap_or_default();
        let now = Programmed {
            uplinks: self.attacher.uplinks(),
            balancers: plan.map_or_else(|| known.balancers.clone(), |plan| outcomes(desired, plan, &known)),
            unresolved: plan.map_or(known.unresolved, |plan| plan.needs.unresolved),
            keys: plan.map_or(known.keys, |_| desired.cluster.as_ref().map(|cluster| cluster.keys)),
            problem,
        };
        if last.as_deref() != Some(&now) {
            log_changes(desired, &known, &now);
            self.programmed.send_replace(Some(Arc::new(now)));
        }
    }
}

/// A planner takes each id that the maps lack to be free, so what still names one goes first.
async fn planner_from_maps(sweeper: &Arc<Sweeper>) -> Result<Planner> {
    let sweeper = Arc::clone(sweeper);
    let read = move || {
        let image = sweeper.maps.image()?;
        sweeper.remove_dead(&Dead::absent_from(&image))?;
        sweeper.recount(image.pools.keys().copied())?;
        Ok(Planner::new(image, sweeper.maps.capacity()))
    };
    spawn_blocking(read).await?
}

fn outcomes(desired: &Desired, plan: &Plan, last: &Programmed) -> BTreeMap<String, Outcome> {
    let frozen = last.balancers.iter().filter(|(uid, _)| desired.frozen.contains(*uid));
    let planned = desired.balancers.iter().map(|(uid, balancer)| {
        let result =
            plan.refused.get(uid).map_or_else(|| Ok(balancer.revision.clone()), |why| Err(why.to_string()));
        (uid.clone(), Outcome { vni: balancer.vni, result })
    });
    frozen.map(|(uid, outcome)| (uid.clone(), outcome.clone())).chain(planned).collect()
}

fn log_changes(desired: &Desired, last: &Programmed, now: &Programmed) {
    match &now.problem {
        _ if now.problem == last.problem => {}
        Some(problem) => error!("{problem}"),
        None => info!("the data plane is in order again"),
    }
    for (uid, balancer) in &desired.balancers {
        let (namespace, name) = (&balancer.namespace, &balancer.name);
        match now.balancers.get(uid).filter(|now| last.balancers.get(uid) != Some(now)).map(|now| &now.result)
        {
            Some(Ok(revision)) => info!(namespace, name, revision, "programmed a balancer"),
            Some(Err(why)) => error!(namespace, name, "can't program a balancer: {why}"),
            None => {}
        }
    }
}
