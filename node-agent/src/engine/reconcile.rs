//! One round: plan, attach, write, prune, report. And what follows from it: sweeps and retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{debug, info, warn};
use ulb_core::desired::Desired;
use ulb_core::hooks;
use ulb_core::image::Write;
use ulb_core::network::Network;
use ulb_core::plan::{Capacity, HandOffDevice, Plan, Planner, Retired};

use ulb_core::programmed::Programmed;

use super::attach::Attacher;
use super::ids::CurrentIds;
use super::learned_ids::IdUpkeep;
use super::migration::Migration;
use super::redirects::Redirects;
use super::results::Results;
use super::settings::EngineSettings;
use super::snapshot::Snapshot;
use super::snat::PortUpkeep;
use super::sweep::{DeadIds, Sweeper};
use super::transfer::Transfers;
use super::upkeep::Upkeep;
use super::veths::Veths;
use crate::channel::Latest;
use crate::clock;
use crate::dataplane::{Dataplane, Merger, OldMaps};
use crate::netlink::Netlink;

/// The time between an id's retirement and its sweep.
/// A program that read the id just before has ended by then.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// Blocks while it adds associations.
pub type Fill = Box<dyn FnOnce() -> Result<()> + Send + Sync>;

pub struct Reconciler {
    settings: EngineSettings,
    pub dataplane: Dataplane,
    netlink: Netlink,
    attacher: Attacher,
    veths: Veths,
    redirects: Redirects,
    /// `None` after a failed write, when only the maps know what they hold.
    planner: Option<Planner>,
    /// The config maps' size when the planner was made.
    capacity: Capacity,
    /// Why the maps lack room.
    shortage: Option<String>,
    device: Option<HandOffDevice>,
    pub sweeper: Arc<Sweeper>,
    sweep: Option<JoinHandle<Result<Retired>>>,
    upkeep: Arc<Mutex<Upkeep>>,
    pub ports: PortUpkeep,
    learned_ids: IdUpkeep,
    pub merger: Arc<Merger>,
    pub ids: CurrentIds,
    pub fill: Option<Fill>,
    /// The tick stands still until the first plan, because only the plan says whether an address that the
    /// kernel has yielded to another host should be announced again.
    is_ticking: bool,
    /// When to try again after a failure, and how long the wait is.
    retry: Option<(Instant, Duration)>,
    results: Results,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

impl Reconciler {
    pub async fn new(settings: EngineSettings, dataplane: Dataplane, netlink: Netlink) -> Result<Self> {
        let sweeper = Arc::new(Sweeper::new(Arc::clone(&dataplane.maps)));
        let planner = planner_from_maps(&sweeper).await?;
        let ids = CurrentIds::default();
        ids.set(planner.groups());
        Ok(Self {
            attacher: Attacher::new(settings.xdp_mode),
            veths: Veths::default(),
            redirects: Redirects::new(planner.groups(), &dataplane.maps)?,
            ids,
            planner: Some(planner),
            capacity: dataplane.maps.capacity(),
            shortage: None,
            upkeep: Arc::new(Mutex::new(Upkeep::new(Arc::clone(&sweeper)))),
            ports: PortUpkeep::default(),
            learned_ids: IdUpkeep::new(Arc::clone(&sweeper)),
            merger: Arc::new(dataplane.merger()?),

            settings,
            dataplane,
            netlink,
            device: None,
            sweeper,
            sweep: None,
            fill: None,
            is_ticking: false,
            retry: None,
            results: Results::default(),
            snapshot: watch::Sender::default(),
        })
    }

    pub fn programmed(&self) -> Latest<Programmed> {
        self.results.programmed.subscribe()
    }

    pub fn snapshot(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshot.subscribe()
    }

