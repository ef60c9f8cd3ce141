//! The scene's pools, and its Services of type LoadBalancer.

use serde_json::{Value, json};

use super::{OWN_NAMESPACE, Scene, id, key, with};
use crate::world::{Kind, Ledger, StaleBalancers, Update};

/// An IPv4 Service of ulb's class, whose one port is `dns`. `fields` replace those of its spec.
pub fn load_balancer(fields: Value) -> Value {
    let spec = json!({
        "type": "LoadBalancer",
        "loadBalancerClass": "ulb.dev/ulb",
        "ipFamilies": ["IPv4"],
        "ports": [{"name": "dns", "port": 53, "protocol": "UDP"}],
    });
    json!({"spec": with(spec, fields)})
}

pub fn annotated(mut service: Value, annotations: Value) -> Value {
    service["metadata"]["annotations"] = annotations;
    service
}

impl Scene {
    /// Makes a pool, a second younger than the last, or replaces one's spec.
    pub fn pool(&mut self, name: &str, spec: Value) {
        self.now += 1;
        let new = json!({"metadata": {"uid": self.now.to_string(), "generation": 1, "creationTimestamp": self.time()}});
        let pool = self.pools.entry(name.into()).or_insert(new);
        pool["spec"] = spec;
        let pool = pool.clone();
        self.put(Update::Pools, name, pool);
    }

    /// Makes a Service, a second younger than the last, or replaces one's spec and annotations. Its status stays
    /// unless the object has one.
    pub fn service(&mut self, name: &str, object: Value) {
        self.now += 1;
        let metadata = json!({"uid": format!("{name}-{}", self.now).replace('/', "-"), "creationTimestamp": self.time()});
        let service = self.services.entry(key(name)).or_insert(json!({"metadata": metadata}));
        service["metadata"]["annotations"] = object["metadata"]["annotations"].clone();
        *service = with(service.take(), with(object, json!({"metadata": null})));
        let service = service.clone();
        self.put(Update::Services, name, service);
    }

    pub fn delete_service(&mut self, name: &str) {
        self.services.remove(&key(name));
        self.delete(Update::Services, name);
    }

    pub fn delete_pool(&mut self, name: &str) {
        self.pools.remove(name);
        self.delete(Update::Pools, name);
    }

    pub fn delete_ledger(&mut self) {
        self.delete(Update::Ledger, &format!("{OWN_NAMESPACE}/{}", Ledger::NAME));
    }

    /// Runs passes until one writes nothing. A pool's address takes two.
    pub fn settle(&mut self) {
        for _ in 0..10 {
            self.pass(usize::MAX);
            if self.stale.balancers == StaleBalancers::default() {
                return;
            }
        }
        panic!("the operator goes on writing: {:?}", self.stale.balancers);
    }

    /// Takes a name as [`id`] does, or a pool's or a peer's.
    pub fn settled_status(&mut self, name: &str) -> Value {
        self.settle();
        let object = match id(name) {
            id if id.kind == Kind::Service => &self.services[&id.key],
            _ if self.gateway_api.contains_key(name) => &self.gateway_api[name],
            _ if self.peers.contains_key(name) => &self.peers[name],
            id if id.namespace().is_empty() => &self.pools[name],
            id => &self.balancers[&id.key],
        };
        object["status"].clone()
    }

    /// The addresses in the status of a Service or a UdpBalancer.
    pub fn addresses(&mut self, name: &str) -> Vec<String> {
        let status = self.settled_status(name);
        let ingress = status["loadBalancer"]["ingress"].as_array().into_iter().flatten().map(|it| &it["ip"]);
        let all = status["addresses"].as_array().into_iter().flatten().chain(ingress);
        all.map(|address| address.as_str().unwrap().to_owned()).collect()
    }

    pub fn has_event(&self, name: &str, reason: &str) -> bool {
        self.status_events.iter().any(|event| event.regarding == id(name) && event.reason == reason)
    }

    pub(super) fn store_pool_status(&mut self, name: &str, mut patch: Value) {
        let pool = self.pools.get_mut(name).unwrap();
        pool["status"] = patch["status"].take();
        let pool = pool.clone();
        self.put(Update::Pools, name, pool);
    }
}
