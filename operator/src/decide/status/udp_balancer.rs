//! The status writer for `UdpBalancer`.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use ulb_crds::{Summary, UdpBalancerStatus, condition};

use super::conditions::Conditions;
use super::evaluate::BalancerStatus;
use super::events;
use super::patch::StatusPatch;
use crate::decide::fault::some_of;
use crate::world::{BalancerId, CachedUdpBalancer, World};

/// Returns `None` if the resource already has this status.
pub fn patch(
    id: &BalancerId,
    status: &BalancerStatus<'_>,
    world: &World,
    now: Timestamp,
) -> Option<StatusPatch> {
    let resource = world.udp_balancers.get(&id.key)?;
    let wanted = resource_status(status, resource, now);
    if wanted == resource.status {
        return None;
    }
    let events = events::of_changes(id, &resource.uid, &resource.status.conditions, &wanted.conditions);
    let mut status = json!(wanted);
    // A merge patch keeps the old value of an omitted field, so these get an explicit null.
    for field in ["addresses", "announcingNode", "routingNodes"] {
        status[field] = status[field].take();
    }
    // The resource version makes the patch fail after an edit, so no status describes another spec.
    let body = json!({"metadata": {"resourceVersion": resource.resource_version}, "status": status});
    Some(StatusPatch { body, events })
}

/// A patch that clears the status, but for addresses from a pool: a later install must give the same ones.
pub fn at_uninstall(resource: &CachedUdpBalancer) -> Value {
    let mut conditions = resource.status.conditions.iter();
    let Some(assigned) = conditions.find(|it| it.type_ == condition::ADDRESSES_ASSIGNED) else {
        return json!({"status": null});
    };
    let mut status = json!(resource.status);
    for (field, value) in status.as_object_mut().into_iter().flatten() {
        match field.as_str() {
            "addresses" => {}
            "conditions" => *value = json!([assigned]),
            _ => *value = Value::Null,
        }
    }
    json!({"status": status})
}

fn resource_status(
    status: &BalancerStatus<'_>,
    resource: &CachedUdpBalancer,
    now: Timestamp,
) -> UdpBalancerStatus {
    let &BalancerStatus { backends, nodes, .. } = status;
    let held = status.assignment.map(|assignment| assignment.addresses.as_slice());
    // A holder's status keeps its addresses even while nothing runs there.
    let addresses = held.filter(|_| !status.is_running).unwrap_or(status.addresses);
    let mut conditions =
        Conditions { old: &resource.status.conditions, generation: Some(resource.generation), now }
            .of_balancer(status);
    // This condition vouches for the addresses in the status, and an earlier spec may run on others.
    conditions.retain(|it| it.type_ != condition::ADDRESSES_ASSIGNED || held == Some(addresses));
    UdpBalancerStatus {
        observed_generation: Some(resource.generation),
        conditions,
        addresses: addresses.iter().map(ToString::to_string).collect(),
        backends: Some(backends),
        nodes: Some(nodes),
        announcing_node: status.announcing_node.map(str::to_owned),
        routing_nodes: status.routing_nodes,
        vni: Some(status.vni),
        affinity_generation: status.affinity_generation.or(resource.status.affinity_generation),
        summary: Some(Summary {
            addresses: some_of(addresses, ","),
            ports: some_of(status.ports, ","),
            backends: format!("{}/{}", backends.ready, backends.total),
            nodes: format!("{}/{}", nodes.programmed, nodes.total),
        }),
    }
}
