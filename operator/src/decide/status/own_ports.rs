//! Finds the backends that get no block of a range with `portsPerBackend`.

use std::collections::{BTreeMap, BTreeSet};

use ulb_crds::FaultReason;
use ulb_crds::config::BalancerConfig;
use ulb_crds::endpoints::EndpointHealth;
use ulb_crds::pods::SERVER_ID_ANNOTATION;

use crate::decide::fault::{Fault, some_of};
use crate::world::{Key, World};

/// A static backend without a block is refused instead.
pub fn unassigned(world: &World, config: &BalancerConfig) -> Option<Fault> {
    let (blocks, range) = config
        .ports
        .iter()
        .filter_map(|port| Some((port.blocks()?, port)))
        .min_by_key(|(blocks, _)| *blocks)?;
    let (mut nameless, mut beyond, mut ready) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    for service in config.services() {
        for endpoint in world.endpoints_of(&service).into_iter().filter(|it| !it.terminating) {
            let Some(pod) = &endpoint.pod else {
                nameless.insert(endpoint.address.to_string());
                continue;
            };
            let metadata = world.pod_metadata.get(&Key::new(&service.namespace, &pod.name));
            match config.pods.named.get(&pod.uid).and_then(|it| it.server_id) {
                // The pod watch has not delivered it yet.
                None if metadata.is_none_or(|it| it.uid != pod.uid) => {}
                None => _ = nameless.insert(pod.name.clone()),
                Some(id) if id >= blocks => _ = beyond.insert((id, pod.name.clone())),
                Some(id) if endpoint.health == EndpointHealth::Ready => {
                    ready.entry(id).or_insert_with(BTreeSet::new).insert(pod.name.clone());
                }
                Some(_) => {}
            }
        }
    }
    if !nameless.is_empty() {
        let message = format!(
            "These backends have no server id, and so none of the ports {range}: {}. Run them as a StatefulSet, or give \
             each pod the annotation {SERVER_ID_ANNOTATION}.",
            some_of(&nameless, ", ")
        );
        return Some(Fault::new(FaultReason::NoServerId, message));
    }
    if !beyond.is_empty() {
        let message = format!(
            "The ports {range} have blocks only for the server ids below {blocks}, so these pods have none: {}. Raise \
             endPort, or run fewer pods.",
            some_of(beyond.iter().map(|(id, name)| format!("{name} (id {id})")), ", ")
        );
        return Some(Fault::new(FaultReason::TooFewPorts, message));
    }
    let (id, rivals) = ready.into_iter().find(|(_, pods)| pods.len() > 1)?;
    let message = format!(
        "Pods {} have the server id {id}, and only one of them gets its ports. Give each its own {SERVER_ID_ANNOTATION}.",
        some_of(&rivals, " and ")
    );
    Some(Fault::new(FaultReason::SharedServerId, message))
}
