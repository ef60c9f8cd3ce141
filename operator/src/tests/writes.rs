//! What is written, and what is even looked at, after a change.

use serde_json::json;

use super::scene::{Scene, id, node, spec, with};
use crate::world::{Stale, StaleBalancers, Update};

const NONE: [&str; 0] = [];

/// Runs a pass, and names the ConfigMaps written since the last call.
fn write(scene: &mut Scene) -> Vec<String> {
    scene.decide();
    std::mem::take(&mut scene.config_map_writes)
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
    scene.delete(Update::UdpBalancers, "a/two");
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
    scene.put(Update::ConfigMaps, "ulb-system/ulb-balancer-a-one", damaged);
    scene.delete(Update::ConfigMaps, "ulb-system/ulb-cluster");
    assert_eq!(write(&mut scene), ["ulb-cluster", "ulb-balancer-a-one"]);
    assert_eq!(scene.config("a/one"), before);
}

#[test]
fn each_change_of_affinity_by_is_dated_and_the_date_outlasts_the_operator_and_the_config_map() {
    let mut scene = scene();
    let steps = [("AddressAndPort", 54), ("Address", 54), ("AddressAndPort", 54), ("AddressAndPort", 55)];
    let dates = steps.map(|(by, port)| {
        scene.apply("a/one", with(spec("203.0.113.1", port), json!({"affinity": {"by": by}})));
        scene.config("a/one").unwrap().affinity_generation
    });
    assert_eq!(dates, [None, Some(3), Some(4), Some(4)]);

    assert_eq!(scene.status("a/one").affinity_generation, Some(4));
    scene.plan = None;
    scene.delete(Update::ConfigMaps, "ulb-system/ulb-balancer-a-one");
    assert_eq!(scene.config("a/one").unwrap().affinity_generation, Some(4));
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
        scene.decide();
        scene.stale = Stale::default();
        change(&mut scene);
        let StaleBalancers { plan, config_maps, every_status, .. } = scene.stale.balancers;
        assert!(!(plan || config_maps || every_status || scene.stale.agent_nodes));
        scene.decide();
        scene.stale
    };
    let only = |name| Stale {
        balancers: StaleBalancers { statuses: [id(name)].into(), ..Default::default() },
        ..Stale::default()
    };
    assert_eq!(woken(|scene| scene.endpoints("a/dns", "IPv4", json!([]))), only("a/two"));
    let lose_one = |scene: &mut Scene| {
        let vni = scene.config("a/one").unwrap().vni;
        scene.report("node1", |report| report.programmed.retain(|&other, _| other != vni));
    };
    assert_eq!(woken(lose_one), only("a/one"));
}

#[test]
fn a_pass_patches_only_so_many_statuses_and_leaves_the_rest_stale() {
    let mut scene = scene();
    let has_status =
        |scene: &Scene| Vec::from_iter(scene.world.udp_balancers.values().map(|it| it.status.vni.is_some()));
    scene.pass(1);
    assert_eq!(has_status(&scene), [true, false]);
    scene.pass(1);
    assert_eq!(has_status(&scene), [true, true]);
}

#[test]
fn a_patch_that_is_held_back_does_not_use_up_a_pass() {
    let mut scene = scene();
    scene.pass_holding_back(1, |update| drop(update.patch.take_if(|_| update.id.key.name == "one")));
    assert!(scene.world.udp_balancers.values().map(|it| it.status.vni.is_some()).eq([false, true]));
}