    /// Returns whether a round is due.
    pub fn each_second(&mut self, tick: u32, now: Instant) -> bool {
        if self.is_ticking {
            self.dataplane.maps.host.set_tick(tick);
            self.ports.each_second(&self.dataplane.maps, &self.ids, now);
            self.learned_ids.each_second(&self.merger);
        }
        self.start_sweep();
        // It reads every group's counters, and no change should wait for that.
        if let Ok(mut upkeep) = Arc::clone(&self.upkeep).try_lock_owned() {
            let placed = self.snapshot.borrow().placed.clone();
            spawn_blocking(move || {
                if let Err(error) = upkeep.each_second(&placed, now) {
                    warn!("can't hold the balancers to their limits: {error:#}");
                }
            });
        }
        self.retry.is_some_and(|(at, _)| now >= at)
            || self.attacher.is_due(&self.dataplane)
            || self.redirects.is_due(now)
    }

    /// Call this after the maps may have been resized, with why that failed. Returns whether a round is due.
    pub fn follow_resize(&mut self, shortage: Option<&String>) -> bool {
        let capacity = self.dataplane.maps.capacity();
        if std::mem::replace(&mut self.capacity, capacity) != capacity {
            self.planner = None;
        }
        std::mem::replace(&mut self.shortage, shortage.cloned()) != self.shortage || self.planner.is_none()
    }

    pub async fn reconcile(&mut self, desired: &Desired, network: &Arc<Network>) {
        let started = Instant::now();
        let network = self.veths.add_to(network, desired);
        let network = &self.redirects.add_claims_to(network, desired, &self.dataplane.maps);
        self.attacher.cluster.clone_from(&desired.cluster);
        let (plan, result) = match self.write(desired, network).await {
            Ok((plan, host)) => (Some(plan), host),
            Err(error) => (None, Err(error)),
        };
        let problem = result.err().map(|error| format!("{error:#}")).or_else(|| self.shortage.clone());
        self.retry = problem.as_ref().map(|_| {
            let wait = self.retry.map_or(Duration::from_secs(1), |(_, last)| LONGEST_BACKOFF.min(last * 2));
            (started + wait, wait)
        });
        let writes = plan.as_ref().map_or(0, |plan| plan.writes.len());
        debug!(writes, took = ?started.elapsed(), "reconciled");
        let (placed, change) =
            (self.planner.as_ref().map(Planner::placed), (writes > 0).then(|| started.elapsed()));
        self.snapshot.send_modify(|last| {
            *last = Arc::new(last.next(placed, network, plan.as_ref(), change, problem.is_some()))
        });
        self.results.publish(desired, plan.as_ref(), &self.attacher, problem);
    }

    /// The outer error means that the maps are not as planned. The inner one is about hooks and devices.
    async fn write(&mut self, desired: &Desired, network: &Arc<Network>) -> Result<(Plan, Result<()>)> {
        if !self.is_ticking {
            resume(&self.sweeper).await?;
            self.is_ticking = true;
        }
        let mut planner = match self.planner.take() {
            Some(planner) => planner,
            None => self.recover().await?,
        };
        let device = self.ensure_device(network).await;
        let mut plan = planner.plan(desired, network, self.device);
        let uplinks =
            hooks::uplinks(&self.settings.interfaces, &plan.needs, desired.cluster.as_deref(), network);
        if desired.has_pods() {
            plan.needs.add_client_pods(network, &uplinks.ifindexes);
        }
        let device_index = self.device.map(|device| device.ifindex);
        if !plan.writes.is_empty() {
            self.ids.set(planner.groups());
        }
        let bound = self.redirects.bind(planner.groups(), &self.dataplane.maps);
        let attach = |this: &mut Self| {
            this.attacher.attach(&mut this.dataplane, network, &uplinks.ifindexes, &plan, device_index)
        };
        let attached = if self.fill.is_some() {
            self.carry_out(&plan).await?;
            self.fill_tables().await?;
            attach(self)
        } else if self.dataplane.old_maps.is_empty() {
            let attached = attach(self);
            self.carry_out(&plan).await?;
            attached
        } else {
            self.carry_out(&plan).await?;
            self.migrate(attach)?
        };
        let (new_ids, sweeper) = (planner.take_renumbered(), Arc::clone(&self.sweeper));
        if !new_ids.is_empty() {
            spawn_blocking(move || sweeper.renumber_reply_records(&new_ids)).await??;
        }
        self.planner = Some(planner);

        let bound = bound.and(self.redirects.remove_unused(&self.dataplane.maps));
        let pruned = self.attacher.prune(&mut self.dataplane);
        let neighbours = self.netlink.keep_neighbours(&plan.needs.neighbours).await;
        let chosen = uplinks.problem.map_or(Ok(()), |problem| Err(anyhow!(problem)));
        Ok((plan, chosen.and(device).and(attached).and(bound).and(pruned).and(neighbours)))
    }

