//! A simulated cluster. Objects enter as the API server's JSON, through the code that watches use.

pub mod bgp;
pub mod gateway_api;
mod services;

use std::collections::BTreeMap;
use std::mem::take;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use ulb_crds::config::{BalancerConfig, Feature};
use ulb_crds::report::{self, NodeReport};
use ulb_crds::{UdpBalancerStatus, endpoints};

pub use self::services::{annotated, load_balancer};
use crate::agents::nodes::AgentNodes;
use crate::decide::{ConfigMapChanges, Event, Inputs, Plan, StatusUpdate, decide};
use crate::settings::{COMPONENT_LABEL, Settings, tests::shipped};
use crate::world::{BalancerId, Cached, Delta, Key, Kind, Stale, Update, World};

pub const OWN_NAMESPACE: &str = "ulb-system";

pub struct Scene {
    pub world: World,
    pub settings: Settings,
    pub stale: Stale,
    /// The last plan. Taking it is a restart of the operator.
    pub plan: Option<Plan>,
    /// In seconds.
    pub now: i64,
    pub next_hold_expiry: Option<Timestamp>,
    pub pod_warnings: Vec<Event>,
    pub status_events: Vec<Event>,
    pub peer_events: Vec<Event<String>>,
    /// The names of the ConfigMaps and Secrets that were written, in order. A deletion has a minus sign.
    pub config_map_writes: Vec<String>,
    /// Whether writes to the ledger are lost, as to another operator.
    pub loses_ledger_writes: bool,
    agent_nodes: AgentNodes,
    balancers: BTreeMap<Key, Value>,
    services: BTreeMap<Key, Value>,
    pools: BTreeMap<String, Value>,
    peers: BTreeMap<String, Value>,
    /// By their name as in [`Self::object`].
    gateway_api: BTreeMap<String, Value>,
    version: u64,
}

/// Takes `namespace/name`.
pub fn key(text: &str) -> Key {
    let (namespace, name) = text.split_once('/').unwrap_or(("", text));
    Key::new(namespace, name)
}

/// Takes `namespace/name`, or another kind's name such as `namespace/service/name`.
pub fn id(name: &str) -> BalancerId {
    match Vec::from_iter(name.split('/'))[..] {
        [namespace, "service", name] => BalancerId::new(Kind::Service, Key::new(namespace, name)),
        [namespace, "gateway", name] => BalancerId::new(Kind::Gateway, Key::new(namespace, name)),
        [namespace, "udproute", name] => BalancerId::new(Kind::UdpRoute, Key::new(namespace, name)),
        _ => BalancerId::new(Kind::UdpBalancer, key(name)),
    }
}

/// The smallest valid spec, with one outside server.
pub fn spec(address: &str, port: u16) -> Value {
    json!({"addresses": [address], "ports": [{"port": port}], "backends": {"static": [{"address": "10.9.0.1"}]}})
}

/// `object`, with the fields of `patch` put in, and its nulls taken out.
pub fn with(mut object: Value, patch: Value) -> Value {
    for (field, value) in patch.as_object().unwrap() {
        match value {
            Value::Null => object.as_object_mut().unwrap().remove(field),
            value => object.as_object_mut().unwrap().insert(field.clone(), value.clone()),
        };
    }
    object
}

/// `node1` has 10.0.0.1 and fd00::1, and its pods have 10.244.1.0/24.
pub fn node(number: u8) -> Value {
    json!({
        "metadata": {"labels": {"kubernetes.io/os": "linux"}},
        "spec": {"podCIDRs": [format!("10.244.{number}.0/24")]},
        "status": {
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [
                {"type": "ExternalIP", "address": format!("198.51.100.{number}")},
                {"type": "InternalIP", "address": format!("10.0.0.{number}")},
                {"type": "InternalIP", "address": format!("fd00::{number}")},
            ],
        },
    })
}

pub fn unready(mut node: Value) -> Value {
    node["status"]["conditions"][0]["status"] = json!("Unknown");
    node
}

impl Scene {
    /// Two Ready nodes, and the chart's default settings.
    pub fn new() -> Self {
        let (world, stale, balancers, services, pools) = Default::default();
        let mut scene = Self {
            world,
            settings: shipped(),
            stale,
            plan: None,
            now: 1000,
            next_hold_expiry: None,
            pod_warnings: Vec::new(),
            status_events: Vec::new(),
            config_map_writes: Vec::new(),
            agent_nodes: AgentNodes::default(),
            loses_ledger_writes: false,
            balancers,
            services,
            pools,
            peers: BTreeMap::new(),
            peer_events: Vec::new(),
            gateway_api: BTreeMap::new(),
            version: 0,
        };
        scene.put(Update::Nodes, "node1", node(1));
        scene.put(Update::Nodes, "node2", node(2));
        scene
    }

