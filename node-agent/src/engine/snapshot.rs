//! What the engine has put into the maps, for the parts of the agent that follow it.

use std::sync::Arc;
use std::time::Duration;

use ulb_core::hooks::Needs;
use ulb_core::network::Network;
use ulb_core::plan::{PlacedBalancers, Plan};

/// What the last reconciliation left.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub placed: PlacedBalancers,
    pub network: Arc<Network>,
    pub needs: Needs,
    /// How long the last reconciliation that wrote anything took.
    pub last_change: Duration,
    /// How many reconciliations have written anything.
    pub changes: u64,
    pub failures: u64,
    /// How many reconciliations have copied associations for a take-over. The programs report none of those.
    pub transfers: u64,
}

impl Snapshot {
    /// The snapshot after a round. If its writes failed, `placed` and `plan` are `None`. `change` is how
    /// long the round took, if it wrote anything.
    pub(super) fn next(
        &self,
        placed: Option<&PlacedBalancers>,
        network: &Arc<Network>,
        plan: Option<&Plan>,
        change: Option<Duration>,
        failed: bool,
    ) -> Self {
        Self {
            placed: placed.unwrap_or(&self.placed).clone(),
            network: Arc::clone(network),
            needs: plan.map_or(&self.needs, |plan| &plan.needs).clone(),
            last_change: change.unwrap_or(self.last_change),
            changes: self.changes + u64::from(change.is_some()),
            failures: self.failures + u64::from(failed),
            transfers: self.transfers + u64::from(plan.is_some_and(|plan| !plan.transfers.is_empty())),
        }
    }
}
