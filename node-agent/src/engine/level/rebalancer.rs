//! Moves a balancer's clients until its backends are level.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::broadcast;
use tracing::info;
use ulb_core::level::{FairShares, Move, Run, Selection, Targets};
use ulb_core::plan::Placed;
use ulb_core::portable::Association;
use ulb_layout::table::Value;
use ulb_layout::{GroupId, TableUpdate};

use super::{census, is_first_home};
use crate::engine::Replica;

/// Clients move once in this time, because each batch costs a walk over the reply records.
const BEAT: Duration = Duration::from_secs(1);

/// An association as it was, and the digest of its new backend.
pub type Moved = (Association, u64);

/// Clones share their state.
#[derive(Clone)]
pub struct Rebalancer {
    pub(super) replica: Replica,
    ledger: Ledger,
}

/// By UID.
#[derive(Clone, Default)]
pub(in crate::engine) struct Ledger(Arc<Mutex<BTreeMap<String, Account>>>);

#[derive(Default)]
struct Account {
    is_claimed: bool,
    moved: u64,
}

/// The sole right to move one balancer's clients.
pub struct Claim {
    rebalancer: Rebalancer,
    uid: String,
}

/// How a run has ended.
pub struct Outcome {
    pub moved: u64,
    /// False if it was cut short.
    pub is_done: bool,
}

impl Rebalancer {
    pub(in crate::engine) fn new(replica: Replica, ledger: Ledger) -> Self {
        Self { replica, ledger }
    }

    pub fn is_in_charge_of(&self, placed: &Placed) -> Result<bool> {
        is_first_home(&self.replica.inspector.maps, placed)
    }

    /// Blocks while it counts.
    pub fn targets(&self, placed: &Placed) -> Result<Targets> {
        let census = census(&self.replica.inspector.maps, placed.groups.iter().map(|group| group.family))?;
        Ok(fair_shares(placed).into_iter().map(|(group, shares)| (group, shares.targets(&census))).collect())
    }

    /// `None` while the balancer's clients are being moved.
    pub fn claim(&self, uid: &str) -> Option<Claim> {
        let was_claimed =
            std::mem::replace(&mut self.ledger().entry(uid.into()).or_default().is_claimed, true);
        (!was_claimed).then(|| Claim { rebalancer: self.clone(), uid: uid.into() })
    }

    /// How many of the balancer's clients this agent has moved.
    pub fn moved(&self, uid: &str) -> u64 {
        self.ledger().get(uid).map_or(0, |account| account.moved)
    }

    fn ledger(&self) -> MutexGuard<'_, BTreeMap<String, Account>> {
        self.ledger.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn placed(&self, uid: &str) -> Option<Arc<Placed>> {
        self.replica.inspector.snapshot.borrow().placed.get(uid).cloned()
    }

    fn select(&self, mut selection: Selection) -> Result<Vec<Move>> {
        self.replica.inspector.maps.walk_associations(|key, value| {
            selection.offer(key, value);
            Ok(())
        })?;
        Ok(selection.into_moves())
    }

    /// Returns how many clients it moved. Each keeps its age, its frontend and its learned ids. Under SNAT it gets a new port with its next
    /// packet, since a mapping counts for one server only.
    fn carry_out(&self, moves: &[Move]) -> Result<usize> {
        let (replica, ids) = (&self.replica, self.replica.id_map());
        let (mut updates, mut attempts) = (Vec::new(), Vec::new());
        for &Move { client, from, to } in moves {
            let Some(old) = replica.inspector.maps.association(&client)?.filter(|it| it.backend() == from)
            else {
                continue;
            };
            let Some(mut moved) = ids.to_portable(&client, old).zip(ids.backend_identity(to)) else {
                continue;
            };
            // Without its ids, an idle client would be led back by an association that it left at an earlier address.
            if ids.learns_ids(client.group()) {
                moved.0.ids = replica.inspector.learned_ids(&client, old)?;
            }
            let new = Value::new(to, old.frontend(), old.tick(), old.established());
            updates.push(TableUpdate { previous: from, ..TableUpdate::new(client, new) });
            attempts.push((moved, to));
        }
        replica.merge(&mut updates)?;
        let done =
            attempts.into_iter().zip(updates).filter(|((_, to), result)| result.value.backend() == *to);
        let moved: Arc<[Moved]> = done.map(|((moved, _), _)| moved).collect();
        moves.iter().for_each(|it| replica.note_replaced(it.client.group()));
        let successors = Vec::from_iter(moved.iter().map(|&(old, backend)| old.moved_to(backend)));
        replica.adopt_ids(&ids, &successors)?;
        // Where replication listens, it revokes the reply records, on whichever node they are.
        if let Err(broadcast::error::SendError(moved)) = replica.moved.send(Arc::clone(&moved)) {
            replica.revoke(moved.iter().map(|(old, _)| *old))?;
        }
        Ok(moved.len())
    }
}

impl Claim {
    /// Blocks until the balancer is level, or as many clients have moved as `targets` asks for. It ends early if the
    /// shares are no longer those of `placed`, this node is no longer in charge, or `goes_on` says no.
    pub fn run(
        &self,
        (placed, targets): (&Placed, Targets),
        clients_per_second: u32,
        goes_on: impl Fn(&Placed) -> bool,
    ) -> Result<Outcome> {
        let (Self { rebalancer, uid }, batch_size) = (self, clients_per_second as usize);
        let shares = fair_shares(placed);
        let current = || match rebalancer.placed(uid).filter(|now| goes_on(now) && fair_shares(now) == shares)
        {
            Some(placed) => Ok(rebalancer.is_in_charge_of(&placed)?.then_some(placed)),
            None => anyhow::Ok(None),
        };
        let (mut run, mut counted, mut moved) = (Run::new(&targets, batch_size), Some(targets), 0);
        let is_done = 'run: loop {
            let mut beat_ends = Instant::now() + BEAT;
            let Some(placed) = current()? else { break false };
            let targets = counted.take().map_or_else(|| rebalancer.targets(&placed), Ok)?;
            let Some(selection) = run.plan(targets, placed.balancer.algorithm) else { break true };
            let moves = rebalancer.select(selection)?;
            for batch in moves.chunks(batch_size) {
                if current()?.is_none() {
                    break 'run false;
                }
                let count = rebalancer.carry_out(batch)? as u64;
                rebalancer.ledger().entry(uid.clone()).or_default().moved += count;
                moved += count;
                run.note(batch);
                std::thread::sleep(beat_ends.saturating_duration_since(Instant::now()));
                beat_ends = Instant::now() + BEAT;
            }
            if moves.is_empty() || run.is_done() {
                break true;
            }
        };
        if let Some(Placed { balancer, .. }) = rebalancer.placed(uid).as_deref().filter(|_| moved > 0) {
            info!(
                namespace = balancer.namespace,
                name = balancer.name,
                moved,
                "moved clients to level the backends"
            );
        }
        Ok(Outcome { moved, is_done })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Self { rebalancer, uid } = self;
        let mut ledger = rebalancer.ledger();
        ledger.entry(uid.clone()).or_default().is_claimed = false;
        ledger.retain(|uid, account| account.is_claimed || rebalancer.placed(uid).is_some());
    }
}

fn fair_shares(placed: &Placed) -> BTreeMap<GroupId, FairShares> {
    placed.groups.iter().map(|group| (group.id, FairShares::of(placed, group))).collect()
}
