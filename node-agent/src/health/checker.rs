//! The stage after the source: probes the config's backends, and passes the config on with the results.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep_until;
use tracing::{info, warn};
use ulb_core::desired::{CheckedConfig, Config};
use ulb_core::health::{Monitor, ProbeFindings};

use super::prober::{ProbeResult, Probers};
use crate::channel::{Latest, Publisher, replace_if_changed};

pub struct Checker {
    source: Latest<Config>,
    monitor: Monitor,
    probers: Probers,
    checked: Publisher<CheckedConfig>,
    findings: watch::Sender<ProbeFindings>,
}

impl Checker {
    /// A failing backend keeps its clients for `grace`.
    pub fn new(source: Latest<Config>, grace: Duration) -> Self {
        let (checked, findings) = Default::default();
        let mut checker =
            Self { source, monitor: Monitor::new(grace), probers: Probers::new(), checked, findings };
        checker.follow_source();
        checker
    }

    pub fn checked(&self) -> Latest<CheckedConfig> {
        self.checked.subscribe()
    }

    pub fn findings(&self) -> watch::Receiver<ProbeFindings> {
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
                results = self.probers.results() => {
                    if results.into_iter().filter(|result| self.note(result)).count() == 0 {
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
        if self.monitor.follow(source) {
            self.probers.keep(self.monitor.targets().collect::<BTreeMap<_, _>>());
        }
        self.publish();
    }

    /// Returns whether the backend has just begun or ceased to fail.
    fn note(&mut self, ProbeResult { target, result }: &ProbeResult) -> bool {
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
        self.checked.send_replace(Some(Arc::new(self.monitor.checked_config(Instant::now()))));
    }
}
