//! The leader's loop: it takes in what changed, and runs a pass that writes what the changes call for.
//!
//! There is one loop, not one for each balancer, because conflicts and VNIs are settled among all
//! of them. Changes that arrive during a pass share the next one.

pub mod agents;
mod balancers;
mod bgp_peers;
mod gateway_api;
mod newcomers;
mod retry;
pub mod status;

use std::mem::take;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use self::agents::AgentReconciler;
use self::newcomers::Newcomers;
use self::retry::Retry;
use crate::agents::nodes::AgentNodes;
use crate::decide::{Inputs, Plan, decide};
use crate::http::Readiness;
use crate::settings::Settings;
use crate::watch::Watches;
use crate::world::{Stale, World};
use crate::writer::{WriteError, WriteResult, Writer};

/// A pass waits this long for further changes, so that a burst shares one pass.
const DEBOUNCE: Duration = Duration::from_millis(10);
/// A pod's two families arrive in two slices, and the gap between them is no fault to report.
const DEBOUNCE_ENDPOINTS: Duration = Duration::from_millis(250);
/// A failed cleanup pod is replaced after a pause, and no watch reports the end of that.
const CLEANUP_TICK: Duration = Duration::from_secs(10);

pub struct Controller<'a> {
    settings: &'a Settings,
    writer: &'a Writer,
    world: World,
    stale: Stale,
    agent_nodes: AgentNodes,
    agents: AgentReconciler<'a>,
    plan: Option<Plan>,
    newcomers: Newcomers,
    retry: Retry,
    next_hold_expiry: Option<Instant>,
}

impl<'a> Controller<'a> {
    pub fn new(settings: &'a Settings, writer: &'a Writer) -> Self {
        Self {
            settings,
            writer,
            world: World::default(),
            stale: Stale::default(),
            agent_nodes: AgentNodes::default(),
            agents: AgentReconciler::new(settings, writer),
            plan: None,
            newcomers: Newcomers::default(),
            retry: Retry::new(),
            next_hold_expiry: None,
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
            let wake_at = [
                self.retry.due_at(),
                self.next_hold_expiry,
                self.newcomers.next_deadline().filter(|_| owner.is_some()),
            ]
            .into_iter()
            .flatten()
            .min();
            match owner {
                Some(owner) if !self.stale.is_empty() => self.pass(&owner).await,
                _ => tokio::select! {
                    Some(update) = watches.updates.recv() => self.world.update(update, &mut self.stale),
                    _ = cleanup_tick.tick() => self.stale.agent_nodes = true,
                    () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
                },
            }
            if self.retry.take_if_due() {
                self.world.mark_for_retry(&mut self.stale);
            }
            if self.next_hold_expiry.take_if(|at| *at <= Instant::now()).is_some() {
                self.stale.balancers.holds = true;
            }
            self.stale.balancers.statuses.extend(self.newcomers.overdue(Instant::now()));
            self.debounce(&mut watches).await;
        }
    }

    async fn debounce(&mut self, watches: &mut Watches) {
        let started = Instant::now();
        while !self.stale.is_empty() {
            let window = if self.stale.is_only_endpoints() { DEBOUNCE_ENDPOINTS } else { DEBOUNCE };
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
        self.reconcile_agents(owner).await;
        let ledger = self.world.ledger.only().map(|it| it.resource_version.clone());
        self.reconcile_balancers(owner).await;
        // The addresses that have just been recorded need not wait for another debounce.
        if self.world.ledger.only().map(|it| &it.resource_version) != ledger.as_ref() {
            self.reconcile_balancers(owner).await;
        }
        if self.stale.is_empty() {
            self.retry.reset_if_idle();
        }
        self.writer.metrics.reconciled(started.elapsed());
    }

    async fn reconcile_agents(&mut self, owner: &OwnerReference) {
        if take(&mut self.stale.agent_nodes) {
            self.agent_nodes.refresh(&self.world, self.settings, &mut self.stale);
            let results = self.agents.clean_nodes(&self.world, &self.agent_nodes, owner).await;
            self.record(results);
        }
        if take(&mut self.stale.install) {
            let result = self.agents.reconcile_keys(&self.world, &self.agent_nodes, owner).await;
            self.record(result);
            let result = self.agents.reconcile_daemon_set(&self.world, owner).await;
            self.record(result);
        }
    }

    async fn reconcile_balancers(&mut self, owner: &OwnerReference) {
        let inputs = Inputs {
            world: &self.world,
            settings: self.settings,
            agents: &self.agent_nodes,
            namespace: &self.writer.namespace,
            owner,
            now: Timestamp::now(),
        };
        let mut decision = decide(inputs, self.plan.take(), take(&mut self.stale.balancers));
        let results = balancers::apply(self.writer, &mut decision, &mut self.newcomers).await;
        self.next_hold_expiry = decision.next_hold_expiry.map(instant_of);
        self.stale.balancers.statuses = decision.stale_statuses;
        self.plan = Some(decision.plan);
        self.record(results);
    }

    /// Puts our own writes into the world at once, without waiting for the watch to report them.
    fn record(&mut self, results: impl IntoIterator<Item = WriteResult>) {
        for result in results {
            match result {
                Ok(update) => self.world.update(update, &mut self.stale),
                Err(WriteError::Failed) => self.retry.schedule(),
                Err(WriteError::Conflict) => {}
            }
        }
    }
}

/// A time in the past gives the present.
fn instant_of(time: Timestamp) -> Instant {
    let ahead = Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default();
    Instant::now() + ahead
}
