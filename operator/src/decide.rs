//! Decides what the operator writes for its balancers. [`decide()`] is the only entry.
//!
//! ```text
//! resources ─▶ translate ─▶ intents ─▶ allocate ─▶ admit ─▶ config ─▶ agents
//!     ▲        (per kind)              addresses,  grants,              │
//!     │                                VNIs        conflicts            │
//!     └─────── status (per kind) ◀──────────────── reports ◀────────────┘
//! ```
//!
//! Only [`translate`] and [`status`] know the kinds of resource. For the Gateway API, [`attach`] comes before both.
//! The `BgpPeer`s have a stage of their own, [`peers`].
//! Nothing here does I/O or reads a clock.

// The stages, in the order in which they run.
mod attach;

mod translate;

mod allocate;

mod peers;

mod admit;

mod config;

mod status;

// What passes between the stages.
mod event;
mod fault;
mod inputs;
mod intent;
mod plan;
mod reserved;

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

pub use self::config::ConfigMapChanges;
pub use self::event::Event;
pub use self::inputs::Inputs;
pub use self::plan::{Plan, PlannedPool};
use self::reserved::ReservedRanges;
pub use self::status::{
    BalancerGauges, StatusPatch, StatusUpdate, gateway_api_at_uninstall, service_status_at_uninstall,
    udp_balancer_status_at_uninstall,
};
use crate::world::{BalancerId, Key, StaleBalancers};

/// What to write, and what to pass to the next call of [`decide`].
pub struct PendingWrites<'a> {
    pub plan: Plan,
    /// The agents' copies of the peers' passwords, if they are out of date.
    pub passwords: Option<Secret>,
    pub config_maps: ConfigMapChanges,
    /// The name of each pool whose status is out of date, with its patch.
    pub pool_statuses: Vec<(String, Value)>,
    /// The same for GatewayClasses.
    pub class_statuses: Vec<(Key, Value)>,
    /// The same for `BgpPeer`s.
    pub peer_statuses: Vec<(String, StatusPatch<String>)>,
    /// Warnings about the balancers' pods. Each is given once.
    pub pod_warnings: Vec<Event>,
    /// The balancers whose status [`Self::take_statuses`] has yet to compute.
    pub stale_statuses: BTreeSet<BalancerId>,
    /// When the next wait under `holdFor` ends. No watch will report that.
    pub next_hold_expiry: Option<Timestamp>,
    inputs: Inputs<'a>,
    is_retry: bool,
}

/// Recomputes what `stale` names, and takes the rest from the `last` plan. A new leader has none.
pub fn decide(inputs: Inputs<'_>, last: Option<Plan>, mut stale: StaleBalancers) -> PendingWrites<'_> {
    let Inputs { world, namespace, owner, now, .. } = inputs;
    stale.plan |= stale.config_maps && last.as_ref().is_some_and(|last| last.peers.awaits_port);
    let (mut plan, mut affected, replanned) = match last {
        Some(plan) if !stale.plan => (plan, BTreeSet::new(), false),
        last => {
            let mut plan = make_plan(inputs, last.as_ref());
            let changed = plan.changed_since(last.as_ref());
            stale.statuses.extend(plan.only_statuses_changed_since(last.as_ref()));
            stale.sessions |= last.as_ref().is_none_or(|last| plan.has_other_peers_than(last));
            plan.inherit_pod_faults(last);
            (plan, changed, true)
        }
    };
    affected.extend(plan.affected_by(&stale).cloned());
    if stale.holds {
        affected.extend(config::expired_holds(&plan, now).cloned());
    }

    // Pods change far more often than specs do, so they are followed without a new plan.
    let pods = config::refresh_pods(&mut plan, &affected, world, now);
    let (passwords, config_maps) = if replanned || pods.changed || stale.config_maps {
        (peers::password_change(&plan, inputs), config::config_map_changes(&plan, world, namespace, owner))
    } else {
        Default::default()
    };
    // A new address waits for the pass that follows the ledger's write, so these are left to that pass.
    let is_postponed = config_maps.ledger.is_some() && !stale.is_retry;
    let pool_statuses = if (replanned || stale.pool_statuses) && !is_postponed {
        status::pool_patches(&plan.pools, world, now)
    } else {
        Vec::new()
    };
    let class_statuses = if stale.class_statuses { status::class_patches(world, now) } else { Vec::new() };
    let peer_statuses =
        if replanned || stale.peer_statuses { status::peer_patches(&plan, inputs) } else { Vec::new() };
    let mut stale_statuses = stale.statuses;
    // The status of a route with several balancers is written under the id that names no Gateway.
    stale_statuses.extend(
        affected.iter().filter(|id| id.gateway.is_some()).map(|id| BalancerId::new(id.kind, id.key.clone())),
    );
    stale_statuses.extend(affected);
    let next_hold_expiry = config::next_hold_expiry(&plan);
    PendingWrites {
        plan,
        passwords,
        config_maps,
        pool_statuses,
        class_statuses,
        peer_statuses,
        pod_warnings: pods.warnings,
        stale_statuses,
        next_hold_expiry,
        inputs,
        is_retry: stale.is_retry,
    }
}

fn make_plan(inputs @ Inputs { world, settings, .. }: Inputs<'_>, last: Option<&Plan>) -> Plan {
    let previous = plan::previous_configs(last, world);
    let attachments = attach::attach(world, &previous);
    let intents = translate::translate(world, &attachments, settings);
    let reserved = ReservedRanges::new(world, settings);
    let (allocations, pools) =
        allocate::allocate(&intents, &previous, last.map(|last| &last.pools), &reserved, inputs);
    let (peer_configs, peers) = peers::admit(inputs, last, &previous);
    let admissions = admit::admit(allocations, &reserved, &peer_configs, inputs);
    config::build(admissions, pools, &previous, inputs)
        .with_attachments(attachments)
        .with_peers(peer_configs, peers)
}

impl PendingWrites<'_> {
    /// Computes stale statuses until `max_patches` of them need a write. They are computed on demand so
    /// that the caller can write the ConfigMaps first: new config must not wait for thousands of statuses.
    pub fn take_statuses(
        &mut self,
        max_patches: usize,
        hold_back: impl FnMut(&mut StatusUpdate),
    ) -> Vec<StatusUpdate> {
        let stale = std::iter::from_fn(|| self.stale_statuses.pop_first());
        status::updates(stale, max_patches, hold_back, self.is_retry, &self.plan, self.inputs)
    }
}
