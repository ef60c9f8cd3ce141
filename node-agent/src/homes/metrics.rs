//! What is counted of the talk between agents. docs/metrics.md describes each series.

use std::io;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use rustls::{AlertDescription, Error as Tls};
use ulb_core::homes::Outcome;
use ulb_core::homes::wire::Malformed;

type Label = [(&'static str, &'static str); 1];

/// Why two agents won't talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the two have different hand-off keys; see that both reach the API server")]
    WrongKey,
    #[error("the two have no version of the protocol in common; finish the upgrade")]
    WrongVersion,
    #[error("the connection is not from the node that it should be")]
    NotANode,
    #[error("what it sends is not ulb's protocol; see what else uses the hand-off port's number")]
    Malformed,
}

impl Refusal {
    const ALL: [Self; 4] = [Self::WrongKey, Self::WrongVersion, Self::NotANode, Self::Malformed];

    /// `None` if the connection merely broke.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let tls = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        match tls {
            Some(Tls::InvalidCertificate(_) | Tls::AlertReceived(AlertDescription::AccessDenied)) => {
                Some(Self::WrongKey)
            }
            Some(
                Tls::NoApplicationProtocol | Tls::AlertReceived(AlertDescription::NoApplicationProtocol),
            ) => Some(Self::WrongVersion),
            Some(_) => Some(Self::Malformed),
            None if error.is::<Malformed>() => Some(Self::Malformed),
            None => error.downcast_ref().copied(),
        }
    }

    fn label(self) -> Label {
        let reason = match self {
            Self::WrongKey => "wrong_key",
            Self::WrongVersion => "wrong_version",
            Self::NotANode => "not_a_node",
            Self::Malformed => "malformed",
        };
        [("reason", reason)]
    }
}

/// Clones share their series.
#[derive(Clone)]
pub struct Metrics {
    peers: Family<Label, Gauge>,
    refusals: Family<Label, Counter>,
    entries: Family<Label, Counter>,
    overruns: Counter,
    waiting: Gauge,
    lag: Histogram,
    catch_ups: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            peers: Family::default(),
            refusals: Family::default(),
            entries: Family::default(),
            overruns: Counter::default(),
            waiting: Gauge::default(),
            lag: Histogram::new(exponential_buckets(0.001, 4.0, 8)),
            catch_ups: Histogram::new(exponential_buckets(0.004, 4.0, 8)),
        };
        for refusal in Refusal::ALL {
            metrics.refusals.get_or_create(&refusal.label()).inc_by(0);
        }
        metrics
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let Self { peers, refusals, entries, overruns, waiting, lag, catch_ups } = self.clone();
        registry.register("peers", "The other candidates, by state", peers);
        registry.register("peer_refusals", "Connections between agents that were refused", refusals);
        registry.register("replicated_associations", "Associations sent to and received from peers", entries);
        registry.register(
            "replication_overruns",
            "Times that a peer's queue of changes overflowed",
            overruns,
        );
        registry.register("replication_waiting", "Peers' associations that can't be merged yet", waiting);
        registry.register("replication_lag_seconds", "Time from a peer's agent to this node's table", lag);
        registry.register("catch_up_duration_seconds", "Time to catch up with one peer", catch_ups);
    }

    pub(super) fn set_peers(&self, outcome: &Outcome) {
        let in_step = outcome.status.in_step.len();
        let states = [
            ("in_step", in_step),
            ("catching_up", outcome.sources.len() - in_step),
            ("missing", outcome.missing.len()),
        ];
        for (state, count) in states {
            self.peers.get_or_create(&[("state", state)]).set(count as i64);
        }
    }

    pub(super) fn set_waiting(&self, entries: usize) {
        self.waiting.set(entries as i64);
    }

    pub(super) fn count_refusal(&self, error: &anyhow::Error) {
        if let Some(refusal) = Refusal::of(error) {
            self.refusals.get_or_create(&refusal.label()).inc();
        }
    }

    pub(super) fn count_sent(&self, entries: usize) {
        self.entries.get_or_create(&[("direction", "sent")]).inc_by(entries as u64);
    }

    pub(super) fn count_received(&self, entries: usize, milliseconds_ago: u64) {
        self.entries.get_or_create(&[("direction", "received")]).inc_by(entries as u64);
        self.lag.observe(Duration::from_millis(milliseconds_ago).as_secs_f64());
    }

    pub(super) fn count_overrun(&self) {
        self.overruns.inc();
    }

    pub(super) fn count_catch_up(&self, took: Duration) {
        self.catch_ups.observe(took.as_secs_f64());
    }
}
