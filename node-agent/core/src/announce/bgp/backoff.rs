//! How long to wait before the next connection.

use std::time::Duration;

use ulb_layout::mix;

const FIRST: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    /// A try costs one packet, and a router that is restarting should not wait long for the next.
    Unreachable,
    /// The router takes the connection and ends it. Each try fills its log, and someone has to act.
    Rejected,
}

impl Setback {
    fn longest_wait(self) -> Duration {
        match self {
            Self::Unreachable => Duration::from_secs(4),
            Self::Rejected => Duration::from_secs(16),
        }
    }
}

/// Each kind of setback has its own count, since a starting router first refuses connections, and then
/// closes them until it has read its configuration.
pub(super) struct Backoff {
    counts: [u32; 2],
    random: u64,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { counts: [0; 2], random: seed }
    }

    pub fn reset(&mut self) {
        self.counts = [0; 2];
    }

    pub fn next(&mut self, setback: Setback) -> Duration {
        let count = &mut self.counts[setback as usize];
        let wait = (FIRST * (1 << *count)).min(setback.longest_wait());
        *count += u32::from(wait < setback.longest_wait());
        self.jitter(wait)
    }

    /// Takes off up to a quarter (RFC 4271, section 10).
    pub fn jitter(&mut self, time: Duration) -> Duration {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        time - time * (mix(self.random) % 256) as u32 / 1024
    }
}
