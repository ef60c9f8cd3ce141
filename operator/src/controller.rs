//! The leader's loop: take in what changed, and write what that calls for.
//!
//! There is one loop, not one for each balancer, because conflicts and VNIs are settled among all
//! of them. Changes that arrive during a pass share the next one.

use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use kube::api::DeleteParams;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};
use ulb_crds::{UdpBalancerStatus, report};

use crate::decide::cleanup::{self, Step};
use crate::decide::fleet::Fleet;
use crate::decide::keys::{Keys, Rotation};
use crate::decide::plan::Plan;
use crate::decide::status::Statuses;
use crate::decide::{Fault, config_files, daemon_set, events};
use crate::http::Readiness;
use crate::settings::{AGENT, Settings};
use crate::watch::Watches;
use crate::world::{Balancer, Cached, DaemonSetMark, Delta, Key, Stale, Update, World};
use crate::writer::{PARALLEL, Unwritten, Writer};

/// Lets a burst of changes share a pass.
const GATHER: Duration = Duration::from_millis(10);
/// A pod's two families arrive in two slices, and the gap between them is no fault to report.
const GATHER_ENDPOINTS: Duration = Duration::from_millis(250);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Cleaning a node has a step that only time brings on.
const CLEANUP_TICK: Duration = Duration::from_secs(10);
/// So that new config never waits behind thousands of statuses.
const STATUSES_A_PASS: usize = 128;

type Written = Result<Update, Unwritten>;

pub struct Controller<'a> {
    settings: &'a Settings,
    writer: &'a Writer,
    world: World,
    stale: Stale,
    fleet: Fleet,
    plan: Option<Plan>,
    keys: Option<Keys>,
    /// The DaemonSet as our last write left it.
    daemon_set: Option<DaemonSetMark>,
    /// When to look at everything again, because a write failed.
    retry_at: Option<Instant>,
    retry_delay: Duration,
    /// When the next wait under `holdFor` ends.
    hold_ends_at: Option<Instant>,
}

impl<'a> Controller<'a> {
    pub fn new(settings: &'a Settings, writer: &'a Writer) -> Self {
        Self {
            settings,
            writer,
            world: World::default(),
            stale: Stale::default(),
            fleet: Fleet::default(),
            plan: None,
            keys: None,
            daemon_set: None,
            retry_at: None,
            retry_delay: FIRST_RETRY,
            hold_ends_at: None,
        }
    }

