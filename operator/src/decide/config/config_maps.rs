//! Compares the plan with the agents' ConfigMaps, and returns those to write or delete.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Serialize;
use ulb_crds::config;

use crate::decide::plan::Plan;
use crate::settings::NAME_LABEL;
use crate::world::{Key, Ledger, World};

/// Names the balancer, for people: a ConfigMap's own name holds only the UID.
const BALANCER_ANNOTATION: &str = "ulb.dev/balancer";

/// The fields are in the order of writing. The cluster's ConfigMap precedes the balancers', so that one that
/// has lost an address stops before the winner starts.
#[derive(Debug, Default, PartialEq)]
pub struct ConfigMapChanges {
    /// It has the stored one's resource version, if there is one. No config depends on this write yet.
    pub ledger: Option<ConfigMap>,
    pub cluster: Option<ConfigMap>,
    pub balancers: Vec<ConfigMap>,
    pub unwanted: Vec<Key>,
}

pub fn config_map_changes(
    plan: &Plan,
    world: &World,
    namespace: &str,
    owner: &OwnerReference,
) -> ConfigMapChanges {
    let stored = |name: &str| {
        world.config_maps.get(&Key::new(namespace, name)).filter(|map| map.owners.contains(owner))
    };
    let mut changes = ConfigMapChanges::default();
    if plan.pools.ledger != *world.stored_ledger() {
        let mut map = owned(Ledger::NAME, Ledger::DATA_KEY, plan.pools.ledger.to_json(), owner);
        map.metadata.resource_version = world.ledger.only().map(|stored| stored.resource_version.clone());
        changes.ledger = Some(map);
    }
    let mut wanted = HashSet::from([config::CLUSTER_NAME.to_owned()]);
    if stored(config::CLUSTER_NAME).and_then(|map| map.cluster.as_ref()) != Some(&plan.cluster) {
        changes.cluster = Some(config_map(config::CLUSTER_NAME, config::KIND_CLUSTER, &plan.cluster, owner));
    }
    for balancer in plan.configs() {
        let name = config::config_map_name(&balancer.uid);
        if stored(&name).and_then(|map| map.balancer.as_ref()) != Some(balancer) {
            let mut map = config_map(&name, config::KIND_BALANCER, balancer, owner);
            let about = Key::new(&balancer.namespace, &balancer.name).to_string();
            map.metadata.annotations = Some([(BALANCER_ANNOTATION.into(), about)].into());
            changes.balancers.push(map);
        }
        wanted.insert(name);
    }
    let stored = world.config_maps.iter().map(|(key, _)| key);
    changes.unwanted = stored.filter(|key| !wanted.contains(&key.name)).cloned().collect();
    changes
}

fn config_map(name: &str, kind: &str, content: &impl Serialize, owner: &OwnerReference) -> ConfigMap {
    let json = serde_json::to_string(content).expect("every map in a config has keys that JSON can hold");
    let mut map = owned(name, config::DATA_KEY, json, owner);
    map.labels_mut().insert(config::KIND_LABEL.into(), kind.into());
    map
}

fn owned(name: &str, key: &str, json: String, owner: &OwnerReference) -> ConfigMap {
    ConfigMap {
        metadata: owned_metadata(name, owner),
        data: Some([(key.into(), json)].into()),
        ..ConfigMap::default()
    }
}

pub fn owned_metadata(name: &str, owner: &OwnerReference) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.into()),
        labels: Some([(NAME_LABEL.into(), "ulb".into())].into()),
        owner_references: Some(vec![owner.clone()]),
        ..ObjectMeta::default()
    }
}
