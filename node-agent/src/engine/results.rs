//! Publishes what a round has programmed, and logs what has changed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use tracing::{error, info};
use ulb_core::collections::SharedMap;
use ulb_core::desired::{Balancers, Desired};
use ulb_core::plan::Plan;
use ulb_core::programmed::{BalancerResult, Programmed};

use super::attach::Attacher;
use crate::channel::Publisher;

#[derive(Default)]
pub struct Results {
    pub programmed: Publisher<Programmed>,
    /// The balancers of the last plan.
    planned: Balancers,
    /// The UIDs of those that it refused or had no config for. Their results can change while their configs don't.
    unsettled: BTreeSet<String>,
}

impl Results {
    /// With no `plan`, the writes failed, and each balancer is at best as it was.
    pub fn publish(
        &mut self,
        desired: &Desired,
        plan: Option<&Plan>,
        attacher: &Attacher,
        problem: Option<String>,
    ) {
        let last = self.programmed.borrow().clone();
        let known = last.as_deref().cloned().unwrap_or_default();
        let mut balancers = known.balancers.clone();
        if let Some(plan) = plan {
            self.update(&mut balancers, desired, plan);
        }
        let now = Programmed {
            uplinks: attacher.uplinks(),
            overtaken: attacher.overtaken(),
            balancers,
            held_back: plan.map_or_else(|| known.held_back.clone(), |plan| held_back(desired, plan)),
            unresolved: plan.map_or(known.unresolved, |plan| plan.needs.unresolved),
            keys: plan.map_or(known.keys, |_| desired.cluster.as_ref().map(|cluster| cluster.keys)),
            problem,
        };
        if last.as_deref() != Some(&now) {
            log_changes(desired, &known, &now);
            self.programmed.send_replace(Some(Arc::new(now)));
        }
    }

    fn update(&mut self, results: &mut SharedMap<String, BalancerResult>, desired: &Desired, plan: &Plan) {
        let changed = desired.balancers.changes_since(&self.planned).map(|change| change.key);
        for uid in changed.chain(&self.unsettled).chain(plan.refused.keys()) {
            if let Some(balancer) = desired.balancers.get(uid) {
                let result = plan
                    .refused
                    .get(uid)
                    .map_or_else(|| Ok(balancer.revision.clone()), |why| Err(why.to_string()));
                results.insert(uid.clone(), BalancerResult { vni: balancer.vni, result });
            } else if !desired.unconfigured.contains(uid) {
                results.remove(uid);
            }
        }
        self.planned = desired.balancers.clone();
        self.unsettled = plan.refused.keys().chain(&desired.unconfigured).cloned().collect();
    }
}

fn held_back(desired: &Desired, plan: &Plan) -> BTreeSet<(u32, IpAddr)> {
    if plan.needs.held_back.is_empty() {
        return BTreeSet::new();
    }
    let announced = desired.balancers.values().filter(|balancer| balancer.announce);
    let addresses =
        announced.flat_map(|balancer| balancer.vips.iter().map(|vip| (balancer.vni, vip.address)));
    addresses.filter(|(_, address)| plan.needs.held_back.contains(address)).collect()
}

fn log_changes(desired: &Desired, last: &Programmed, now: &Programmed) {
    match &now.problem {
        _ if now.problem == last.problem => {}
        Some(problem) => error!("{problem}"),
        None => info!("the data plane is in order again"),
    }
    for change in now.balancers.diff_by(&last.balancers, BalancerResult::eq) {
        let Some((balancer, outcome)) = desired.balancers.get(change.key).zip(change.new) else { continue };
        let (namespace, name) = (&balancer.namespace, &balancer.name);
        match &outcome.result {
            Ok(revision) => info!(namespace, name, revision, "programmed a balancer"),
            Err(why) => error!(namespace, name, "can't program a balancer: {why}"),
        }
    }
}