    pub async fn run(mut self, readiness: &Readiness) {
        let mut watches = Watches::of_everything(self.writer);
        self.stale.mark_everything();
        let mut cleanup_tick = tokio::time::interval(CLEANUP_TICK);
        loop {
            let awaited = self.world.awaited();
            let owner = self.world.owner.only().filter(|_| awaited.is_empty()).map(|owner| owner.0.clone());
            readiness.set_awaited(awaited);
            let wake_at = self.retry_at.into_iter().chain(self.hold_ends_at).min();
            match owner {
                Some(owner) if !self.stale.is_empty() => self.pass(&owner).await,
                _ => tokio::select! {
                    Some(update) = watches.updates.recv() => self.world.update(update, &mut self.stale),
                    _ = cleanup_tick.tick() => self.stale.fleet = true,
                    () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
                },
            }
            if self.retry_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.stale.mark_everything();
            }
            if self.hold_ends_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.end_holds();
            }
            self.gather(&mut watches).await;
        }
    }

    async fn gather(&mut self, watches: &mut Watches) {
        let started = Instant::now();
        while !self.stale.is_empty() {
            let window = if self.stale.is_only_endpoints() { GATHER_ENDPOINTS } else { GATHER };
            tokio::select! {
                biased;
                () = sleep_until(started + window) => break,
                Some(update) = watches.updates.recv() => self.world.update(update, &mut self.stale),
            }
        }
        for _ in 0..watches.updates.len() {
            let Ok(update) = watches.updates.try_recv() else { break };
            self.world.update(update, &mut self.stale);
        }
    }

    async fn pass(&mut self, owner: &OwnerReference) {
        let started = Instant::now();
        if std::mem::take(&mut self.stale.fleet) {
            self.follow_fleet();
            self.clean_nodes(owner).await;
        }
        if std::mem::take(&mut self.stale.install) {
            self.keep_keys(owner).await;
            self.keep_daemon_set(owner).await;
        }
        if std::mem::take(&mut self.stale.plan) {
            self.make_plan();
        }
        let faults = self.follow_pods();
        if std::mem::take(&mut self.stale.config_files) {
            self.write_config_files(owner).await;
        }
        self.tell_of(&faults).await;
        self.write_statuses().await;
        if self.stale.is_empty() && self.retry_at.is_none() {
            self.retry_delay = FIRST_RETRY;
        }
        self.writer.metrics.reconciled(started.elapsed());
    }

    /// Takes in our own writes at once, without waiting for the watch to tell of them.
    fn record(&mut self, results: impl IntoIterator<Item = Written>) {
        for result in results {
            match result {
                Ok(update) => self.world.update(update, &mut self.stale),
                Err(Unwritten::Failed) if self.retry_at.is_none() => {
                    self.retry_at = Some(Instant::now() + self.retry_delay);
                    self.retry_delay = LAST_RETRY.min(self.retry_delay * 2);
                }
                Err(_) => {}
            }
        }
    }

    async fn keep_keys(&mut self, owner: &OwnerReference) {
        let mut fresh = [0; 16];
        getrandom::fill(&mut fresh).expect("the kernel gives random bytes");
        let secret = self.world.key_secret.only();
        let mut keys = *self.keys.insert(Keys::mended(secret, self.keys, fresh));
        match secret {
            Some(secret) if keys.are_in(secret) => {
                let Some(next) = keys.next_step(&self.world, &self.fleet, fresh) else { return };
                info!(step = next.rotation.map_or("done", Rotation::name), "rotating the hand-off key");
                keys = next;
            }
            Some(_) => warn!("a hand-off key is missing or not 16 bytes long; mending the Secret"),
            None => info!("making the hand-off key's Secret"),
        }
        let result = self.writer.keys(keys, secret, owner).await;
        self.record([result.map(|secret| Update::KeySecret(Delta::written(secret)))]);
    }

    async fn keep_daemon_set(&mut self, owner: &OwnerReference) {
        let seen = self.world.daemon_set.only().filter(|seen| seen.owners.contains(owner));
        if seen.is_some() && seen == self.daemon_set.as_ref() {
            return;
        }
        let mut wanted = self.settings.agent_daemon_set.clone();
        wanted.metadata.owner_references = Some(vec![owner.clone()]);
        let mut result = self.writer.apply(&wanted).await;
        if let Ok(applied) = &result
            && let Some(spec) = daemon_set::without_additions(&wanted, applied)
        {
            result = self.writer.replace_spec(AGENT, &spec).await;
        }
        self.daemon_set = result.as_ref().ok().cloned().and_then(DaemonSetMark::new);
        self.record([result.map(|applied| Update::DaemonSet(Delta::written(applied)))]);
    }

    fn follow_fleet(&mut self) {
        let fleet = Fleet::new(&self.world, self.settings);
        if fleet != self.fleet {
            self.fleet = fleet;
            self.stale.install = true;
            self.stale.plan = true;
            self.stale.every_status = true;
        }
    }

    async fn clean_nodes(&mut self, owner: &OwnerReference) {
        let used = self.world.reports.values().map(|report| report.node.clone()).collect();
        let steps = cleanup::steps(&self.world, &self.fleet, &used, Timestamp::now());
        let results =
            all(steps.iter().map(|step| clean(self.writer, self.settings, step, Some(owner)))).await;
        self.record(results);
    }

    fn make_plan(&mut self) {
        let plan = Plan::new(&self.world, self.settings, &self.fleet, self.plan.as_ref());
        self.stale.statuses.extend(plan.changed_since(self.plan.as_ref()).cloned());
        self.stale.config_files = true;
        self.plan = Some(plan);
    }

    fn follow_pods(&mut self) -> Vec<(Key, Fault)> {
        let Some(plan) = &mut self.plan else { return Vec::new() };
        plan.name_stale_statuses(&mut self.stale);
        let faults = plan.follow_pods(&self.world, &mut self.stale, Timestamp::now());
        self.end_holds();
        faults
    }

    /// Marks the balancers with a wait that is over, and notes when the next one will be.
    fn end_holds(&mut self) {
        let now = Timestamp::now();
        let (over, ahead): (Vec<_>, _) =
            self.plan.iter().flat_map(Plan::ends_of_holds).partition(|(_, end)| *end <= now);
        self.stale.vnis.extend(over.into_iter().map(|(vni, _)| vni));
        let next = ahead.into_iter().map(|(_, end)| end).min();
        self.hold_ends_at = next.map(|end| Instant::now() + end.duration_since(now).unsigned_abs());
    }

    async fn tell_of(&self, faults: &[(Key, Fault)]) {
        let events = faults.iter().filter_map(|(key, Fault { reason, message })| {
            warn!(balancer = %key, reason, detail = message, "a pod is at fault");
            Some(self.writer.event(key, &self.world.balancers.get(key)?.uid, "Warning", reason, message))
        });
        all(events).await;
    }

    async fn write_config_files(&mut self, owner: &OwnerReference) {
        let (Some(plan), writer) = (&self.plan, self.writer) else { return };
        let changes = config_files::changes(&self.world, plan, &writer.namespace, owner);
        let apply = async |map| Ok(Update::ConfigFiles(Delta::written(writer.apply(map).await?)));
        let delete = async |key: &Key| {
            writer.delete::<ConfigMap>(&key.name, &DeleteParams::default()).await?;
            Ok(Update::ConfigFiles(Delta::deleted(key.clone())))
        };
        self.record(all(changes.cluster.iter().map(apply)).await);
        self.record(all(changes.balancers.iter().map(apply)).await);
        self.record(all(changes.unwanted.iter().map(delete)).await);
    }

    async fn write_statuses(&mut self) {
        let Some(plan) = &self.plan else { return };
        let statuses = Statuses::new(&self.world, &self.fleet, Timestamp::now());
        let mut writes = Vec::new();
        while writes.len() < STATUSES_A_PASS
            && let Some(key) = self.stale.statuses.pop_first()
        {
            let Some((balancer, outcome)) = self.world.balancers.get(&key).zip(plan.outcomes.get(&key))
            else {
                self.writer.metrics.remove_balancer(&key);
                continue;
            };
            let status = statuses.of(balancer, outcome);
            self.writer.metrics.set_balancer(&key, &status);
            if status != balancer.status {
                writes.push(write_status(self.writer, key, balancer, status));
            }
        }
        let results = all(writes).await;
        self.record(results);
    }
}