    async fn carry_out(&mut self, plan: &Plan) -> Result<()> {
        if plan.transfers.is_empty() {
            return self.apply(&plan.writes);
        }
        let (sweeper, merger) = (Arc::clone(&self.sweeper), Arc::clone(&self.merger));
        let (transfers, writes) =
            (Transfers { all: plan.transfers.clone(), sweeper, merger }, plan.writes.clone());
        spawn_blocking(move || transfers.write(&writes)).await?
    }

    async fn fill_tables(&mut self) -> Result<()> {
        let Some(fill) = self.fill.take() else { return Ok(()) };
        spawn_blocking(fill).await??;
        self.upkeep.lock().await.restart_idle_timeouts(clock::tick());
        Ok(())
    }

    fn apply(&self, writes: &[Write]) -> Result<()> {
        writes.iter().try_for_each(|write| self.dataplane.maps.write(write))
    }

    /// Fills the new maps from the old ones, switches over by `attach`, and removes the old ones.
    fn migrate(&mut self, attach: impl FnOnce(&mut Self) -> Result<()>) -> Result<Result<()>> {
        let (mut old_maps, merger) = (std::mem::take(&mut self.dataplane.old_maps), Arc::clone(&self.merger));
        let (id_map, host) = (self.ids.get(), &self.dataplane.maps.host);
        // The new XDP program must know its interface from its first packet on.
        host.set_uplinks(&old_maps.iter().rev().flat_map(|old| old.host.uplinks()).collect());
        let (now, snat) = (host.tick(), self.dataplane.maps.snat.tables());
        let begun = old_maps
            .iter_mut()
            .map(|old| Migration::begin(old, Arc::clone(&id_map), (&merger, snat.as_deref()), now));
        let switched = begun.collect::<Result<Vec<_>>>().and_then(|migrations| {
            let attached = attach(self);
            migrations.into_iter().try_for_each(Migration::finish).map(|()| attached)
        });
        if matches!(switched, Ok(Ok(()))) {
            old_maps.into_iter().try_for_each(OldMaps::remove)?;
            info!("moved to new maps, with all associations");
        } else {
            self.dataplane.old_maps = old_maps;
        }
        switched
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
        // The sweep's ids belong to the old planner, and the new one may hand them out at once.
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
                spawn_blocking(move || sweeper.remove_dead(&DeadIds::retired(&retired)).map(|()| retired))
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
        // A balancer may have been refused for lack of ids.
        self.results
            .programmed
            .borrow()
            .iter()
            .flat_map(|last| last.balancers.values())
            .any(|last| last.result.is_err())
    }
}

/// Starts the tick again, which stood still while no agent ran.
async fn resume(sweeper: &Arc<Sweeper>) -> Result<()> {
    let (sweeper, then, now) = (Arc::clone(sweeper), sweeper.maps.host.tick(), clock::tick());
    sweeper.maps.host.set_tick(now);
    if then == 0 { Ok(()) } else { spawn_blocking(move || sweeper.advance_ages(then, now)).await? }
}

/// A planner takes each id that the maps lack to be free, so entries that still name one are removed first.
async fn planner_from_maps(sweeper: &Arc<Sweeper>) -> Result<Planner> {
    let sweeper = Arc::clone(sweeper);
    let read = move || {
        let image = sweeper.maps.image()?;
        sweeper.remove_dead(&DeadIds::absent_from(&image))?;
        Ok(Planner::new(image, sweeper.maps.capacity()))
    };
    spawn_blocking(read).await?
}
