//! Notices this node's pods that send ICMP "port unreachable" while they are not ready. The operator
//! ends the drain of those that are terminating, and the agent stops vouching for the others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::desired::{BackendState, Place};
use ulb_core::plan::{Placed, PlacedBalancers};
use ulb_layout::BackendId;

use crate::engine::{Counters, Snapshot};
use crate::presence::Vouched;

const POLL_EVERY: Duration = Duration::from_millis(100);

/// The addresses of the pods whose port is closed, by VNI.
pub type ClosedPorts = BTreeMap<u32, BTreeSet<IpAddr>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Suspect {
    vni: u32,
    address: IpAddr,
    id: BackendId,
}

#[derive(Default)]
struct Suspects {
    /// For the balancers that have any.
    by_uid: BTreeMap<String, Vec<Suspect>>,
    /// What they were found in.
    placed: PlacedBalancers,
    marked: BTreeSet<IpAddr>,
}

impl Suspects {
    fn follow(&mut self, placed: &PlacedBalancers, node: &str, marked: BTreeSet<IpAddr>) {
        if marked != self.marked {
            *self = Self { marked, ..Self::default() };
        }
        for change in placed.changes_since(&self.placed) {
            let found =
                Vec::from_iter(change.new.into_iter().flat_map(|it| suspects(it, node, &self.marked)));
            if found.is_empty() {
                self.by_uid.remove(change.key);
            } else {
                self.by_uid.insert(change.key.clone(), found);
            }
        }
        self.placed = placed.clone();
    }
}

pub async fn follow(
    counters: Counters,
    mut snapshots: watch::Receiver<Arc<Snapshot>>,
    mut vouched: watch::Receiver<Vouched>,
    node: String,
    closed: watch::Sender<ClosedPorts>,
) -> Result<()> {
    // Each suspect's count of errors when it stopped being ready.
    let mut baselines = BTreeMap::new();
    let mut suspects = Suspects::default();
    loop {
        let snapshot = snapshots.borrow_and_update().clone();
        let marked = vouched.borrow_and_update().values().flatten().copied().collect();
        let (before, mut found) = (std::mem::take(&mut baselines), ClosedPorts::new());
        suspects.follow(&snapshot.placed, &node, marked);
        for &suspect in suspects.by_uid.values().flatten() {
            let count = counters.backend(suspect.id)?.port_unreachable;
            let baseline = before.get(&suspect).copied().unwrap_or(count);
            baselines.insert(suspect, baseline);
            if count > baseline {
                found.entry(suspect.vni).or_default().insert(suspect.address);
            }
        }
        closed.send_if_modified(|told| std::mem::replace(told, found) != *told);
        tokio::time::sleep(POLL_EVERY).await;
        if baselines.is_empty() {
            tokio::select! {
                changed = snapshots.changed() => changed?,
                changed = vouched.changed() => changed?,
            }
        }
    }
}

/// The pods in `marked` are ready here, and unready in Kubernetes.
fn suspects<'a>(
    placed: &'a Placed,
    node: &'a str,
    marked: &'a BTreeSet<IpAddr>,
) -> impl Iterator<Item = Suspect> + 'a {
    let balancer = &placed.balancer;
    // Most ports of a range are closed at any time, while the others are in use.
    let groups = placed.groups.iter().filter(|_| balancer.ports.iter().all(|ports| ports.is_single()));
    groups.flat_map(|group| &group.backends).filter_map(move |placed| {
        let backend = &balancer.backends[placed.index];
        let is_unready = matches!(backend.state, BackendState::Draining | BackendState::Lingering)
            || marked.contains(&backend.address);
        (is_unready && matches!(&backend.place, Place::Node(own) if own == node)).then_some(Suspect {
            vni: balancer.vni,
            address: backend.address,
            id: placed.id,
        })
    })
}
