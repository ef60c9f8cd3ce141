//! An earlier agent could not read a config that learns ids.

use serde_json::json;
use ulb_crds::condition::ACCEPTED;

use super::scene::{Scene, spec, with};

#[test]
fn a_balancer_that_learns_ids_waits_for_every_agent_and_one_with_server_ids_does_not() {
    for format in [json!({"wireGuard": {}}), json!({"quic": {"length": 8}}), json!({"dtls": {"length": 6}})] {
        let (mut scene, named) = (Scene::new(), json!({"dtls": {"length": 6, "serverIdLength": 1}}));
        scene.apply("a/named", with(spec("203.0.113.2", 53), json!({"connectionId": named})));
        scene.program();
        scene.report("node2", |report| assert!(report.features.remove("learnedIds")));
        scene.apply("a/b", with(spec("203.0.113.1", 53), json!({"connectionId": format})));
        scene.assert_false("a/b", ACCEPTED, "AgentsTooOld", "node2");
        scene.assert_true("a/named", ACCEPTED);
        scene.program();
        scene.assert_true("a/b", ACCEPTED);
    }
}