    pub fn time(&self) -> Timestamp {
        Timestamp::from_second(self.now).unwrap()
    }

    pub fn put<T: Cached>(&mut self, kind: fn(Delta<T>) -> Update, name: &str, mut object: Value) {
        let Key { namespace, name } = key(name);
        object["metadata"]["namespace"] = json!(namespace);
        object["metadata"]["name"] = json!(name);
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        self.world.update(kind(Delta::written(serde_json::from_value(object).unwrap())), &mut self.stale);
    }

    pub fn delete<T: Cached>(&mut self, kind: fn(Delta<T>) -> Update, name: &str) {
        self.world.update(kind(Delta::deleted(key(name))), &mut self.stale);
    }

    /// Makes a balancer, a second younger than the last, or gives one its next generation.
    pub fn apply(&mut self, name: &str, spec: Value) {
        self.now += 1;
        let metadata =
            json!({"uid": name.replace('/', "-"), "generation": 0, "creationTimestamp": self.time()});
        let object = self.balancers.entry(key(name)).or_insert(json!({"metadata": metadata}));
        object["metadata"]["generation"] = json!(object["metadata"]["generation"].as_i64().unwrap() + 1);
        object["spec"] = spec;
        let object = object.clone();
        self.put(Update::UdpBalancers, name, object);
    }

    /// One slice of a Service, whose one port is `dns`.
    pub fn endpoints(&mut self, service: &str, family: &str, endpoints: Value) {
        let slice = json!({
            "metadata": {"labels": {
                endpoints::SERVICE_LABEL: key(service).name,
                "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
            }},
            "addressType": family,
            "ports": [{"name": "dns", "port": 5353, "protocol": "UDP"}],
            "endpoints": endpoints,
        });
        self.put(Update::Slices, &format!("{service}-{family}"), slice);
    }

    pub fn pod(&mut self, component: &str, node: &str, phase: &str) {
        let pod = json!({
            "metadata": {"labels": {COMPONENT_LABEL: component}, "creationTimestamp": self.time()},
            "spec": {"nodeName": node, "containers": []},
            "status": {"phase": phase},
        });
        self.put(Update::Pods, &format!("{OWN_NAMESPACE}/ulb-{component}-{node}"), pod);
    }

    /// A node reports that it has programmed the plan. `node1` also announces every balancer. `change`
    /// edits the report before it is sent.
    pub fn report(&mut self, node: &str, change: impl FnOnce(&mut NodeReport)) {
        let programmed =
            self.decide().configs().map(|config| (config.vni, config.revision.clone())).collect();
        let mut body =
            NodeReport { version: report::VERSION, node: node.into(), programmed, ..Default::default() };
        body.announcing.extend(body.programmed.keys().filter(|_| node == "node1"));
        body.features.extend(Feature::ALL.iter().map(|feature| feature.name().to_owned()));
        change(&mut body);
        let lease = json!({"metadata": {"annotations": {report::ANNOTATION: json!(body).to_string()}}});
        self.put(Update::Reports, &format!("{OWN_NAMESPACE}/{}", report::lease_name(node)), lease);
    }

    pub fn program(&mut self) {
        self.report("node1", |_| {});
        self.report("node2", |_| {});
    }

    pub fn agent_nodes(&self) -> AgentNodes {
        AgentNodes::new(&self.world, &self.settings)
    }

    /// Runs a pass of the controller, but leaves the statuses stale.
    pub fn decide(&mut self) -> &Plan {
        self.pass(0)
    }

    /// What agents would be told of a balancer.
    pub fn config(&mut self, name: &str) -> Option<BalancerConfig> {
        self.decide().balancers[&id(name)].config().cloned()
    }

    /// Runs a whole pass, and returns the status that it leaves on a balancer.
    pub fn status(&mut self, name: &str) -> UdpBalancerStatus {
        self.pass(usize::MAX);
        self.world.udp_balancers.get(&key(name)).unwrap().status.clone()
    }

    /// As in the controller, `decide` recomputes only what the changes so far have marked as stale.
    pub fn pass(&mut self, max_patches: usize) -> &Plan {
        self.pass_holding_back(max_patches, |_| {})
    }

