//! Objects and time in, config out.

mod backlog;
mod bgp_peers;
mod edits;
mod faults;
mod holds;
mod incremental;
mod presence;
mod scope;
mod weights;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use ulb_core::desired::BackendState::{self, Absent, Draining, Lingering, Ready};
use ulb_core::desired::{Config, Place};
use ulb_crds::config;
use ulb_crds::endpoints::{SERVICE_LABEL, Slice};

use super::change::{Change, ConfigObject, ObjectKey, Update};
use super::member::UNLISTED_GRACE;
use super::*;

const GRACE: Duration = Duration::from_secs(10);
const MOMENT: Duration = Duration::from_millis(1);

struct Agent {
    state: State,
    now: Instant,
    desired: Option<Config>,
}

impl Agent {
    fn new() -> Self {
        Self { state: State::new("node-1".to_owned(), GRACE), now: Instant::now(), desired: None }
    }

    /// In step with a cluster whose one balancer, `echo`, has these pods.
    fn with(pods: &[Value]) -> Self {
        let mut agent = Self::new();
        agent.see(keys(1));
        agent.see(Change::Configs(all([cluster(&["echo"]), balancer("echo", json!({}))])));
        agent.see(Change::Slices(all([slice("echo", "a", pods)])));
        agent
    }

    /// Says whether a new config came of it.
    fn see(&mut self, change: Change) -> bool {
        self.state.apply(change);
        self.wait(Duration::ZERO)
    }

    fn see_config(&mut self, (key, config): (ObjectKey, Option<ConfigObject>)) -> bool {
        self.see(Change::Configs(Update::One(key, config)))
    }

    fn see_slice(&mut self, (key, slice): (ObjectKey, Option<Slice>)) -> bool {
        self.see(Change::Slices(Update::One(key, slice)))
    }

    fn see_pods(&mut self, pods: &[Value]) -> bool {
        self.see_slice(slice("echo", "a", pods))
    }

    fn wait(&mut self, time: Duration) -> bool {
        self.now += time;
        self.state.advance(self.now).map(|desired| self.desired = Some(desired)).is_some()
    }

    fn desired(&self) -> &Config {
        self.desired.as_ref().unwrap()
    }

    fn backends(&self) -> Vec<(&str, BackendState)> {
        self.desired().balancers["echo"].backends.iter().map(|b| (b.identity.as_str(), b.state)).collect()
    }
}

fn key(name: &str) -> ObjectKey {
    ObjectKey { namespace: "shop".to_owned(), name: name.to_owned() }
}

