//! A session with one router, through all its connections. It has no clock and no socket.
//!
//! Its owner tells it what has happened, calls [`Session::poll`] until that returns nothing, writes what
//! [`Session::output`] has, and waits until [`Session::deadline`] at the latest.

mod connection;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::connection::Connection;
use super::backoff::Backoff;
use super::failure::{ConnectError, Diagnosis, Failure};
use super::path::Path;
use super::status::{BfdState, SessionState};
use super::targets::Target;
use super::wire::{Code, Notification, Restart};
use crate::announce::routes::PeerRoutes;
use crate::desired::BgpPeer;

/// Long enough for three SYNs, and for ARP to give up.
const CONNECT_WAIT: Duration = Duration::from_secs(4);
/// A session that ends sooner does not reset the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// For the router to see the end of a connection before the next one comes.
const RECONNECT_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Start to connect, and report with [`Session::connected`] or [`Session::connect_failed`].
    Connect,
    /// Write these bytes, if any, and close the connection or give up making it.
    Close(Vec<u8>),
}

/// The state of the BFD session beside a BGP session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BfdReport {
    pub state: BfdState,
    /// How often it has left `Up`, other than by `AdminDown`.
    pub failures: u64,
    pub problem: Option<String>,
}

enum State {
    Idle { until: Instant },
    Connect { until: Instant },
    Connected(Box<Connection>),
}

pub struct Session {
    target: Target,
    state: State,
    closing: Option<Vec<u8>>,
    wanted: Arc<PeerRoutes>,
    is_complete: bool,
    /// Whether an earlier agent's programs were forwarding when this one started.
    is_successor: bool,
    times_established: u64,
    backoff: Backoff,
    diagnosis: Diagnosis,
    bfd: Option<BfdReport>,
}

