//! `delivery: Redirect` needs a grant, and agents that know it.

use serde_json::{Value, json};
use ulb_crds::Delivery;
use ulb_crds::condition::ACCEPTED;

use super::scene::{Scene, spec, with};

fn delivering_by(delivery: &str) -> Value {
    with(spec("203.0.113.1", 53), json!({"delivery": delivery, "backends": {"service": {"name": "dns"}}}))
}

fn with_service() -> Scene {
    let mut scene = Scene::new();
    scene.service("a/dns", json!({"spec": {"ports": [{"name": "dns", "protocol": "UDP", "port": 53}]}}));
    scene
}

fn grant(scene: &mut Scene, is_granted: bool) {
    let grants = json!({"a": {"addresses": ["203.0.113.0/28"], "redirectDelivery": is_granted}});
    scene.settings.grants = serde_json::from_value(grants).unwrap();
    scene.program();
}

#[test]
fn without_the_grant_a_balancer_keeps_delivering_by_the_stack() {
    let mut scene = with_service();
    grant(&mut scene, false);
    scene.apply("a/b", delivering_by("Stack"));
    scene.assert_true("a/b", ACCEPTED);
    scene.apply("a/b", delivering_by("Redirect"));
    scene.assert_false("a/b", ACCEPTED, "NotGranted", "grants.a.redirectDelivery");
    assert_eq!(scene.config("a/b").unwrap().delivery, Delivery::Stack);
}

#[test]
fn with_the_grant_it_redirects() {
    let mut scene = with_service();
    grant(&mut scene, true);
    scene.apply("a/b", delivering_by("Redirect"));
    scene.assert_true("a/b", ACCEPTED);
    assert_eq!(scene.config("a/b").unwrap().delivery, Delivery::Redirect);
}

#[test]
fn taking_the_grant_away_stops_the_balancer() {
    let mut scene = with_service();
    scene.apply("a/b", delivering_by("Redirect"));
    scene.assert_true("a/b", ACCEPTED);
    grant(&mut scene, false);
    scene.assert_false("a/b", ACCEPTED, "NotGranted", "redirectDelivery");
    assert!(scene.config("a/b").is_none());
}

#[test]
fn a_balancer_that_redirects_waits_for_every_agent() {
    let mut scene = with_service();
    scene.apply("a/plain", spec("203.0.113.2", 53));
    scene.program();
    scene.report("node2", |report| assert!(report.features.remove("redirectDelivery")));
    scene.apply("a/b", delivering_by("Redirect"));
    scene.assert_false("a/b", ACCEPTED, "AgentsTooOld", "node2");
    scene.assert_true("a/plain", ACCEPTED);
    scene.program();
    scene.assert_true("a/b", ACCEPTED);
}
