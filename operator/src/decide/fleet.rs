//! Which nodes should run an agent, by the rules of the DaemonSet controller.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::core::v1::{PodSpec, Taint, Toleration};

use crate::settings::Settings;
use crate::world::{Component, Node, Phase, World};

#[derive(Debug, Default, PartialEq)]
pub struct Fleet {
    /// Whether each is Ready.
    nodes: BTreeMap<String, bool>,
}

impl Fleet {
    pub fn new(world: &World, settings: &Settings) -> Self {
        let agents = world.pods.values().filter(|pod| pod.component == Component::Agent);
        let running: HashSet<_> = agents
            .filter(|pod| pod.phase == Phase::Unfinished && !pod.terminating)
            .map(|pod| &pod.node)
            .collect();
        let nodes = world.nodes.iter().filter(|(key, node)| {
            settings.agent_pod().is_some_and(|pod| belongs(pod, node, running.contains(&key.name)))
        });
        Self { nodes: nodes.map(|(key, node)| (key.name.clone(), node.ready)).collect() }
    }

    pub fn contains(&self, node: &str) -> bool {
        self.nodes.contains_key(node)
    }

    pub fn is_ready(&self, node: &str) -> bool {
        self.nodes.get(node) == Some(&true)
    }

    /// The nodes that a balancer's status waits for.
    pub fn ready(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().filter(|&(_, &ready)| ready).map(|(name, _)| name.as_str())
    }
}

fn belongs(pod: &PodSpec, node: &Node, is_running: bool) -> bool {
    let bars = |taint: &Taint| {
        // These tell of a node's passing state, and a DaemonSet's pods tolerate them unasked.
        let passing = taint.key.starts_with("node.kubernetes.io/");
        let applies = taint.effect == "NoExecute" || (taint.effect == "NoSchedule" && !is_running);
        applies
            && !passing
            && !pod.tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint))
    };
    pod.node_selector.iter().flatten().all(|(key, value)| node.labels.get(key) == Some(value))
        && !node.taints.iter().any(bars)
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    ["", &taint.effect].contains(&text(&toleration.effect))
        && ["", &taint.key].contains(&text(&toleration.key))
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}
