//! What a BFD session's state means for the BGP session beside it (RFC 5882).

use std::time::{Duration, Instant};

use super::super::status::BfdState;

/// BFD starts at one packet a second, and is no problem until it has had time to come up.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BfdReport {
    Running {
        state: BfdState,
        /// Whether the router has turned its side off.
        is_disabled: bool,
        /// How often the session has gone from Up to Down for another reason than that.
        failures: u64,
    },
    /// Why it could not be started.
    Broken(String),
}

#[derive(Default)]
pub(super) struct Bfd {
    report: Option<BfdReport>,
    /// Since when BGP is up and BFD is not.
    missed_since: Option<Instant>,
    is_overdue: bool,
}

impl Bfd {
    /// Returns whether the path has failed.
    pub fn set(&mut self, report: Option<BfdReport>) -> bool {
        let failures = |report: &Option<BfdReport>| match report {
            Some(BfdReport::Running { failures, .. }) => *failures,
            _ => 0,
        };
        let old = std::mem::replace(&mut self.report, report);
        failures(&self.report) > failures(&old)
    }

    pub fn state(&self) -> Option<BfdState> {
        self.report.as_ref().map(|report| match report {
            BfdReport::Running { state, .. } => *state,
            BfdReport::Broken(_) => BfdState::Down,
        })
    }

    pub fn poll(&mut self, is_established: bool, now: Instant) {
        let is_missed = is_established && self.state().is_some_and(|state| state != BfdState::Up);
        self.missed_since = is_missed.then(|| self.missed_since.unwrap_or(now));
        self.is_overdue = self.missed_since.is_some_and(|since| now >= since + GRACE);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.missed_since.filter(|_| !self.is_overdue).map(|since| since + GRACE)
    }

    pub fn problem(&self, is_multihop: bool) -> Option<String> {
        let (kind, port) = if is_multihop { ("multihop", 4784) } else { ("single-hop", 3784) };
        let remedy = match self.report.as_ref()? {
            BfdReport::Broken(why) => why.clone(),
            _ if !self.is_overdue => return None,
            BfdReport::Running { is_disabled: true, .. } => {
                "the router has shut it down. Enable it there".into()
            }
            BfdReport::Running { .. } => {
                format!(
                    "turn on {kind} BFD for this neighbour at the router, and let UDP port {port} through"
                )
            }
        };
        Some(format!("BFD is not up, so only the hold time detects a failure: {remedy}"))
    }
}
