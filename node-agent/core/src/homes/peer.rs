//! What this node knows of another, and whether that one is still there.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::seats::Seat;
use super::{BalancerId, Standing, Status};

/// Between heartbeats to a fellow candidate.
pub const BEAT: Duration = Duration::from_millis(250);
/// Between heartbeats to the other nodes, of which there may be hundreds.
pub const SLOW_BEAT: Duration = Duration::from_secs(1);
/// After this long with no sign of life, a fellow is down. Other nodes wait twice as long.
pub const SILENCE: Duration = Duration::from_millis(1500);
/// How long a node keeps its roles while its kernel runs and its agent does not. The kernel goes on
/// making associations that nobody has copies of, so a takeover would move clients.
pub const RESTART: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    /// It has had no time to answer.
    Awaited,
    /// Its kernel refuses connections, and this agent is too young to know what roles it has.
    Unheard,
    Live,
    /// Its kernel refuses connections, and its agent was heard lately.
    Restarting,
    Down,
}

#[derive(Debug)]
pub(super) struct Peer {
    /// The last one, however old.
    pub status: Arc<Status>,
    pub presence: Presence,
    /// Whether both nodes have a part in some balancer.
    pub fellow: bool,
    /// What this node has caught up on, and has followed ever since.
    pub copied: BTreeSet<BalancerId>,
    /// Changes whenever what was copied can no longer be trusted.
    pub epoch: u64,
    answer: Answer,
    /// When that came, or when the wait for one began.
    answered: Instant,
    heard: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
enum Answer {
    None,
    Heartbeat,
    Refusal,
}

impl Peer {
    pub fn new(now: Instant) -> Self {
        Self {
            status: Arc::default(),
            presence: Presence::Awaited,
            fellow: false,
            copied: BTreeSet::new(),
            epoch: 0,
            answer: Answer::None,
            answered: now,
            heard: None,
        }
    }

    pub fn start_over(&mut self) {
        self.copied.clear();
        self.epoch += 1;
    }

    pub fn hear(&mut self, now: Instant) {
        (self.answer, self.answered, self.heard) = (Answer::Heartbeat, now, Some(now));
    }

    /// A node that was down may have rebooted, and then its kernel has none of its roles.
    pub fn refuse(&mut self, now: Instant) {
        if self.presence != Presence::Down {
            (self.answer, self.answered) = (Answer::Refusal, now);
        }
    }

    /// Takes a time in which this node was not listening off the peer's silence.
    pub fn excuse(&mut self, pause: Duration, now: Instant) {
        if self.presence != Presence::Down {
            self.answered = now.min(self.answered + pause);
        }
    }

    pub fn await_again(&mut self, now: Instant) {
        if self.presence == Presence::Down {
            (self.answer, self.answered) = (Answer::None, now);
        }
    }

    /// `started` is when this agent did.
    pub fn presence_at(&self, now: Instant, started: Instant) -> Presence {
        let patience = if self.fellow { SILENCE } else { SILENCE * 2 };
        match (self.answer, self.heard) {
            _ if now - self.answered >= patience => Presence::Down,
            (Answer::None, _) => Presence::Awaited,
            (Answer::Heartbeat, _) => Presence::Live,
            (Answer::Refusal, Some(heard)) if now - heard < RESTART => Presence::Restarting,
            (Answer::Refusal, None) if now - started < RESTART => Presence::Unheard,
            (Answer::Refusal, _) => Presence::Down,
        }
    }

    /// Its config may group the balancers otherwise. Then its strongest claim counts for all.
    pub fn standing(&self, seat: &Seat) -> Option<Standing> {
        seat.ids().filter_map(|id| self.status.standings.get(&id).copied()).max_by_key(|it| it.term)
    }
}
