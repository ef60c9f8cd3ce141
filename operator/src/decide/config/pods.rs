//! Keeps the pods in each balancer's config up to date: their weights, server ids, drains and holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;
use ulb_crds::config::BalancerConfig;
use ulb_crds::endpoints::{Endpoint, EndpointHealth, Pod};
use ulb_crds::pods::{HeldServerId, PodConfig, Pods, SERVER_ID_ANNOTATION, WEIGHT_ANNOTATION, fits};
use ulb_crds::report::NodeReport;
use ulb_crds::{FaultReason, limits};

use super::holds::{self, ServingIds};
use crate::decide::event::{Event, EventType};
use crate::decide::fault::Fault;
use crate::decide::plan::Plan;
use crate::world::{BalancerId, Key, World};

/// A mistake in a pod template shows on every replica, so only the first few faults get an Event.
const MAX_FAULTS: usize = 3;

#[derive(Default)]
pub struct PodChanges {
    /// Whether any config changed.
    pub changed: bool,
    /// One for each fault that is new.
    pub warnings: Vec<Event>,
}

pub fn refresh_pods(
    plan: &mut Plan,
    balancers: &BTreeSet<BalancerId>,
    world: &World,
    now: Timestamp,
) -> PodChanges {
    let resolver = PodResolver { world, reports: world.reports_by_node(), now };
    let mut changes = PodChanges::default();
    for id in balancers {
        let Some(running) = plan.balancers.get_mut(id).and_then(|balancer| balancer.running.as_mut()) else {
            continue;
        };
        let config = &mut running.config;
        let (pods, faults) = resolver.resolve(config);
        changes.changed |= pods != config.pods;
        config.pods = pods;
        let known = plan.pod_faults.remove(id).unwrap_or_default();
        changes.warnings.extend(faults.iter().filter(|fault| !known.contains(fault)).map(|fault| Event {
            regarding: id.clone(),
            uid: world.gateway_api.route_uid(id).unwrap_or(&config.uid).into(),
            type_: EventType::Warning,
            reason: fault.reason.name().into(),
            message: fault.message.clone(),
        }));
        if !faults.is_empty() {
            plan.pod_faults.insert(id.clone(), faults);
        }
    }
    changes
}

#[derive(Clone, Copy)]
struct ListedPod<'a> {
    endpoint: &'a Endpoint,
    pod: &'a Pod,
    /// That of its Service, which need not be the balancer's.
    namespace: &'a str,
}

struct PodResolver<'a> {
    world: &'a World,
    reports: HashMap<&'a str, &'a NodeReport>,
    now: Timestamp,
}

