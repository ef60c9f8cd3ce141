//! One TCP connection, from OpenSent to Established (RFC 4271, section 8).

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::super::failure::Failure;
use super::super::path::Path;
use super::super::rib::RibOut;
use super::super::targets::Target;
use super::super::wire::{self, Code, Frame, Kind, Notification, Open, Restart, Sender};
use crate::announce::routes::PeerRoutes;
use crate::family::Family;

/// How long the router may take to send its OPEN, and without a hold time to confirm ours.
const OPEN_WAIT: Duration = Duration::from_secs(30);
/// RFC 4271, section 4.4.
const LEAST_KEEPALIVE_GAP: Duration = Duration::from_secs(1);

enum State {
    OpenSent,
    OpenConfirm(Open),
    Established { router: Open, rib: RibOut, since: Instant },
}

pub(super) struct Connection {
    state: State,
    pub path: Path,
    /// Whether the routes or the path may differ from what has been sent.
    pub is_stale: bool,
    /// The routes that have left `output`.
    pub announced: Arc<BTreeSet<IpAddr>>,
    has_updates_pending: bool,
    /// The start of a message.
    input: Vec<u8>,
    output: Vec<u8>,
    written: usize,
    /// `None` until the router has said, and if it wants no keepalives.
    hold_time: Option<Duration>,
    send_hold_time: Duration,
    /// The share of the hold time between keepalives, out of one second.
    keepalive_share: Duration,
    last_heard: Instant,
    /// When the socket last took bytes, or `output` was filled.
    last_progress: Instant,
}

impl Connection {
    pub fn new(
        target: &Target,
        path: Path,
        restart: Option<Restart>,
        keepalive_share: Duration,
        now: Instant,
    ) -> Self {
        let (peer, mut output) = (&target.peer, Vec::new());
        let hold_seconds = peer.hold_time.as_secs().try_into().unwrap_or(u16::MAX);
        Open::write(
            peer.local_asn,
            hold_seconds,
            path.router_id,
            Family::of(path.local),
            restart,
            &mut output,
        );
        Self {
            state: State::OpenSent,
            path,
            is_stale: true,
            announced: Arc::default(),
            has_updates_pending: false,
            input: Vec::new(),
            output,
            written: 0,
            hold_time: None,
            // RFC 9687 suggests eight minutes. All that time a drained node's withdrawal would be stuck.
            send_hold_time: 2 * peer.hold_time,
            keepalive_share,
            last_heard: now,
            last_progress: now,
        }
    }

    pub fn established_since(&self) -> Option<Instant> {
        if let State::Established { since, .. } = self.state { Some(since) } else { None }
    }

    pub fn router_has_graceful_restart(&self) -> bool {
        match &self.state {
            State::OpenSent => false,
            State::OpenConfirm(router) | State::Established { router, .. } => router.graceful_restart,
        }
    }

    pub fn problem(&self) -> Option<&str> {
        if let State::Established { rib, .. } = &self.state { rib.problem.as_deref() } else { None }
    }

    pub fn receive(&mut self, bytes: &[u8], target: &Target, now: Instant) -> Result<(), Failure> {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        while let Some(frame) = Frame::take(&mut rest).map_err(Failure::Sent)? {
            self.handle(&frame, target, now)?;
            self.last_heard = now;
        }
        self.input = rest.to_vec();
        Ok(())
    }

    fn handle(&mut self, frame: &Frame, target: &Target, now: Instant) -> Result<(), Failure> {
        let unexpected = |code: Code| Err(Failure::Sent(code.with(&[frame.kind as u8])));
        match (&mut self.state, frame.kind) {
            (_, Kind::Notification) => return Err(Failure::Received(frame.notification())),
            (State::OpenSent, Kind::Open) => {
                self.accept(frame.open().map_err(Failure::Sent)?, target, now)?
            }
            (State::OpenSent, _) => return unexpected(Code::UNEXPECTED_IN_OPEN_SENT),
            (State::OpenConfirm(router), Kind::Keepalive) => {
                let (asn, is_internal) = (target.peer.local_asn, target.is_internal());
                let rib = RibOut::new(Sender { asn, is_internal, four_byte_as: router.four_byte_as }, router);
                self.state = State::Established { router: router.clone(), rib, since: now };
            }
            (State::OpenConfirm(_), _) => return unexpected(Code::UNEXPECTED_IN_OPEN_CONFIRM),
            (State::Established { .. }, Kind::Open) => return unexpected(Code::UNEXPECTED_IN_ESTABLISHED),
            (State::Established { .. }, Kind::Keepalive) => {}
            (State::Established { .. }, Kind::Update) => frame.check_update().map_err(Failure::Sent)?,
            (State::Established { rib, .. }, Kind::RouteRefresh) => {
                frame.refresh().into_iter().for_each(|family| rib.refresh(family));
                self.is_stale = true;
            }
        }
        Ok(())
    }

