//! What is written, and what is even looked at, after a change.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde_json::json;

use super::scene::{OWN_NAMESPACE, Scene, key, node, spec, with};
use crate::decide::config_files;
use crate::world::{Delta, Stale, Update};

const NONE: [&str; 0] = [];

/// Carries out the changes to ConfigMaps, and names them in order. A deletion has a minus sign.
pub fn write(scene: &mut Scene) -> Vec<String> {
    scene.decide();
    let owner = OwnerReference { uid: "owner".into(), ..Default::default() };
    let changes = config_files::changes(&scene.world, scene.plan.as_ref().unwrap(), OWN_NAMESPACE, &owner);
    let mut names = Vec::new();
    for map in changes.cluster.into_iter().chain(changes.balancers) {
        names.push(map.name_any());
        scene.put(Update::ConfigFiles, &format!("{OWN_NAMESPACE}/{}", map.name_any()), json!(map));
    }
    for key in changes.unwanted {
        names.push(format!("-{}", key.name));
        scene.world.update(Update::ConfigFiles(Delta::deleted(key)), &mut scene.stale);
    }
    names
}

fn scene() -> Scene {
    let mut scene = Scene::new();
    scene.apply("a/one", spec("203.0.113.1", 53));
    scene.apply("a/two", with(spec("203.0.113.2", 53), json!({"backends": {"service": {"name": "dns"}}})));
    assert_eq!(write(&mut scene), ["ulb-cluster", "ulb-balancer-a-one", "ulb-balancer-a-two"]);
    scene
}

#[test]
fn only_what_changed_is_written() {
    let mut scene = scene();
    assert_eq!(write(&mut scene), NONE);
    scene.apply("a/one", spec("203.0.113.1", 54));
    assert_eq!(write(&mut scene), ["ulb-balancer-a-one"]);
    scene.delete(Update::Balancers, "a/two");
    assert_eq!(write(&mut scene), ["ulb-cluster", "-ulb-balancer-a-two"]);
}

#[test]
fn a_new_leader_writes_nothing_and_keeps_the_spec_before_a_refused_edit() {
    let mut scene = scene();
    scene.apply("a/two", spec("203.0.113.1", 53));
    scene.plan = None;
    assert_eq!(write(&mut scene), NONE);
}

#[test]
fn an_edited_or_deleted_config_map_comes_back_as_it_was() {
    let mut scene = scene();
    let before = scene.config("a/one");
    let damaged =
        json!({"metadata": {"labels": {"ulb.dev/config": "balancer"}}, "data": {"config.json": "{}"}});
    scene.put(Update::ConfigFiles, "ulb-system/ulb-balancer-a-one", damaged);
    scene.delete(Update::ConfigFiles, "ulb-system/ulb-cluster");
    assert_eq!(write(&mut scene), ["ulb-cluster", "ulb-balancer-a-one"]);
    assert_eq!(scene.config("a/one"), before);
}

#[test]
fn a_nodes_heartbeat_wakes_nothing() {
    let mut scene = scene();
    scene.stale = Stale::default();
    let mut beating = node(1);
    beating["status"]["conditions"][0]["lastHeartbeatTime"] = json!(scene.time());
    scene.put(Update::Nodes, "node1", beating);
    assert_eq!(scene.stale, Stale::default());
}

#[test]
fn endpoints_and_reports_wake_only_the_statuses_that_they_bear_on() {
    let woken = |change: fn(&mut Scene)| {
        let mut scene = scene();
        scene.program();
        scene.stale = Stale::default();
        change(&mut scene);
        scene.plan.unwrap().name_stale_statuses(&mut scene.stale);
        scene.stale
    };
    let only = |name| Stale { statuses: [key(name)].into(), ..Stale::default() };
    assert_eq!(woken(|scene| scene.endpoints("a/dns", "IPv4", json!([]))), only("a/two"));
    let lose_one = |scene: &mut Scene| {
        let vni = scene.config("a/one").unwrap().vni;
        scene.report("node1", |report| report.programmed.retain(|&other, _| other != vni));
    };
    assert_eq!(woken(lose_one), only("a/one"));
}