impl PodResolver<'_> {
    /// Returns the new value of `config.pods`, and what is wrong with the pods.
    fn resolve(&self, config: &BalancerConfig) -> (Pods, Vec<Fault>) {
        if config.backends.is_static() {
            return Default::default();
        }
        let services = config.services().into_iter();
        let endpoints: Vec<_> = services.map(|key| (self.world.endpoints_of(&key), key.namespace)).collect();
        let mut listed: Vec<_> = (endpoints.iter())
            .flat_map(|(endpoints, namespace)| endpoints.iter().map(move |endpoint| (endpoint, namespace)))
            .filter_map(|(endpoint, namespace)| {
                Some(ListedPod { endpoint, pod: endpoint.pod.as_deref()?, namespace })
            })
            .collect();
        // The pods that the config already lists come first, so that they stay listed past the limit.
        listed.sort_by_key(|it| !config.pods.named.contains_key(&it.pod.uid));

        let (mut named, mut faults) = (BTreeMap::<_, PodConfig>::new(), Vec::new());
        for &ListedPod { endpoint, pod, namespace } in &listed {
            let known = named.get(&pod.uid).copied();
            let Some(mut found) = known.or_else(|| self.read(config, namespace, pod, &mut faults)) else {
                continue;
            };
            found.drained |= self.has_closed_its_port(config, endpoint, pod);
            if known.is_none() && named.len() == limits::NAMED_PODS && needs_entry(config, found) {
                faults.insert(0, too_many_pods());
                break;
            } else if needs_entry(config, found) {
                named.insert(pod.uid.clone(), found);
            }
        }
        if listed.is_empty() {
            // The agents remember the pods, whose clients are tied to these ids.
            named.clone_from(&config.pods.named);
        }
        let serving = serving_ids(&listed, &named, &mut faults);
        let held =
            config.hold_for.map(|hold_for| holds::held_ids(&config.pods.held, serving, hold_for, self.now));
        faults.dedup();
        faults.truncate(MAX_FAULTS);
        (Pods { named, held: held.unwrap_or_default() }, faults)
    }

    /// Reads a pod's annotations. Returns `None` for a new pod that the pod watch has not delivered yet.
    fn read(
        &self,
        config: &BalancerConfig,
        namespace: &str,
        pod: &Pod,
        faults: &mut Vec<Fault>,
    ) -> Option<PodConfig> {
        let last = config.pods.named.get(&pod.uid).copied();
        let metadata = self.world.pod_metadata.get(&Key::new(namespace, &pod.name));
        let Some(metadata) = metadata.filter(|metadata| metadata.uid == pod.uid) else { return last };
        let mut found = last.unwrap_or_default();
        match &metadata.weight {
            Some(Err(text)) => {
                faults.push(bad_annotation(pod, WEIGHT_ANNOTATION, text, limits::WEIGHT.into()))
            }
            Some(Ok(weight)) => found.weight = *weight,
            None => found.weight = PodConfig::default().weight,
        }
        let id_length = config.connection_id.server_id_length();
        let uses_server_ids = config.hold_for.is_some() || id_length.is_some() || config.has_own_ports();
        match metadata.server_id.as_ref().filter(|_| uses_server_ids) {
            Some(Err(text)) => {
                faults.push(bad_annotation(pod, SERVER_ID_ANNOTATION, text, limits::SERVER_ID))
            }
            Some(Ok(id)) => found.server_id = Some(*id),
            None => found.server_id = None,
        }
        if let Some((id, length)) = found.server_id.zip(id_length).filter(|&(id, length)| !fits(id, length)) {
            let message = format!(
                "Pod {} has the server id {id}, which no connection id can name with a serverIdLength of \
                 {length}. Lower the one or raise the other.",
                pod.name
            );
            faults.push(Fault::new(FaultReason::ServerIdTooLong, message));
        }
        Some(found)
    }

    fn has_closed_its_port(&self, config: &BalancerConfig, endpoint: &Endpoint, pod: &Pod) -> bool {
        let unreachable =
            self.reports.get(pod.node.as_str()).and_then(|report| report.port_unreachable.get(&config.vni));
        endpoint.terminating && unreachable.is_some_and(|addresses| addresses.contains(&endpoint.address))
    }
}

/// Whether the config must list such a pod. Agents assume the default for the others.
fn needs_entry(config: &BalancerConfig, pod: PodConfig) -> bool {
    config.hold_for.is_some() || pod != PodConfig::default()
}

/// The best pod that serves under each server id, in each family.
fn serving_ids(
    listed: &[ListedPod],
    named: &BTreeMap<String, PodConfig>,
    faults: &mut Vec<Fault>,
) -> ServingIds {
    let mut best_first = listed.to_vec();
    best_first.sort_by_key(|it| (it.endpoint.health, &it.pod.uid));
    let mut serving = ServingIds::new();
    for ListedPod { endpoint, pod, .. } in
        best_first.into_iter().filter(|it| it.endpoint.health != EndpointHealth::NotServing)
    {
        let Some(&PodConfig { server_id: Some(server_id), drained: false, .. }) = named.get(&pod.uid) else {
            continue;
        };
        let (name, node) = (pod.name.clone(), pod.node.clone());
        let held = HeldServerId { server_id, name, node, address: endpoint.address, since: None };
        let winner = serving.entry(held.key()).or_insert(held);
        if winner.name != pod.name && endpoint.health == EndpointHealth::Ready {
            let message = format!(
                "Pods {} and {} are both ready with the server id {server_id}, which can stand for only one. \
                 Give each its own {SERVER_ID_ANNOTATION}.",
                winner.name, pod.name
            );
            faults.push(Fault::new(FaultReason::SharedServerId, message));
        }
    }
    serving
}

fn bad_annotation(pod: &Pod, key: &str, text: &str, most: u64) -> Fault {
    let message = format!(
        "Pod {} has {text:?} in its annotation {key}, which is ignored. Write a number from 0 to {most}.",
        pod.name
    );
    Fault::new(FaultReason::BadAnnotation, message)
}

fn too_many_pods() -> Fault {
    let message = format!(
        "A balancer may have at most {} pods with a weight or a server id, or under holdFor. The others count \
         as having neither. Split the Service.",
        limits::NAMED_PODS
    );
    Fault::new(FaultReason::TooManyPods, message)
}
