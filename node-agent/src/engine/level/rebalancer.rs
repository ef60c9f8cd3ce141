//! Moves a balancer's clients until its backends are level.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::broadcast;
use tracing::info;
use ulb_core::level::{FairShares, Move, Selection, Target};
use ulb_core::plan::Placed;
use ulb_core::portable::Association;
use ulb_layout::table::Value;
use ulb_layout::{GroupId, TableUpdate};

use super::{census, is_first_home};
use crate::engine::Replica;

/// Clients move once in this time, because each batch costs a walk over the reply records.
const BEAT: Duration = Duration::from_secs(1);
/// Clients come, go and wake up meanwhile, so a plan is good for this many batches.
const BATCHES_PER_PLAN: usize = 10;

/// An association as it was, and the digest of its new backend.
pub type Moved = (Association, u64);
type Targets = BTreeMap<GroupId, Vec<Target>>;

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

    fn select(&self, targets: &Targets, most: usize) -> Result<Vec<Move>> {
        let mut selection = Selection::new(targets, most);
        self.replica.inspector.maps.walk_associations(|key, value| {
            selection.offer(key, value);
            Ok(())
        })?;
        Ok(selection.into_moves())
    }

    /// Returns how many clients it moved. Each keeps its age and its frontend. Under SNAT it gets a new port with its next
    /// packet, since a mapping counts for one server only.
    fn carry_out(&self, moves: &[Move]) -> Result<usize> {
        let (replica, ids) = (&self.replica, self.replica.id_map());
        let (mut updates, mut attempts) = (Vec::new(), Vec::new());
        for &Move { client, from, to } in moves {
            let Some(old) = replica.inspector.maps.association(&client)?.filter(|it| it.backend() == from)
            else {
                continue;
            };
            let Some(moved) = ids.to_portable(&client, old).zip(ids.backend_identity(to)) else { continue };
            let new = Value::new(to, old.frontend(), old.tick(), old.established());
            updates.push(TableUpdate { previous: from, ..TableUpdate::new(client, new) });
            attempts.push((moved, to));
        }
        replica.merge(&mut updates)?;
        let done =
            attempts.into_iter().zip(updates).filter(|((_, to), result)| result.value.backend() == *to);
        let moved: Arc<[Moved]> = done.map(|((moved, _), _)| moved).collect();
        replica.note_replaced();
        // Where replication listens, it revokes the reply records, on whichever node they are.
        if let Err(broadcast::error::SendError(moved)) = replica.moved.send(Arc::clone(&moved)) {
            replica.revoke(moved.iter().map(|(old, _)| *old))?;
        }
        Ok(moved.len())
    }
}

impl Claim {
    /// Blocks until the balancer is level, this node is no longer in charge, or `goes_on` says no. Returns how many
    /// clients it moved.
    pub fn run(&self, clients_per_second: u32, goes_on: impl Fn(&Placed) -> bool) -> Result<u64> {
        let (Self { rebalancer, uid }, batch_size) = (self, clients_per_second as usize);
        let current = || match rebalancer.placed(uid).filter(|placed| goes_on(placed)) {
            Some(placed) => Ok(rebalancer.is_in_charge_of(&placed)?.then_some(placed)),
            None => anyhow::Ok(None),
        };
        let (mut moved, mut planned_for, mut budget) = (0, None, 0);
        while let Some(placed) = current()? {
            let (shares, targets) = (Some(fair_shares(&placed)), rebalancer.targets(&placed)?);
            // Clients that come and go always leave something to move, so a run ends with the number that it first found.
            let needed = targets.values().flatten().map(|target| target.excess() as usize).sum();
            budget = if planned_for == shares { budget.min(needed) } else { needed };
            planned_for = shares;
            if budget == 0 {
                break;
            }
            let moves = rebalancer.select(&targets, budget.min(batch_size * BATCHES_PER_PLAN))?;
            if moves.is_empty() {
                break;
            }
            for batch in moves.chunks(batch_size) {
                let started = Instant::now();
                if current()?.map(|placed| fair_shares(&placed)) != planned_for {
                    planned_for = None;
                    break;
                }
                let count = rebalancer.carry_out(batch)? as u64;
                rebalancer.ledger().entry(uid.clone()).or_default().moved += count;
                (moved, budget) = (moved + count, budget - batch.len());
                std::thread::sleep(BEAT.saturating_sub(started.elapsed()));
            }
        }
        if let Some(Placed { balancer, .. }) = rebalancer.placed(uid).as_deref().filter(|_| moved > 0) {
            info!(
                namespace = balancer.namespace,
                name = balancer.name,
                moved,
                "moved clients to level the backends"
            );
        }
        Ok(moved)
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

pub(super) fn fair_shares(placed: &Placed) -> BTreeMap<GroupId, FairShares> {
    placed.groups.iter().map(|group| (group.id, FairShares::of(placed, group))).collect()
}
