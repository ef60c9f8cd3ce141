//! Cleans the nodes that should no longer run an agent. Forwarding outlives an agent by design, so
//! its going is not enough.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use k8s_openapi::api::core::v1::{self as core, Container, PodSpec, Toleration};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::ObjectMeta;

use super::fleet::Fleet;
use crate::settings::{COMPONENT_LABEL, NAME_LABEL, Settings};
use crate::world::{Component, Phase, World};

/// How long a pod that the node turned away stays to be read, before the next try.
const RETRY_AFTER: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Run `ulb-agent cleanup` on this node.
    Start(String),
    /// This node is clean, or gone: delete its report.
    Forget(String),
    DeletePod(String),
}

/// `used` holds the nodes where an agent has run since they were last cleaned.
pub fn steps(world: &World, fleet: &Fleet, used: &BTreeSet<String>, now: Timestamp) -> Vec<Step> {
    let pods = |component| world.pods.iter().filter(move |(_, pod)| pod.component == component);
    let agents = pods(Component::Agent).filter(|(_, pod)| pod.phase == Phase::Unfinished);
    let with_agent: HashSet<_> = agents.map(|(_, pod)| &pod.node).collect();
    let cleaners: BTreeMap<_, _> =
        pods(Component::Cleanup).map(|(key, pod)| (&pod.node, (key, pod))).collect();

    let mut steps = Vec::new();
    for name in used.iter().filter(|name| !fleet.contains(name) && !with_agent.contains(name)) {
        match (world.node(name), cleaners.get(name)) {
            (None, _) => steps.push(Step::Forget(name.clone())),
            (_, Some((_, pod))) if pod.phase == Phase::Succeeded && !pod.terminating => {
                steps.push(Step::Forget(name.clone()));
            }
            (Some(node), None) if node.ready => steps.push(Step::Start(name.clone())),
            _ => {}
        }
    }
    for (name, (key, pod)) in cleaners {
        let turned_away = pod.phase == Phase::Failed && now.duration_since(pod.created) >= RETRY_AFTER;
        if !pod.terminating && (turned_away || fleet.contains(name) || !used.contains(name)) {
            steps.push(Step::DeletePod(key.name.clone()));
        }
    }
    steps
}

/// An agent's pod, made to clean one node.
pub fn pod(settings: &Settings, node: &str) -> core::Pod {
    let agent = settings.agent_pod().cloned().unwrap_or_default();
    // It keeps the agent's host port, so that Kubernetes never runs the two at once.
    let containers = agent.containers.into_iter().take(1).map(|container| Container {
        name: "cleanup".into(),
        args: Some(vec!["cleanup".into()]),
        startup_probe: None,
        liveness_probe: None,
        readiness_probe: None,
        ..container
    });
    let labels = [(NAME_LABEL, "ulb"), (COMPONENT_LABEL, "cleanup")];
    core::Pod {
        metadata: ObjectMeta {
            name: Some(format!("ulb-cleanup-{node}")),
            labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            containers: containers.collect(),
            init_containers: None,
            node_name: Some(node.into()),
            node_selector: None,
            tolerations: Some(vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }]),
            restart_policy: Some("OnFailure".into()),
            automount_service_account_token: Some(false),
            ..agent
        }),
        status: None,
    }
}