fn all<T>(objects: impl IntoIterator<Item = (ObjectKey, Option<T>)>) -> Update<T> {
    Update::All(objects.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
}

fn config_map(name: &str, kind: &str, content: &Value) -> (ObjectKey, Option<ConfigObject>) {
    let metadata = json!({"name": name, "labels": {config::KIND_LABEL: kind}});
    let map = json!({"metadata": metadata, "data": {config::DATA_KEY: content.to_string()}});
    (key(name), objects::config(&serde_json::from_value(map).unwrap()))
}

fn cluster(balancers: &[&str]) -> (ObjectKey, Option<ConfigObject>) {
    cluster_without_agents(balancers, &[])
}

fn cluster_without_agents(balancers: &[&str], without: &[&str]) -> (ObjectKey, Option<ConfigObject>) {
    let nodes = json!({"node-1": ["10.0.0.1"], "node-2": ["10.0.0.2"]});
    let content = json!({"version": 1, "nodes": nodes, "withoutAgent": without, "balancers": balancers});
    config_map(config::CLUSTER_NAME, config::KIND_CLUSTER, &content)
}

/// A balancer whose UID, name and Service are all `name`.
fn balancer(name: &str, overrides: Value) -> (ObjectKey, Option<ConfigObject>) {
    let mut content = json!({
        "version": 1, "uid": name, "namespace": "shop", "name": name, "generation": 1, "revision": "r1",
        "vni": 1, "addresses": ["203.0.113.10"], "ports": [{"port": 5683, "target": {"slicePort": "coap"}}],
        "backends": {"service": {"name": name}}, "algorithm": "Maglev", "affinityBy": "AddressAndPort",
    });
    content.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    config_map(&config::config_map_name(name), config::KIND_BALANCER, &content)
}

fn keys(length_in_keys: usize) -> Change {
    let bytes = k8s_openapi::ByteString(vec![7; 16 * length_in_keys]);
    let data = Some([(config::KEY_CURRENT.to_owned(), bytes)].into());
    let secret = k8s_openapi::api::core::v1::Secret { data, ..Default::default() };
    Change::Keys(Update::One(key(config::KEY_SECRET), objects::keys(&secret)))
}

fn slice(service: &str, suffix: &str, endpoints: &[Value]) -> (ObjectKey, Option<Slice>) {
    slice_with_port(service, suffix, "coap", endpoints)
}

fn slice_with_port(
    service: &str,
    suffix: &str,
    port: &str,
    endpoints: &[Value],
) -> (ObjectKey, Option<Slice>) {
    let manager = "endpointslice.kubernetes.io/managed-by";
    let slice = json!({
        "metadata": {"namespace": "shop", "labels": {SERVICE_LABEL: service, manager: "endpointslice-controller.k8s.io"}},
        "addressType": "IPv4",
        "ports": [{"name": port, "port": 15683, "protocol": "UDP"}],
        "endpoints": endpoints,
    });
    (key(&format!("{service}-{suffix}")), Slice::new(&serde_json::from_value(slice).unwrap()))
}

/// `conditions` names those that are true.
fn pod(uid: &str, host: u8, conditions: &str) -> Value {
    let conditions = ["ready", "serving", "terminating"].map(|name| (name, conditions.contains(name)));
    json!({
        "addresses": [format!("10.244.0.{host}")],
        "conditions": BTreeMap::from(conditions),
        "nodeName": "node-2",
        "targetRef": {"kind": "Pod", "name": format!("pod-{uid}"), "uid": uid},
    })
}

fn ready(uid: &str, host: u8) -> Value {
    pod(uid, host, "ready serving")
}

#[test]
fn nothing_is_published_until_every_watch_has_synced() {
    for last in 0..3 {
        let mut changes = vec![keys(1), Change::Configs(all([cluster(&[])])), Change::Slices(all([]))];
        changes.swap(last, 2);
        let mut agent = Agent::new();
        let published: Vec<_> = changes.into_iter().map(|change| agent.see(change)).collect();
        assert_eq!(published, [false, false, true]);
    }
}

#[test]
fn an_empty_namespace_is_not_taken_for_a_cluster_without_balancers() {
    let mut agent = Agent::new();
    for change in [Change::Keys(all([])), Change::Configs(all([])), Change::Slices(all([]))] {
        assert!(!agent.see(change));
    }
    assert_eq!(agent.state.awaited(), ["the operator's cluster config", "the operator's hand-off key"]);
}

#[test]
fn a_pod_becomes_a_backend_with_its_node_and_its_slices_port() {
    let agent = Agent::with(&[ready("a", 1)]);
    let backend = &agent.desired().balancers["echo"].backends[0];
    assert_eq!((backend.name.as_str(), &backend.place), ("pod-a", &Place::Node("node-2".to_owned())));
    assert_eq!(backend.ports, [Some(15683)]);
}

#[test]
fn a_backend_that_stops_serving_lingers_for_the_grace_and_no_update_extends_it() {
    let mut agent = Agent::with(&[ready("a", 1)]);
    agent.see_pods(&[pod("a", 1, "")]);
    assert_eq!(agent.state.next_deadline(), Some(agent.now + GRACE));
    agent.wait(GRACE - MOMENT);
    agent.see_pods(&[pod("a", 1, "")]);
    assert_eq!(agent.backends(), [("a", Lingering)]);
    agent.wait(MOMENT);
    assert_eq!(agent.backends(), []);
    assert!(!agent.see_pods(&[pod("a", 1, "")]));
    assert_eq!(agent.state.next_deadline(), None);
}

#[test]
fn a_backend_that_serves_again_within_the_grace_stays() {
    let mut agent = Agent::with(&[ready("a", 1)]);
    agent.see_pods(&[pod("a", 1, "")]);
    agent.see_pods(&[pod("a", 1, "serving terminating")]);
    agent.wait(GRACE * 2);
    assert_eq!(agent.backends(), [("a", Draining)]);
}

#[test]
fn a_pod_that_never_served_is_no_backend_but_gets_the_grace_after_a_restart() {
    let mut agent = Agent::with(&[pod("a", 1, "")]);
    agent.see_pods(&[pod("a", 1, ""), pod("b", 2, "")]);
    assert_eq!(agent.backends(), [("a", Lingering)]);
}

#[test]
fn a_pod_that_moves_between_slices_is_never_gone() {
    let mut agent = Agent::with(&[ready("a", 1), ready("b", 2)]);
    agent.see_pods(&[]);
    agent.wait(UNLISTED_GRACE - MOMENT);
    agent.see_slice(slice("echo", "b", &[ready("a", 1)]));
    assert_eq!(agent.backends(), [("a", Ready), ("b", Lingering)]);
    agent.wait(MOMENT);
    assert_eq!(agent.backends(), [("a", Ready), ("b", Absent)]);
    agent.wait(UNLISTED_GRACE);
    assert_eq!(agent.backends(), [("a", Ready)]);
}

#[test]
fn a_pod_that_has_ended_or_lost_its_address_goes_at_once() {
    let mut agent = Agent::with(&[ready("a", 1), ready("b", 2), ready("c", 3)]);
    agent.see_pods(&[pod("a", 1, "terminating"), ready("b", 2), ready("c", 3)]);
    agent.see_pods(&[pod("new-b", 2, ""), pod("c", 3, ""), ready("new-c", 3)]);
    assert_eq!(agent.backends(), [("new-c", Ready)]);
}

#[test]
fn a_relist_publishes_only_what_changed_meanwhile() {
    let mut agent = Agent::with(&[ready("a", 1)]);
    assert!(!agent.see(Change::Configs(all([cluster(&["echo"]), balancer("echo", json!({}))]))));
    assert!(!agent.see(Change::Slices(all([slice("echo", "a", &[ready("a", 1)])]))));
    agent.see(Change::Slices(all([slice("echo", "b", &[ready("b", 2)])])));
    agent.wait(UNLISTED_GRACE);
    assert_eq!(agent.backends(), [("b", Ready)]);
}

#[test]
fn a_slice_change_keeps_the_arcs_of_other_balancers() {
    let mut agent = Agent::with(&[ready("a", 1)]);
    agent.see_config(balancer("other", json!({})));
    agent.see_config(cluster(&["echo", "other"]));
    let before = agent.desired().clone();
    assert!(!agent.see_slice(slice("unused", "a", &[ready("x", 9)])));
    assert!(agent.see_pods(&[ready("a", 1), ready("b", 2)]));
    assert!(Arc::ptr_eq(&before.balancers["other"], &agent.desired().balancers["other"]));
    assert!(Arc::ptr_eq(before.cluster.as_ref().unwrap(), agent.desired().cluster.as_ref().unwrap()));
}

#[test]
fn the_last_good_config_and_key_outlast_their_objects_and_still_follow_the_pods() {
    let mut agent = Agent::with(&[]);
    for overrides in [json!({"ports": "garbage"}), json!({"version": 2, "vni": 2}), json!({"uid": "other"})] {
        assert!(!agent.see_config(balancer("echo", overrides)));
    }
    for change in [keys(2), Change::Keys(all([])), Change::Configs(all([]))] {
        assert!(!agent.see(change));
    }
    agent.see_pods(&[ready("a", 1)]);
    assert_eq!(agent.backends(), [("a", Ready)]);
}

#[test]
fn a_balancer_runs_only_while_listed_and_is_frozen_without_a_config() {
    let mut agent = Agent::with(&[]);
    assert!(!agent.see_config(balancer("early", json!({}))));
    agent.see_config(cluster(&["early", "late"]));
    assert_eq!(Vec::from_iter(agent.desired().balancers.keys()), ["early"]);
    assert_eq!(Vec::from_iter(&agent.desired().unconfigured), ["late"]);
    agent.see_config(balancer("late", json!({"futureField": 1})));
    assert_eq!(Vec::from_iter(agent.desired().balancers.keys()), ["early", "late"]);
    assert!(agent.desired().unconfigured.is_empty());
}

#[test]
fn a_balancer_that_changes_its_service_gets_that_services_pods() {
    let mut agent = Agent::with(&[ready("a", 1)]);
    agent.see_slice(slice("next", "a", &[ready("b", 2)]));
    agent.see_config(balancer("echo", json!({"backends": {"service": {"name": "next"}}})));
    assert_eq!(agent.backends(), [("a", Lingering), ("b", Ready)]);
    agent.wait(UNLISTED_GRACE);
    assert_eq!(agent.backends(), [("b", Ready)]);
}

#[test]
fn endpoints_without_a_grant_or_without_the_port_are_no_backends() {
    let outside = |address: &str| json!({"addresses": [address]});
    let mut agent = Agent::with(&[ready("a", 1), outside("192.0.2.1"), outside("198.51.100.1")]);
    let backends = json!({"service": {"name": "echo", "outsideRanges": ["192.0.2.0/24"]}});
    agent.see_config(balancer("echo", json!({"backends": backends})));
    assert_eq!(agent.backends(), [("a", Ready), ("192.0.2.1", Ready)]);
    agent.see_config(balancer("echo", json!({"ports": [{"port": 1, "target": {"slicePort": "dtls"}}]})));
    agent.wait(UNLISTED_GRACE);
    assert_eq!(agent.backends(), [("a", Absent), ("192.0.2.1", Absent)]);
}

#[test]
fn a_node_takes_clients_only_if_selected_and_only_on_addresses_that_are_not_anothers() {
    let mut agent = Agent::with(&[]);
    for (ingress_nodes, expected) in [(json!(null), [true, false, true]), (json!(["node-2"]), [false; 3])] {
        let overrides = json!({
            "addresses": ["10.0.0.1", "10.0.0.2", "203.0.113.10"],
            "addressOwners": {"10.0.0.1": "node-1", "10.0.0.2": "node-2"},
            "ingressNodes": ingress_nodes,
        });
        agent.see_config(balancer("echo", overrides));
        assert_eq!(
            Vec::from_iter(agent.desired().balancers["echo"].vips.iter().map(|vip| vip.ingress)),
            expected
        );
    }
}

#[test]
fn a_pod_is_a_backend_only_while_its_node_has_an_agent() {
    let mut agent = Agent::with(&[ready("a", 1)]);
    assert!(agent.see_config(cluster_without_agents(&["echo"], &["node-2"])));
    agent.wait(UNLISTED_GRACE);
    assert_eq!(agent.backends(), [("a", Absent)]);
    assert!(agent.see_config(cluster(&["echo"])));
    assert_eq!(agent.backends(), [("a", Ready)]);
}
