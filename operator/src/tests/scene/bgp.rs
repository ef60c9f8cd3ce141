//! The scene's `BgpPeer`s, and the Secrets with their passwords.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use ulb_crds::config::{BgpPeerConfig, PASSWORD_SECRET};
use ulb_crds::report::BgpSessionReport;

use super::{OWN_NAMESPACE, Scene, node, with};
use crate::decide::StatusPatch;
use crate::world::Update;

/// A session with the peer `tor`, which is established unless it has a problem.
pub fn session(problem: Option<&str>) -> BgpSessionReport {
    let first_routes = Vec::from_iter(problem.is_none().then(|| IpAddr::from([203, 0, 113, 1])));
    BgpSessionReport {
        peer: "tor".into(),
        address: Some([10, 0, 0, 254].into()),
        established: problem.is_none(),
        since: Time(Timestamp::UNIX_EPOCH),
        problem: problem.map(str::to_owned),
        routes: first_routes.len() as u32,
        first_routes,
        bfd: None,
    }
}

/// A node selector.
pub fn in_rack(rack: &str) -> Value {
    json!({"matchLabels": {"rack": rack}})
}

impl Scene {
    /// Makes a peer, a second younger than the last, or gives one its next generation. `fields` replace those of a
    /// spec with the address 10.0.0.254.
    pub fn peer(&mut self, name: &str, fields: Value) {
        self.now += 1;
        let metadata =
            json!({"uid": self.now.to_string(), "generation": 0, "creationTimestamp": self.time()});
        let peer = self.peers.entry(name.into()).or_insert(json!({"metadata": metadata, "status": {}}));
        peer["metadata"]["generation"] = json!(peer["metadata"]["generation"].as_i64().unwrap() + 1);
        peer["spec"] = with(json!({"address": "10.0.0.254", "asn": 64512, "localAsn": 64513}), fields);
        let peer = peer.clone();
        self.put(Update::BgpPeers, name, peer);
    }

    pub fn delete_peer(&mut self, name: &str) {
        self.peers.remove(name);
        self.delete(Update::BgpPeers, name);
    }

    /// What agents are told of a peer.
    pub fn peer_config(&mut self, name: &str) -> Option<BgpPeerConfig> {
        self.settle();
        self.decide().cluster.bgp_peers.get(name).cloned()
    }

    /// Takes `namespace/name`.
    pub fn secret(&mut self, name: &str, key: &str, value: &str) {
        self.put(Update::PasswordSecrets, name, json!({"data": {key: ByteString(value.into())}}));
    }

    /// What the agents' Secret holds.
    pub fn passwords(&mut self) -> Value {
        self.settle();
        let stored = self.world.agent_passwords.only().into_iter().flat_map(|secret| &secret.by_peer);
        json!(BTreeMap::from_iter(
            stored.map(|(peer, password)| (peer, String::from_utf8_lossy(&password.0)))
        ))
    }

    /// Makes a node, or replaces it, with the label `rack`.
    pub fn rack(&mut self, number: u8, rack: &str) {
        let mut node = node(number);
        node["metadata"]["labels"]["rack"] = json!(rack);
        self.put(Update::Nodes, &format!("node{number}"), node);
    }

    /// A node reports its session with the peer `tor`. Without a `problem` it is established, and every route is out.
    pub fn session(&mut self, node: &str, problem: Option<&str>) {
        self.settle();
        self.report(node, |report| {
            report.routed.extend(report.programmed.keys().filter(|_| problem.is_none()));
            report.bgp_sessions.push(session(problem));
        });
    }

    pub(super) fn store_passwords(&mut self, secret: &Secret) {
        self.config_map_writes.push(PASSWORD_SECRET.into());
        self.put(Update::AgentPasswords, &format!("{OWN_NAMESPACE}/{PASSWORD_SECRET}"), json!(secret));
    }

    pub(super) fn store_peer_status(&mut self, name: &str, mut patch: StatusPatch<String>) {
        self.peer_events.extend(patch.events);
        let peer = self.peers.get_mut(name).unwrap();
        peer["status"] = with(peer["status"].take(), patch.body["status"].take());
        let peer = peer.clone();
        self.put(Update::BgpPeers, name, peer);
    }
}
