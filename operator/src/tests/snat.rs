//! SNAT addresses are claimed, granted and reserved as VIPs are.

use serde_json::{Value, json};
use ulb_crds::condition::ACCEPTED;

use super::pools::{ask, with_pool};
use super::scene::{Scene, spec, with};

fn with_snat(vip: &str, range: &str) -> Value {
    let backends = json!({"service": null, "static": [{"address": "10.9.0.1"}]});
    with(spec(vip, 53), json!({"snat": {"addresses": [range]}, "backends": backends}))
}

#[test]
fn a_snat_address_is_one_balancers_with_all_its_ports() {
    let mut scene = Scene::new();
    scene.apply("a/first", with_snat("203.0.113.1", "203.0.113.8/30"));
    scene.apply("a/snat", with_snat("203.0.113.2", "203.0.113.11/32"));
    scene.apply("a/vip", spec("203.0.113.8", 7));
    scene.apply("b/on-vip", with_snat("203.0.113.3", "203.0.113.1/32"));
    scene.assert_true("a/first", ACCEPTED);
    assert_eq!(scene.config("a/first").unwrap().snat_addresses.len(), 4);
    for late in ["a/snat", "a/vip", "b/on-vip"] {
        scene.assert_false(late, ACCEPTED, "Conflict", "a/first");
    }
}

#[test]
fn a_snat_address_needs_a_grant_and_may_not_be_the_clusters() {
    let mut scene = Scene::new();
    for (range, whose) in [("10.244.2.0/30", "pods"), ("10.0.0.2/32", "node2")] {
        scene.apply("a/b", with_snat("203.0.113.1", range));
        scene.assert_false("a/b", ACCEPTED, "ReservedAddress", whose);
    }
    let grants = json!({"a": {"addresses": ["203.0.113.0/28"], "staticBackends": ["10.9.0.0/24"]}});
    scene.settings.grants = serde_json::from_value(grants).unwrap();
    scene.apply("a/b", with_snat("203.0.113.1", "203.0.113.16/30"));
    scene.assert_false("a/b", ACCEPTED, "NotGranted", "203.0.113.16");
    scene.apply("a/b", with_snat("203.0.113.1", "203.0.113.12/30"));
    scene.assert_true("a/b", ACCEPTED);
}

#[test]
fn a_balancer_with_snat_waits_for_every_agent_to_have_it() {
    let mut scene = Scene::new();
    scene.apply("a/plain", spec("203.0.113.2", 53));
    scene.program();
    scene.report("node2", |report| assert!(report.features.remove("snat")));
    scene.apply("a/b", with_snat("203.0.113.1", "203.0.113.8/30"));
    scene.assert_false("a/b", ACCEPTED, "AgentsTooOld", "node2");
    scene.program();
    scene.assert_true("a/b", ACCEPTED);
}

#[test]
fn a_pool_hands_out_no_snat_address_of_a_balancer_that_waits() {
    let mut scene = with_pool(&["203.0.113.8-203.0.113.10"]);
    scene.apply("a/plain", spec("203.0.113.2", 53));
    scene.program();
    scene.report("node2", |report| assert!(report.features.remove("snat")));
    scene.apply("a/b", with_snat("203.0.113.1", "203.0.113.8/31"));
    scene.assert_false("a/b", ACCEPTED, "AgentsTooOld", "node2");
    assert_eq!(ask(&mut scene, "late"), ["203.0.113.10"]);
}
