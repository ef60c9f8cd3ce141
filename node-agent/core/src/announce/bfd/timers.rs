//! A session's own intervals, and the Poll Sequence that changes them (RFC 5880, sections 6.5 and 6.8.3).

use std::time::Duration;

/// The least time between packets while a session is not up.
const SLOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Intervals {
    pub tx: Duration,
    pub rx: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Poll {
    Idle,
    Running,
    /// More Finals may be on their way, and would pass for answers to the next Poll.
    JustEnded,
}

#[derive(Clone, Copy, Debug)]
pub struct Negotiation {
    /// What packets say.
    pub advertised: Intervals,
    /// What the timers use. It is safe whether or not the remote has heard `advertised`.
    pub active: Intervals,
    poll: Poll,
}

impl Negotiation {
    /// For a session that is not up.
    pub fn slow(interval: Duration) -> Self {
        let intervals = Intervals { tx: interval.max(SLOW), rx: interval };
        Self { advertised: intervals, active: intervals, poll: Poll::Idle }
    }

    /// For a session that is up. It does nothing until the last change is settled, so it must be repeated.
    pub fn aim_at(&mut self, interval: Duration) {
        let wanted = Intervals { tx: interval, rx: interval };
        if self.poll == Poll::Idle && self.advertised != wanted {
            self.advertised = wanted;
            self.active = Intervals { tx: self.active.tx.min(interval), rx: self.active.rx.max(interval) };
            self.poll = Poll::Running;
        }
    }

    pub fn note_packet(&mut self, is_final: bool) {
        match (self.poll, is_final) {
            (Poll::Running, true) => (self.active, self.poll) = (self.advertised, Poll::JustEnded),
            (Poll::JustEnded, false) => self.poll = Poll::Idle,
            _ => {}
        }
    }

    pub fn is_polling(&self) -> bool {
        self.poll == Poll::Running
    }
}
