//! Stands between the source and the engine: probes backends, and passes on the desired state less
//! those that fail. `ulb_core::health` makes the decisions.

mod prober;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep_until;
use tracing::{info, warn};
use ulb_core::desired::Desired;
use ulb_core::health::{Findings, Monitor};

use self::prober::{Outcome, Probers};

type Subscription = watch::Receiver<Option<Arc<Desired>>>;

pub struct Checker {
    source: Subscription,
    monitor: Monitor,
    probers: Probers,
    desired: watch::Sender<Option<Arc<Desired>>>,
    findings: watch::Sender<Findings>,
}

impl Checker {
    /// A failing backend keeps its clients for `grace`.
    pub fn new(source: Subscription, grace: Duration) -> Self {
        let (desired, findings) = Default::default();
        let mut checker =
            Self { source, monitor: Monitor::new(grace), probers: Probers::new(), desired, findings };
        checker.follow_source();
        checker
    }

    pub fn desired(&self) -> Subscription {
        self.desired.subscribe()
    }

    pub fn findings(&self) -> watch::Receiver<Findings> {
        self.findings.subscribe()
    }

    /// Runs until the source ends.
    pub async fn run(mut self) -> Result<()> {
        let mut deadline = self.monitor.deadline();
        loop {
            tokio::select! {
                changed = self.source.changed() => match changed {
                    Ok(()) => self.follow_source(),
                    Err(_) => return Ok(()),
                },
                outcomes = self.probers.outcomes() => {
                    if outcomes.into_iter().filter(|outcome| self.note(outcome)).count() == 0 {
                        continue;
                    }
                    self.publish();
                }
                () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    self.publish();
                }
            }
            deadline = self.monitor.deadline();
        }
    }

    fn follow_source(&mut self) {
        let Some(source) = self.source.borrow_and_update().clone() else { return };
        self.monitor.follow(source);
        self.probers.keep(self.monitor.targets().collect::<BTreeMap<_, _>>());
        self.publish();
    }

    /// Says whether it is news.
    fn note(&mut self, Outcome { target, result }: &Outcome) -> bool {
        if !self.monitor.note(target, result.is_ok()) {
            return false;
        }
        let source = self.source.borrow();
        let balancer = source.as_ref().and_then(|source| source.balancers.get(&target.uid));
        let balancer = balancer.map(|balancer| format!("{}/{}", balancer.namespace, balancer.name));
        match result {
            Ok(()) => info!(balancer, "{} passes its health check again", target.address),
            Err(why) => warn!(balancer, "{} fails its health check: {why}", target.address),
        }
        true
    }

    /// The findings go first, so that no report is written without them.
    fn publish(&mut self) {
        replace_if_changed(&self.findings, self.monitor.findings());
        self.desired.send_replace(Some(self.monitor.desired(Instant::now())));
    }
}

fn replace_if_changed<T: PartialEq>(sender: &watch::Sender<T>, new: T) {
    sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
}
