//! Balancers that are announced by routes, and their statuses.

mod pools;

use serde_json::{Value, json};
use ulb_crds::condition::{ACCEPTED, PEERS_FOUND, READY};

use super::scene::bgp::{in_rack, session};
use super::scene::{Scene, node, spec, unready, with};
use crate::world::Update;

fn announced(announce: Value) -> Value {
    with(spec("203.0.113.1", 53), json!({"announce": announce}))
}

fn to_peers(peers: &[&str]) -> Value {
    announced(json!({"mode": "Bgp", "bgp": {"peers": peers}}))
}

/// The balancer `a/b`, for which both nodes have a route out to the peer `tor`.
fn routed(mode: &str) -> Scene {
    let mut scene = Scene::new();
    scene.peer("tor", json!({}));
    scene.apply("a/b", announced(json!({"mode": mode})));
    scene.session("node1", None);
    scene.session("node2", None);
    assert_eq!(scene.status("a/b").routing_nodes, Some(2));
    scene
}

#[test]
fn each_mode_gives_its_config_and_only_routing_ones_a_count() {
    let options = json!({"peers": ["tor"], "communities": ["64512:1"], "localPreference": 200});
    let mut scene = Scene::new();
    for (announce, routing) in [
        (json!({"mode": "Bgp", "bgp": options}), json!({"bgp": options})),
        (json!({"mode": "Route"}), json!("route")),
        (json!({"mode": "None"}), Value::Null),
    ] {
        scene.apply("a/b", announced(announce));
        let config = scene.config("a/b").unwrap();
        assert_eq!((config.announce, &json!(config.routing)), (false, &routing));
        assert_eq!(scene.status("a/b").routing_nodes, config.routing.as_ref().map(|_| 0));

        scene.apply("a/b", spec("203.0.113.1", 0));
        scene.assert_false("a/b", ACCEPTED, "Invalid", "keeps running");
        scene.assert_idle();
        assert_eq!(scene.config("a/b"), Some(config));
    }
}

#[test]
fn a_balancer_names_each_cause_on_the_way_to_its_first_route() {
    let mut scene = Scene::new();
    scene.rack(1, "a");
    scene.rack(2, "b");
    scene.apply("a/b", with(announced(json!({"mode": "Bgp"})), json!({"ingressNodeSelector": in_rack("a")})));
    scene.program();
    scene.assert_false("a/b", READY, "NoPeers", "no accepted BgpPeer");
    scene.peer("tor", json!({"nodeSelector": in_rack("b")}));
    scene.assert_false("a/b", READY, "NoPeers", "No Ready ingress node is selected by the BgpPeer tor");
    scene.peer("tor", json!({}));
    scene.assert_false("a/b", READY, "Pending", "on node1");
    scene.report("node2", |report| report.bgp_sessions.push(session(None)));
    scene.session("node1", Some("nothing listens"));
    scene.assert_false("a/b", READY, "SessionDown", "BgpPeer tor on node1: nothing listens.");
    scene.report("node1", |report| report.bgp_sessions.push(session(None)));
    scene.assert_false("a/b", READY, "NotAnnounced", "No node has a route out");
    scene.session("node1", None);
    assert_eq!(scene.condition("a/b", READY).message, "Clients are served. 1 node has a route out.");
    scene.assert_idle();
}

#[test]
fn a_peer_that_is_named_in_vain_shows_even_while_another_has_the_routes() {
    let mut scene = routed("Bgp");
    scene.apply("a/b", to_peers(&["tor", "spine"]));
    scene.session("node1", None);
    scene.session("node2", None);
    scene.assert_true("a/b", READY);
    scene.assert_false("a/b", PEERS_FOUND, "NoPeers", "spine, which does not exist");
    scene.peer("spine", json!({}));
    scene.assert_false("a/b", PEERS_FOUND, "NoPeers", "spine, which is refused");
    scene.peer("spine", json!({"address": "10.0.0.253"}));
    assert_eq!(scene.find_condition("a/b", PEERS_FOUND), None);

    scene.apply("a/b", to_peers(&["typo"]));
    scene.program();
    scene.assert_false("a/b", READY, "NoPeers", "typo, which does not exist");
}

#[test]
fn the_routes_of_a_dead_node_do_not_count() {
    let mut scene = routed("Route");
    scene.put(Update::Nodes, "node2", unready(node(2)));
    assert_eq!(scene.status("a/b").routing_nodes, Some(1));
    scene.put(Update::Nodes, "node2", node(2));
    scene.report("node1", |report| report.silent_nodes = Some(["node2".into()].into()));
    scene.assert_false("a/b", READY, "NotAnnounced", "No node has a route out");
}

#[test]
fn only_routes_in_the_kernel_count_without_their_agent() {
    for (mode, nodes) in [("Route", 2), ("Bgp", 1)] {
        let mut scene = routed(mode);
        scene.pod("agent", "node2", "Running");
        assert_eq!(scene.status("a/b").routing_nodes, Some(nodes), "{mode}");
    }
}

#[test]
fn a_nodes_own_address_needs_no_route() {
    let mut scene = Scene::new();
    scene.apply("a/b", with(spec("10.0.0.1", 53), json!({"announce": {"mode": "Bgp"}})));
    scene.program();
    scene.assert_true("a/b", READY);
}