impl Session {
    pub fn new(target: Target, is_successor: bool, seed: u64, now: Instant) -> Self {
        Self {
            target,
            state: State::Idle { until: now },
            closing: None,
            wanted: Arc::default(),
            is_complete: false,
            is_successor,
            times_established: 0,
            backoff: Backoff::new(seed),
            diagnosis: Diagnosis::default(),
            bfd: None,
        }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Connects anew only if the OPEN or the socket would differ.
    pub fn configure(&mut self, target: Target, now: Instant) {
        fn terms(it: &Target) -> impl PartialEq {
            let BgpPeer { asn, local_asn, password, hold_time, restart_time, .. } = &it.peer;
            (asn, local_asn, password, hold_time, restart_time, it.ttl())
        }
        if terms(&target) != terms(&self.target) {
            let (old, new) = (&self.target.peer, &target.peer);
            // All nodes hear of an edit at once. Without a NOTIFICATION, the router keeps their routes.
            let is_graceful = (old.asn, old.local_asn) == (new.asn, new.local_asn)
                && !old.restart_time.is_zero()
                && self.connection().is_none_or(Connection::router_has_graceful_restart);
            self.close((!is_graceful).then(|| Code::RECONFIGURED.into()), now + RECONNECT_WAIT);
            self.backoff.reset();
            self.diagnosis = Diagnosis::default();
        }
        self.target = target;
    }

    /// Ends the session so that the router drops its routes, and returns the bytes that say so.
    pub fn remove(self) -> Vec<u8> {
        match self.state {
            State::Connected(connection) => connection.last_words(Some(Code::DECONFIGURED.into())),
            _ => self.closing.unwrap_or_default(),
        }
    }

    pub fn set_routes(&mut self, wanted: Arc<PeerRoutes>, is_complete: bool) {
        if let State::Connected(connection) = &mut self.state {
            connection.is_stale |= wanted != self.wanted || is_complete != self.is_complete;
        }
        (self.wanted, self.is_complete) = (wanted, is_complete);
    }

    /// For a change of the host's addresses. The connection keeps its router id.
    pub fn set_path(&mut self, path: Path) {
        if let State::Connected(connection) = &mut self.state {
            let path = Path { router_id: connection.path.router_id, ..path };
            connection.is_stale |= std::mem::replace(&mut connection.path, path) != path;
        }
    }

    /// Only a failure ends the session, and not a BFD that is shut down or never comes up (RFC 5882).
    pub fn set_bfd(&mut self, report: Option<BfdReport>, now: Instant) {
        let failures = |report: &Option<BfdReport>| report.as_ref().map_or(0, |report| report.failures);
        let has_failed = failures(&report) > failures(&self.bfd);
        self.bfd = report;
        if has_failed && self.state() == SessionState::Established {
            self.fail(Failure::Sent(Code::BFD_DOWN.into()), now);
        }
    }

    pub fn connected(&mut self, path: Path, now: Instant) {
        let is_first = self.times_established == 0;
        let restart = Restart {
            seconds: self.target.peer.restart_time.as_millis().div_ceil(1000) as u64,
            has_restarted: is_first && self.is_successor,
            // The kernel forwards through the loss of a connection, but not through a reboot.
            has_kept_forwarding: !is_first || self.is_successor,
        };
        let keepalive_share = self.backoff.jitter(Duration::from_secs(1) / 3);
        let restart = Some(restart).filter(|restart| restart.seconds > 0);
        let connection = Connection::new(&self.target, path, restart, keepalive_share, now);
        self.state = State::Connected(Box::new(connection));
    }

    pub fn connect_failed(&mut self, error: ConnectError, now: Instant) {
        self.fail(
            if error == ConnectError::Reset { Failure::TurnedAway } else { Failure::Connect(error) },
            now,
        );
    }

    pub fn received(&mut self, bytes: &[u8], now: Instant) {
        let State::Connected(connection) = &mut self.state else { return };
        let was_established = connection.established_since().is_some();
        let result = connection.receive(bytes, &self.target, now);
        if !was_established && connection.established_since().is_some() {
            self.times_established += 1;
            self.diagnosis = Diagnosis::default();
        }
        result.unwrap_or_else(|failure| self.fail(failure, now));
    }

    /// The router has closed or reset the connection.
    pub fn disconnected(&mut self, now: Instant) {
        if let Some(connection) = self.connection() {
            self.fail(connection.established_since().map_or(Failure::TurnedAway, |_| Failure::Closed), now);
        }
    }

    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        match &mut self.state {
            State::Idle { until } if now >= *until && self.closing.is_none() => {
                self.state = State::Connect { until: now + CONNECT_WAIT };
                return Some(Action::Connect);
            }
            State::Connect { until } if now >= *until => self.connect_failed(ConnectError::Silence, now),
            State::Connected(connection) => {
                let result = connection.poll(&self.wanted, self.is_complete, now);
                result.unwrap_or_else(|failure| self.fail(failure, now));
            }
            _ => {}
        }
        self.closing.take().map(Action::Close)
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Idle { until } | State::Connect { until } => Some(*until),
            State::Connected(connection) => connection.deadline(),
        }
    }

    pub fn output(&self) -> &[u8] {
        self.connection().map_or(&[], Connection::output)
    }

    /// The socket has taken this many bytes of [`Self::output`].
    pub fn sent(&mut self, count: usize, now: Instant) {
        if let State::Connected(connection) = &mut self.state {
            connection.sent(count, now);
        }
    }

    pub fn state(&self) -> SessionState {
        let since = self.connection().and_then(Connection::established_since);
        since.map_or(SessionState::Down, |_| SessionState::Established)
    }

    pub fn times_established(&self) -> u64 {
        self.times_established
    }

    pub fn announced(&self) -> Arc<BTreeSet<IpAddr>> {
        self.connection().map(|connection| connection.announced.clone()).unwrap_or_default()
    }

    pub fn bfd(&self) -> Option<BfdState> {
        self.target.peer.bfd.map(|_| self.bfd.as_ref().map_or(BfdState::Down, |report| report.state))
    }

    pub fn problem(&self) -> Option<String> {
        if self.state() == SessionState::Down {
            return self.diagnosis.shown().map(|failure| failure.describe(&self.target));
        }
        let held_back = self.connection().and_then(Connection::problem).map(str::to_owned);
        let problems =
            held_back.into_iter().chain(self.bfd.as_ref().and_then(|report| report.problem.clone()));
        problems.reduce(|first, second| format!("{first}; {second}"))
    }

    fn connection(&self) -> Option<&Connection> {
        if let State::Connected(connection) = &self.state { Some(connection) } else { None }
    }

    fn fail(&mut self, failure: Failure, now: Instant) {
        let since = self.connection().and_then(Connection::established_since);
        if since.is_some_and(|since| now >= since + STABLE_AFTER) {
            self.backoff.reset();
        }
        let wait = self.backoff.next(failure.setback());
        self.close(failure.notification(), now + wait);
        self.diagnosis.note(failure, now);
    }

    fn close(&mut self, notification: Option<Notification>, until: Instant) {
        match std::mem::replace(&mut self.state, State::Idle { until }) {
            State::Idle { .. } => {}
            State::Connect { .. } => self.closing = Some(Vec::new()),
            State::Connected(connection) => self.closing = Some(connection.last_words(notification)),
        }
    }
}