    fn accept(&mut self, router: Open, target: &Target, now: Instant) -> Result<(), Failure> {
        if router.asn != target.peer.asn {
            return Err(Failure::WrongAsn(router.asn));
        }
        // Ids need only be unique within an AS (RFC 6286).
        if target.is_internal() && router.id == self.path.router_id {
            return Err(Failure::Sent(Code::BAD_IDENTIFIER.into()));
        }
        let seconds = target.peer.hold_time.as_secs().min(router.hold_seconds.into());
        self.hold_time = (seconds > 0).then(|| Duration::from_secs(seconds));
        // The router has read our OPEN, however long its own took.
        (self.state, self.last_progress) = (State::OpenConfirm(router), now);
        wire::keepalive(&mut self.output);
        Ok(())
    }

    /// Runs the timers, and refills the output if the socket has taken all of it.
    pub fn poll(&mut self, wanted: &PeerRoutes, is_complete: bool, now: Instant) -> Result<(), Failure> {
        if self.hold_deadline().is_some_and(|deadline| now >= deadline) {
            return Err(Failure::Sent(Code::HOLD_TIMER.into()));
        }
        let is_due = self.send_deadline().is_some_and(|deadline| now >= deadline);
        if !self.output.is_empty() {
            return if is_due { Err(Failure::Sent(Code::SEND_HOLD_TIMER.into())) } else { Ok(()) };
        }
        if let State::Established { rib, .. } = &mut self.state
            && std::mem::take(&mut self.is_stale)
        {
            rib.update(wanted, is_complete, &self.path, &mut self.output);
            self.has_updates_pending = !self.output.is_empty();
        }
        if is_due && self.output.is_empty() {
            wire::keepalive(&mut self.output);
        }
        if !self.output.is_empty() {
            self.last_progress = now;
        }
        Ok(())
    }

    fn hold_deadline(&self) -> Option<Instant> {
        let handshake = self.established_since().is_none().then_some(OPEN_WAIT);
        Some(self.last_heard + self.hold_time.or(handshake)?)
    }

    /// When the next keepalive is due, or while there is output, when the send hold timer expires.
    fn send_deadline(&self) -> Option<Instant> {
        let wait = if self.output.is_empty() {
            (self.keepalive_share * self.hold_time?.as_secs() as u32).max(LEAST_KEEPALIVE_GAP)
        } else {
            self.send_hold_time
        };
        Some(self.last_progress + wait)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.hold_deadline().into_iter().chain(self.send_deadline()).min()
    }

    pub fn output(&self) -> &[u8] {
        &self.output[self.written..]
    }

    pub fn sent(&mut self, count: usize, now: Instant) {
        (self.written, self.last_progress) = (self.written + count, now);
        if self.written < self.output.len() {
            return;
        }
        (self.output, self.written) = (Vec::new(), 0);
        if let State::Established { rib, .. } = &self.state
            && std::mem::take(&mut self.has_updates_pending)
        {
            self.announced = Arc::new(rib.addresses());
        }
    }

    /// What must still be written for the router to read `notification`.
    pub fn last_words(self, notification: Option<Notification>) -> Vec<u8> {
        let Some(notification) = notification else { return Vec::new() };
        let end = match self.state {
            State::Established { .. } => wire::boundary(&self.output, self.written),
            // Some routers make nothing of a NOTIFICATION that comes before the OPEN.
            _ => self.output.len(),
        };
        let mut words = self.output[self.written..end].to_vec();
        notification.write(&mut words);
        words
    }
}
