//! Which `BgpPeer`s run, and on which nodes.

mod bfd;
mod passwords;
mod status;

use serde_json::{Value, json};
use ulb_crds::condition::{ACCEPTED, READY};
use ulb_crds::limits;

use super::scene::bgp::in_rack;
use super::scene::{Scene, node};
use crate::world::Update;

/// `node1` is in the rack `a`, and `node2` in `b`.
fn two_racks() -> Scene {
    let mut scene = Scene::new();
    scene.rack(1, "a");
    scene.rack(2, "b");
    scene
}

/// Null for every node.
fn nodes_of(scene: &mut Scene, peer: &str) -> Value {
    json!(scene.peer_config(peer).unwrap().nodes)
}

#[test]
fn a_peer_follows_the_nodes_labels_until_it_is_deleted() {
    let mut scene = two_racks();
    scene.peer("tor", json!({}));
    assert_eq!(nodes_of(&mut scene, "tor"), Value::Null);
    scene.peer("tor", json!({"nodeSelector": in_rack("a")}));
    assert_eq!(nodes_of(&mut scene, "tor"), json!(["node1"]));
    scene.rack(2, "a");
    assert_eq!(nodes_of(&mut scene, "tor"), json!(["node1", "node2"]));
    scene.assert_idle();
    scene.delete_peer("tor");
    assert_eq!(scene.peer_config("tor"), None);
}

#[test]
fn a_refused_spec_leaves_the_last_good_one_running_through_a_restart() {
    let mut scene = Scene::new();
    scene.peer("tor", json!({}));
    let good = scene.peer_config("tor");
    for (fields, words) in [(json!({"asn": 23456}), "reserved"), (json!({"asn": "one"}), "invalid type")] {
        scene.peer("tor", fields);
        scene.assert_false("tor", ACCEPTED, "Invalid", words);
        scene.assert_false("tor", READY, "Invalid", "keeps running");
        scene.assert_idle();
        assert_eq!(scene.peer_config("tor"), good);
    }
}

#[test]
fn the_newer_of_two_peers_with_one_router_on_a_node_is_refused() {
    let gateway = |family: Value| json!({"address": null, "gateway": {"family": family}});
    for (older, newer, clashes) in [
        (json!({}), json!({"nodeSelector": in_rack("b")}), true),
        (json!({"nodeSelector": in_rack("a")}), json!({"nodeSelector": in_rack("b")}), false),
        (json!({}), json!({"address": "10.0.0.253"}), false),
        (gateway(Value::Null), gateway(json!("IPv4")), true),
        (gateway(Value::Null), gateway(json!("IPv6")), false),
    ] {
        let mut scene = two_racks();
        scene.peer("older", older);
        scene.peer("newer", newer.clone());
        assert_eq!(scene.peer_config("newer").is_none(), clashes, "{newer}");
        if clashes {
            scene.assert_false("newer", ACCEPTED, "Conflict", "older BgpPeer older");
            scene.delete_peer("older");
        }
        scene.assert_true("newer", ACCEPTED);
    }
}

#[test]
fn a_peer_that_loses_its_router_on_one_node_keeps_its_other_sessions() {
    let mut scene = two_racks();
    scene.peer("older", json!({"nodeSelector": in_rack("c")}));
    scene.peer("newer", json!({}));
    scene.assert_true("newer", ACCEPTED);
    scene.rack(2, "c");
    scene.assert_false("newer", ACCEPTED, "Conflict", "on node2,");
    assert_eq!(
        ["older", "newer"].map(|peer| nodes_of(&mut scene, peer)),
        [json!(["node2"]), json!(["node1"])]
    );
    scene.assert_idle();
}

#[test]
fn the_peer_beyond_the_limit_is_refused() {
    let mut scene = Scene::new();
    for number in (0..=limits::BGP_PEERS).rev() {
        scene.peer(&format!("p{number}"), json!({"address": format!("10.1.0.{number}")}));
    }
    scene.assert_true("p1", ACCEPTED);
    scene.assert_false("p0", ACCEPTED, "TooManyPeers", "at most 64");
}

#[test]
fn the_largest_cluster_fits_its_config_map_and_its_peers_statuses() {
    let mut scene = Scene::new();
    for number in 0..5000 {
        let mut node = node(1);
        node["status"]["addresses"] =
            json!([{"type": "InternalIP", "address": format!("10.1.{}.{}", number / 250, number % 250)}]);
        scene.put(Update::Nodes, &format!("ip-10-1-{number:07}.eu-central-1.compute.internal"), node);
    }
    for number in 1..=3 {
        let selector = json!({"matchLabels": {"kubernetes.io/os": "linux"}});
        scene.peer(
            &format!("p{number}"),
            json!({"address": format!("10.2.0.{number}"), "nodeSelector": selector}),
        );
    }
    scene.peer("tor", json!({"address": null, "gateway": {}}));
    scene.assert_true("p1", ACCEPTED);
    scene.assert_false("p3", ACCEPTED, "TooManyPeers", "no room");

    let mut cluster = scene.decide().cluster.clone();
    cluster.balancers.extend((0..limits::BALANCERS).map(|number| format!("{number:036}")));
    assert!(json!(cluster).to_string().len() < 1 << 20);

    scene.session("node2", Some("nothing listens"));
    let status = scene.settled_status("tor");
    assert_eq!(status["sessionCounts"], json!({"established": 0, "total": 5002}));
    assert_eq!(status["sessions"].as_array().unwrap().len(), limits::LISTED_SESSIONS);
    assert_eq!(status["sessions"][0]["node"], "node2");
}