    pub fn pass_holding_back(
        &mut self,
        max_patches: usize,
        hold_back: impl FnMut(&mut StatusUpdate),
    ) -> &Plan {
        if take(&mut self.stale.agent_nodes) {
            self.agent_nodes.refresh(&self.world, &self.settings, &mut self.stale);
        }
        let now = self.time();
        self.stale.balancers.holds |= self.next_hold_expiry.is_some_and(|expiry| expiry <= now);
        let inputs = Inputs {
            world: &self.world,
            settings: &self.settings,
            agents: &self.agent_nodes,
            namespace: OWN_NAMESPACE,
            owner: &OwnerReference { uid: "owner".into(), ..Default::default() },
            now,
        };
        let mut decision = decide(inputs, self.plan.take(), take(&mut self.stale.balancers));
        let statuses = decision.take_statuses(max_patches, hold_back);
        self.next_hold_expiry = decision.next_hold_expiry;
        self.stale.balancers.statuses = decision.stale_statuses;
        self.pod_warnings.extend(decision.pod_warnings);
        let (plan, config_maps, pools) = (decision.plan, decision.config_maps, decision.pool_statuses);
        let classes = decision.class_statuses;
        let (passwords, peers) = (decision.passwords, decision.peer_statuses);
        passwords.into_iter().for_each(|secret| self.store_passwords(&secret));
        self.store_config_maps(config_maps);
        peers.into_iter().for_each(|(name, patch)| self.store_peer_status(&name, patch));
        classes
            .into_iter()
            .for_each(|(key, patch)| self.patch_object(&format!("/gatewayclass/{}", key.name), patch));
        pools.into_iter().for_each(|(name, patch)| self.store_pool_status(&name, patch));
        statuses.into_iter().for_each(|update| self.store_status(update));
        self.plan.insert(plan)
    }

    fn store_config_maps(&mut self, changes: ConfigMapChanges) {
        if let Some(map) = changes.ledger.filter(|_| !self.loses_ledger_writes) {
            self.config_map_writes.push(map.name_any());
            self.put(Update::Ledger, &format!("{OWN_NAMESPACE}/{}", map.name_any()), json!(map));
        }
        for map in changes.cluster.into_iter().chain(changes.balancers) {
            self.config_map_writes.push(map.name_any());
            self.put(Update::ConfigMaps, &format!("{OWN_NAMESPACE}/{}", map.name_any()), json!(map));
        }
        for key in changes.unwanted {
            self.config_map_writes.push(format!("-{}", key.name));
            self.delete(Update::ConfigMaps, &key.to_string());
        }
    }

    fn store_status(&mut self, StatusUpdate { id, patch, .. }: StatusUpdate) {
        let Some(mut patch) = patch else { return };
        self.status_events.extend(patch.events);
        if matches!(id.kind, Kind::Gateway | Kind::UdpRoute) {
            return self.patch_object(&id.to_string(), patch.body);
        }
        let objects = if id.kind == Kind::Service { &mut self.services } else { &mut self.balancers };
        let object = objects.get_mut(&id.key).unwrap();
        let old = if object["status"].is_null() { json!({}) } else { object["status"].take() };
        object["status"] = with(old, patch.body["status"].take());
        let object = object.clone();
        match id.kind {
            Kind::Service => self.put(Update::Services, &id.key.to_string(), object),
            _ => self.put(Update::UdpBalancers, &id.key.to_string(), object),
        }
    }

    pub fn condition(&mut self, name: &str, kind: &str) -> Condition {
        self.find_condition(name, kind).unwrap()
    }

    pub fn find_condition(&mut self, name: &str, kind: &str) -> Option<Condition> {
        let conditions = self.settled_status(name)["conditions"].take();
        let conditions: Option<Vec<Condition>> = serde_json::from_value(conditions).unwrap();
        conditions?.into_iter().find(|condition| condition.type_ == kind)
    }

    #[track_caller]
    pub fn assert_true(&mut self, name: &str, kind: &str) {
        let condition = self.condition(name, kind);
        assert_eq!(condition.status, "True", "{condition:?}");
    }

    #[track_caller]
    pub fn assert_false(&mut self, name: &str, kind: &str, reason: &str, words: &str) {
        let condition = self.condition(name, kind);
        assert_eq!((&*condition.status, &*condition.reason), ("False", reason), "{condition:?}");
        assert!(condition.message.contains(words), "{words:?} is not in {condition:?}");
    }
}
