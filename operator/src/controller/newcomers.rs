//! Holds back a new balancer's first status while it would only say that the agents are at work.
//!
//! Most are Ready a moment later. In a burst, two more writes for each would be most of the API server's work.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::decide::StatusUpdate;
use crate::world::BalancerId;

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Newcomers {
    /// When each one's status is written, whatever it says. `None` once that write was due: if it fails, its retry
    /// must not wait again.
    deadlines: BTreeMap<BalancerId, Option<Instant>>,
}

impl Newcomers {
    /// Takes the patch out of an update that can wait.
    pub fn hold_back(&mut self, update: &mut StatusUpdate, now: Instant) {
        if !update.is_interim {
            self.deadlines.remove(&update.id);
            return;
        }
        let deadline = self.deadlines.entry(update.id.clone()).or_insert(Some(now + PATIENCE));
        *deadline = deadline.filter(|deadline| now < *deadline);
        if deadline.is_some() {
            update.patch = None;
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.values().flatten().copied().min()
    }

    /// Those whose statuses must be computed again.
    pub fn overdue(&self, now: Instant) -> impl Iterator<Item = BalancerId> {
        self.deadlines.iter().filter(move |(_, at)| at.is_some_and(|at| at <= now)).map(|(id, _)| id.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decide::StatusPatch;
    use crate::world::{Key, Kind};

    #[test]
    fn an_interim_status_waits_until_its_deadline_and_any_other_does_not() {
        let (mut newcomers, start) = (Newcomers::default(), Instant::now());
        let id = |name| BalancerId::new(Kind::UdpBalancer, Key::new("shop", name));
        let is_written = |newcomers: &mut Newcomers, name, is_interim, now| {
            let patch = Some(StatusPatch { body: serde_json::Value::Null, events: Vec::new() });
            let mut update = StatusUpdate { id: id(name), gauges: None, patch, is_interim };
            newcomers.hold_back(&mut update, now);
            update.patch.is_some()
        };
        assert!(!is_written(&mut newcomers, "quick", true, start));
        assert!(!is_written(&mut newcomers, "slow", true, start));
        assert!(is_written(&mut newcomers, "quick", false, start + PATIENCE / 2));
        assert!(!is_written(&mut newcomers, "slow", true, start + PATIENCE / 2));

        assert_eq!(newcomers.next_deadline(), Some(start + PATIENCE));
        assert!(newcomers.overdue(start + PATIENCE).eq([id("slow")]));
        assert!(is_written(&mut newcomers, "slow", true, start + PATIENCE));
        assert_eq!(newcomers.next_deadline(), None);

        assert!(is_written(&mut newcomers, "slow", true, start + PATIENCE), "a failed write's retry waits");
        assert_eq!(newcomers.overdue(start + PATIENCE).count(), 0);
        assert!(is_written(&mut newcomers, "slow", false, start + PATIENCE));
        assert!(newcomers.deadlines.is_empty());
    }
}
