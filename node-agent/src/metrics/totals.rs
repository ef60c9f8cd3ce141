//! Totals that never fall. The programs count by backend only, and a plain sum would shrink when a
//! backend goes, which Prometheus would take for a restart and show as a burst.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use ulb_core::collections::IdSet;
use ulb_core::plan::{Placed, PlacedBackend, PlacedBalancers};
use ulb_layout::{BackendCounters, BackendId};

pub struct Totals {
    /// By UID.
    balancers: BTreeMap<String, BalancerTotals>,
    followed: PlacedBalancers,
    /// What was counted before this agent started, which its totals leave out.
    inherited: BTreeMap<BackendId, BackendCounters>,
}

pub struct BalancerTotals {
    pub placed: Arc<Placed>,
    pub total: BackendCounters,
    /// By the backend's name, so that both of a pod's addresses count as one. This and the next leave out what is still 0.
    backends: BTreeMap<String, BackendCounters>,
    last_read: BTreeMap<BackendId, BackendCounters>,
}

impl Totals {
    pub fn new(inherited: BTreeMap<BackendId, BackendCounters>) -> Self {
        Self { balancers: BTreeMap::new(), followed: PlacedBalancers::default(), inherited }
    }

    pub fn balancers(&self) -> impl Iterator<Item = &BalancerTotals> {
        self.balancers.values()
    }

    /// Takes a last reading of the backends that have gone.
    pub fn follow(
        &mut self,
        now: &PlacedBalancers,
        read: impl Fn(BackendId) -> Result<BackendCounters>,
    ) -> Result<()> {
        for change in now.changes_since(&self.followed) {
            let Some(placed) = change.new else {
                self.balancers.remove(change.key);
                continue;
            };
            let entry =
                self.balancers.entry(change.key.clone()).or_insert_with(|| BalancerTotals::new(placed));
            entry.move_to(placed, &mut self.inherited, &read)?;
        }
        self.followed = now.clone();
        Ok(())
    }

    /// Reads every backend.
    pub fn read_counters(&mut self, read: impl Fn(BackendId) -> Result<BackendCounters>) -> Result<()> {
        self.balancers.values_mut().try_for_each(|entry| entry.read_counters(|_| true, &read))
    }
}

impl BalancerTotals {
    fn new(placed: &Arc<Placed>) -> Self {
        let (backends, last_read) = Default::default();
        Self { placed: Arc::clone(placed), total: BackendCounters::default(), backends, last_read }
    }

    /// Each backend's total, by its name.
    pub fn backends(&self) -> BTreeMap<&str, BackendCounters> {
        names(&self.placed)
            .map(|(_, name)| (name, self.backends.get(name).copied().unwrap_or_default()))
            .collect()
    }

    fn move_to(
        &mut self,
        placed: &Arc<Placed>,
        inherited: &mut BTreeMap<BackendId, BackendCounters>,
        read: impl Fn(BackendId) -> Result<BackendCounters>,
    ) -> Result<()> {
        let ids = || placed.groups.iter().flat_map(|group| &group.backends).map(|backend| backend.id);
        let staying: IdSet = ids().collect();
        self.read_counters(|id| !staying.contains(id), read)?;
        self.last_read.retain(|id, _| staying.contains(*id));
        self.last_read.extend(ids().filter_map(|id| inherited.remove_entry(&id)));
        if !self.backends.is_empty() {
            let staying: HashSet<_> = names(placed).map(|(_, name)| name).collect();
            self.backends.retain(|name, _| staying.contains(name.as_str()));
        }
        self.placed = Arc::clone(placed);
        Ok(())
    }

    fn read_counters(
        &mut self,
        is_due: impl Fn(BackendId) -> bool,
        read: impl Fn(BackendId) -> Result<BackendCounters>,
    ) -> Result<()> {
        let backends = self.placed.groups.iter().flat_map(|group| &group.backends);
        for &PlacedBackend { id, index, .. } in backends.filter(|backend| is_due(backend.id)) {
            let now = read(id)?;
            let last = self.last_read.get(&id).copied().unwrap_or_default();
            if now == last {
                continue;
            }
            self.last_read.insert(id, now);
            let name = self.placed.balancer.backends[index].name.clone();
            for total in [self.backends.entry(name).or_default(), &mut self.total] {
                add_growth(total, last, now);
            }
        }
        Ok(())
    }
}

fn names(placed: &Placed) -> impl Iterator<Item = (BackendId, &str)> {
    let backends = placed.groups.iter().flat_map(|group| &group.backends);
    backends.map(|backend| (backend.id, placed.balancer.backends[backend.index].name.as_str()))
}

fn add_growth(total: &mut BackendCounters, last: BackendCounters, now: BackendCounters) {
    // A counter that fell was wiped.
    let growth = |last: u64, now: u64| now.checked_sub(last).unwrap_or(now);
    total.packets_to += growth(last.packets_to, now.packets_to);
    total.bytes_to += growth(last.bytes_to, now.bytes_to);
    total.packets_from += growth(last.packets_from, now.packets_from);
    total.bytes_from += growth(last.bytes_from, now.bytes_from);
}
