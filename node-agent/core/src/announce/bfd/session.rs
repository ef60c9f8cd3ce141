//! One session's state machine, in the active role (RFC 5880, section 6.8).

use std::num::NonZeroU32;
use std::time::Instant;

use ulb_layout::mix;

use super::timers::Negotiation;
use super::{BfdState, ControlPacket, Diagnostic};
use crate::desired::BfdTimers;

/// What keeps a session from being up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotUp {
    /// No packet has come within the detection time.
    Silence,
    /// The remote's packets come, but it has not confirmed that it hears ours.
    NotHeard,
    /// The remote says `AdminDown`, which says nothing about the path.
    RemoteAdminDown,
    Closed,
}

/// Give it the packets that have come, and then call [`Session::poll`] until that returns nothing.
#[derive(Debug)]
pub struct Session {
    discriminator: NonZeroU32,
    timers: BfdTimers,
    state: BfdState,
    diagnostic: Diagnostic,
    negotiation: Negotiation,
    /// The remote's last packet and when it came, until the detection time has passed.
    remote: Option<(ControlPacket, Instant)>,
    /// When the last packet left that was not a Final. `None` makes the next one due at once.
    last_sent: Option<Instant>,
    owes_final: bool,
    /// Changes with each periodic packet.
    jitter_seed: u64,
    failures: u64,
}

impl Session {
    pub fn new(discriminator: NonZeroU32, timers: BfdTimers, jitter_seed: u64) -> Self {
        Self {
            discriminator,
            timers,
            state: BfdState::Down,
            diagnostic: Diagnostic::NONE,
            negotiation: Negotiation::slow(timers.interval),
            remote: None,
            last_sent: None,
            owes_final: false,
            jitter_seed,
            failures: 0,
        }
    }

    pub fn state(&self) -> BfdState {
        self.state
    }

    /// How often the session has left `Up`, other than by either side's `AdminDown` (RFC 5882, section 3.2).
    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn remote_state(&self) -> Option<BfdState> {
        self.remote.map(|(packet, _)| packet.state)
    }

    pub fn why_not_up(&self) -> Option<NotUp> {
        match (self.state, self.remote_state()) {
            (BfdState::Up, _) => None,
            (BfdState::AdminDown, _) => Some(NotUp::Closed),
            (_, None) => Some(NotUp::Silence),
            (_, Some(BfdState::AdminDown)) => Some(NotUp::RemoteAdminDown),
            (_, Some(_)) => Some(NotUp::NotHeard),
        }
    }

    pub fn set_timers(&mut self, timers: BfdTimers) {
        self.timers = timers;
        self.negotiate();
    }

    /// Enters `AdminDown` for good. Each call makes one more packet due, in case the last was lost.
    pub fn close(&mut self) {
        self.enter(BfdState::AdminDown, Diagnostic::ADMINISTRATIVELY_DOWN);
    }

    pub fn receive(&mut self, packet: &ControlPacket, now: Instant) {
        use BfdState::{AdminDown, Down, Init, Up};
        if ![0, self.discriminator.get()].contains(&packet.your_discriminator) {
            return;
        }
        self.remote = Some((*packet, now));
        self.negotiation.note_packet(packet.is_final);
        match (self.state, packet.state) {
            (AdminDown, _) => return,
            (Init | Up, AdminDown) => self.enter(Down, Diagnostic::NEIGHBOR_SIGNALED_DOWN),
            (Up, Down) => self.fail(Diagnostic::NEIGHBOR_SIGNALED_DOWN),
            (Down, Down) => self.enter(Init, self.diagnostic),
            (Down, Init) | (Init, Init | Up) => self.enter(Up, Diagnostic::NONE),
            (Down, AdminDown | Up) | (Init, Down) | (Up, Init | Up) => self.negotiate(),
        }
        self.owes_final |= packet.is_poll;
    }

    /// Runs the timers, and returns a packet to send now.
    pub fn poll(&mut self, now: Instant) -> Option<ControlPacket> {
        if self.detection_deadline().is_some_and(|deadline| deadline <= now) {
            self.remote = None;
            if matches!(self.state, BfdState::Init | BfdState::Up) {
                self.fail(Diagnostic::DETECTION_TIME_EXPIRED);
            }
        }
        if std::mem::take(&mut self.owes_final) {
            return Some(ControlPacket { is_poll: false, is_final: true, ..self.packet() });
        }
        let is_due = self.last_sent.is_none() || self.next_periodic().is_some_and(|due| due <= now);
        is_due.then(|| {
            (self.last_sent, self.jitter_seed) = (Some(now), self.jitter_seed.wrapping_add(1));
            self.packet()
        })
    }

    /// When [`Session::poll`] next has something to do, after it has returned nothing.
    pub fn next_due(&self) -> Option<Instant> {
        self.detection_deadline().into_iter().chain(self.next_periodic()).min()
    }

    fn fail(&mut self, diagnostic: Diagnostic) {
        self.failures += u64::from(self.state == BfdState::Up);
        self.enter(BfdState::Down, diagnostic);
    }

    fn enter(&mut self, state: BfdState, diagnostic: Diagnostic) {
        (self.state, self.diagnostic, self.last_sent) = (state, diagnostic, None);
        self.negotiate();
    }

    fn negotiate(&mut self) {
        match self.state {
            BfdState::Up => self.negotiation.aim_at(self.timers.interval),
            _ => self.negotiation = Negotiation::slow(self.timers.interval),
        }
    }

    fn detection_deadline(&self) -> Option<Instant> {
        let (remote, heard) = self.remote?;
        Some(heard + remote.desired_min_tx.max(self.negotiation.active.rx) * remote.detect_multiplier.into())
    }

    fn next_periodic(&self) -> Option<Instant> {
        let mut interval = self.negotiation.active.tx;
        if let Some((remote, _)) = self.remote {
            let is_on_demand = remote.demand && [self.state, remote.state] == [BfdState::Up; 2];
            if remote.required_min_rx.is_zero() || (is_on_demand && !self.negotiation.is_polling()) {
                return None;
            }
            interval = interval.max(remote.required_min_rx);
        }
        // With a multiplier of 1, a packet that takes the whole interval comes too late.
        let most_percent = if self.timers.multiplier == 1 { 90 } else { 100 };
        let percent = 75 + mix(self.jitter_seed) % (most_percent - 75 + 1);
        Some(self.last_sent? + interval * percent as u32 / 100)
    }

    fn packet(&self) -> ControlPacket {
        ControlPacket {
            diagnostic: self.diagnostic,
            state: self.state,
            is_poll: self.negotiation.is_polling(),
            is_final: false,
            // BFD does die with the agent. But without this bit, a router may take a dead node for a graceful
            // restart and keep its routes (RFC 5882, section 4.3). A planned stop says `AdminDown` instead.
            is_control_plane_independent: true,
            demand: false,
            detect_multiplier: self.timers.multiplier,
            my_discriminator: self.discriminator.get(),
            your_discriminator: self.remote.map_or(0, |(remote, _)| remote.my_discriminator),
            desired_min_tx: self.negotiation.advertised.tx,
            required_min_rx: self.negotiation.advertised.rx,
        }
    }
}