pub async fn all<T>(writes: impl IntoIterator<Item: Future<Output = T>>) -> Vec<T> {
    stream::iter(writes).buffer_unordered(PARALLEL).collect().await
}

pub async fn clean(
    writer: &Writer,
    settings: &Settings,
    step: &Step,
    owner: Option<&OwnerReference>,
) -> Written {
    let gone = |name: &str| Key::new(&writer.namespace, name);
    match step {
        Step::Start(node) => {
            info!(node, "cleaning a node");
            let mut pod = cleanup::pod(settings, node);
            pod.metadata.owner_references = owner.map(|owner| vec![owner.clone()]);
            Ok(Update::Pods(Delta::written(writer.create(&pod).await?)))
        }
        Step::Forget(node) => {
            info!(node, "a node is clean, or gone");
            let name = report::lease_name(node);
            writer.delete::<Lease>(&name, &DeleteParams::default()).await?;
            Ok(Update::Reports(Delta::deleted(gone(&name))))
        }
        Step::DeletePod(name) => {
            writer.delete::<Pod>(name, &DeleteParams::default()).await?;
            Ok(Update::Pods(Delta::deleted(gone(name))))
        }
    }
}

async fn write_status(writer: &Writer, key: Key, balancer: &Balancer, status: UdpBalancerStatus) -> Written {
    let written = writer.status(&key, &balancer.resource_version, &status).await?;
    for condition in events::newsworthy(&balancer.status, &status) {
        info!(balancer = %key, reason = condition.reason, detail = condition.message, "status changed");
        let kind = if condition.status == "True" { "Normal" } else { "Warning" };
        // The status says the same, so a lost Event is not worth a retry.
        let _ = writer.event(&key, &balancer.uid, kind, &condition.reason, &condition.message).await;
    }
    Ok(Update::Balancers(Delta::written(written)))
}
