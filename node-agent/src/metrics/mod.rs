//! The agent's Prometheus metrics. Each scrape builds its series afresh from what is placed, so none
//! outlives its balancer or backend. It reads counters, and never the association table.

mod ledger;
mod series;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::task::spawn_blocking;
use tracing::warn;

use self::ledger::Ledger;
use crate::homes;
use crate::inspect::Agent;

pub struct Metrics {
    agent: Agent,
    per_backend: bool,
    /// `None` on a single host.
    homes: Option<homes::Metrics>,
    ledger: Mutex<Ledger>,
    programming: Histogram,
    /// Anyone may scrape, so scrapes take turns, and wait without a thread.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Metrics {
    /// Call it before the engine runs.
    pub fn new(agent: Agent, per_backend: bool, homes: Option<homes::Metrics>) -> Result<Arc<Self>> {
        let maps = agent.inspector.maps();
        let ids = maps.backends.used()?.into_iter().map(|(id, _)| id as u16);
        let inherited = ids.map(|id| Ok((id, maps.backend_counters(id)?))).collect::<Result<_>>()?;
        Ok(Arc::new(Self {
            agent,
            per_backend,
            homes,
            ledger: Mutex::new(Ledger::new(inherited)),
            programming: Histogram::new(exponential_buckets(0.00025, 4.0, 9)),
            turn: Arc::default(),
        }))
    }

    /// Keeps up with the engine, which wipes a backend's counters soon after the backend goes.
    pub async fn follow(self: Arc<Self>) -> Result<()> {
        let (mut snapshots, mut changes) = (self.agent.inspector.snapshot.clone(), 0);
        while snapshots.changed().await.is_ok() {
            let snapshot = snapshots.borrow_and_update().clone();
            if std::mem::replace(&mut changes, snapshot.changes) != snapshot.changes {
                self.programming.observe(snapshot.last_change.as_secs_f64());
            }
            let metrics = Arc::clone(&self);
            if let Err(error) = spawn_blocking(move || metrics.current_ledger().map(drop)).await? {
                warn!("can't read the backends' counters: {error:#}");
            }
        }
        Ok(())
    }

    pub fn route(self: Arc<Self>) -> Router {
        let scrape = async move || {
            let (turn, metrics) = (Arc::clone(&self.turn).lock_owned().await, Arc::clone(&self));
            let encode = move || {
                let _turn = turn;
                metrics.encode()
            };
            match spawn_blocking(encode).await.map_err(Into::into).flatten() {
                Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text)),
                Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n"))),
            }
        };
        Router::new().route("/metrics", get(scrape))
    }

    fn current_ledger(&self) -> Result<MutexGuard<'_, Ledger>> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let snapshot = self.agent.inspector.snapshot.borrow().clone();
        ledger.follow(&snapshot.placed, |id| self.agent.inspector.maps().backend_counters(id))?;
        Ok(ledger)
    }

    fn encode(&self) -> Result<String> {
        let mut ledger = self.current_ledger()?;
        ledger.settle(|id| self.agent.inspector.maps().backend_counters(id))?;
        let mut registry = series::registry(&self.agent, &ledger, self.per_backend)?;
        drop(ledger);
        let help = "Time from taking up a change to having it in the kernel";
        registry.register("programming_duration_seconds", help, self.programming.clone());
        self.homes.iter().for_each(|homes| homes.register(&mut registry));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}
