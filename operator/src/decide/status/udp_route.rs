//! The status writer for UDPRoutes. It has an entry for each parent, and other controllers' stay as they are.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use ulb_crds::FaultReason;
use ulb_crds::condition::{BACKENDS_AVAILABLE, NODES_FIT, PEERS_FOUND, READY, REPLIES_TRANSLATED};
use ulb_crds::gateway::condition::{ACCEPTED, RESOLVED_REFS};
use ulb_crds::gateway::{CONTROLLER, ParentStatus, UdpRoute};

use super::conditions::Conditions;
use super::evaluate::BalancerStatus;
use super::events;
use super::patch::StatusPatch;
use crate::decide::attach::{JudgedParent, JudgedRoute};
use crate::decide::event::Event;
use crate::decide::fault::{Fault, some_of};
use crate::world::{BalancerId, GatewayObject};

/// The API's limit.
const PARENTS: usize = 32;

/// Returns `None` if the route already has this status. One that is not `judged` loses ulb's entries.
pub fn patch<'a>(
    id: &BalancerId,
    route: &GatewayObject<UdpRoute>,
    judged: Option<&JudgedRoute>,
    evaluate: impl Fn(&BalancerId) -> Option<BalancerStatus<'a>>,
    now: Timestamp,
) -> Option<StatusPatch> {
    let old = Vec::from_iter(route.status.parents.iter().filter_map(own_entry));
    let (mut own, mut events) = (Vec::new(), Vec::<Event>::new());
    for (judged, parent) in judged.iter().flat_map(|judged| judged.parents.iter().map(move |it| (judged, it)))
    {
        let balancer =
            judged.balancers.iter().find(|it| it.gateway == parent.gateway && !parent.ports.is_empty());
        let status = balancer.and_then(|balancer| evaluate(&balancer.id));
        let old =
            old.iter().find(|old| old.parent_ref == parent.reference).map_or(&[][..], |old| &old.conditions);
        let conditions =
            conditions(judged, parent, status, &Conditions { old, generation: Some(route.generation), now });
        for event in events::of_changes(id, &route.uid, old, &conditions) {
            if events.iter().all(|other| other.message != event.message) {
                events.push(event);
            }
        }
        own.push(ParentStatus {
            parent_ref: parent.reference.clone(),
            controller_name: CONTROLLER.into(),
            conditions,
        });
    }
    let others = others(route);
    own.truncate(PARENTS.saturating_sub(others.len()));
    // Another controller may put the list in an order of its own, which is not worth a write.
    let is_current =
        own.len() + others.len() == route.status.parents.len() && own.iter().all(|it| old.contains(it));
    let parents = others.into_iter().chain(own.iter().map(|entry| json!(entry)));
    (!is_current).then(|| StatusPatch {
        body: route.status_patch(json!({"parents": Vec::from_iter(parents)})),
        events,
    })
}

pub fn at_uninstall(route: &GatewayObject<UdpRoute>) -> Option<Value> {
    let others = others(route);
    (others != route.status.parents).then(|| route.status_patch(json!({"parents": others})))
}

fn own_entry(entry: &Value) -> Option<ParentStatus> {
    ParentStatus::deserialize(entry).ok().filter(|entry| entry.controller_name == CONTROLLER)
}

fn others(route: &GatewayObject<UdpRoute>) -> Vec<Value> {
    route.status.parents.iter().filter(|entry| entry["controllerName"] != CONTROLLER).cloned().collect()
}

/// The API's two conditions, and then those of the balancer, since the two don't say that clients are served.
fn conditions(
    route: &JudgedRoute,
    parent: &JudgedParent,
    status: Option<BalancerStatus<'_>>,
    conditions: &Conditions<'_>,
) -> Vec<Condition> {
    let lost = some_of(parent.lost.iter().map(|(listener, older)| format!("{listener} (by {older})")), ", ");
    let taken = format!(
        "An older route takes the packets of the listener {lost}. Delete that route, or use another listener."
    );
    let attached = if lost.is_empty() {
        "The route is attached.".into()
    } else {
        format!("The route is attached. {taken}")
    };
    let mut all = vec![
        conditions.unless(ACCEPTED, parent.refusal.as_ref(), &attached),
        conditions.unless(RESOLVED_REFS, route.backends.unresolved.as_ref(), "Every backendRef is valid."),
    ];
    match status {
        Some(status) => {
            let shown = [READY, BACKENDS_AVAILABLE, NODES_FIT, PEERS_FOUND, REPLIES_TRANSLATED];
            let shown = if status.is_running { &shown[..] } else { &[READY] };
            all.extend(conditions.of_balancer(&status).into_iter().filter(|it| shown.contains(&&*it.type_)));
        }
        None if parent.refusal.is_some() => {}
        None => {
            let fault = if lost.is_empty() {
                Fault::new(
                    FaultReason::NotAccepted,
                    format!("Its listeners are refused: see the status of Gateway {}.", parent.gateway),
                )
            } else {
                Fault::new(FaultReason::Conflict, taken)
            };
            all.push(conditions.one(READY, Some(&fault), ""));
        }
    }
    all
}
