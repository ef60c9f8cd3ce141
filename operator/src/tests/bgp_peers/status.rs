//! What a `BgpPeer`'s status makes of the agents' reports.

use serde_json::{Value, json};
use ulb_crds::condition::READY;
use ulb_crds::report::BgpSessionReport;

use super::two_racks;
use crate::tests::scene::bgp::{in_rack, session};
use crate::tests::scene::{Scene, node, unready};
use crate::world::Update;

fn established() -> Scene {
    let mut scene = two_racks();
    scene.peer("tor", json!({}));
    scene.session("node1", None);
    scene.session("node2", None);
    scene.assert_true("tor", READY);
    scene
}

fn sessions(scene: &mut Scene) -> Value {
    scene.settled_status("tor")["summary"]["sessions"].take()
}

#[test]
fn a_session_that_is_down_comes_first_with_the_routers_reason_and_one_event() {
    let mut scene = established();
    scene.session("node2", Some("the router expects another AS number"));
    scene.assert_false("tor", READY, "SessionDown", "on node2: the router expects another AS number.");
    let (address, since) = ("10.0.0.254", "1970-01-01T00:00:00Z");
    let wanted = json!([
        {"node": "node2", "address": address, "state": "Down", "since": since, "routes": 0, "problem": "the router expects another AS number"},
        {"node": "node1", "address": address, "state": "Established", "since": since, "routes": 1, "firstRoutes": ["203.0.113.1"]},
    ]);
    assert_eq!(scene.settled_status("tor")["sessions"], wanted);
    scene.assert_idle();
    scene.session("node2", None);
    assert_eq!(sessions(&mut scene), "2/2");
    assert_eq!(
        Vec::from_iter(scene.peer_events.iter().map(|it| &it.reason)),
        ["Ready", "SessionDown", "Ready"]
    );
}

#[test]
fn each_gateway_of_a_node_has_a_session_of_its_own() {
    let mut scene = established();
    let second = BgpSessionReport {
        problem: Some("it takes no IPv6 routes".into()),
        bfd: Some("Up".into()),
        ..session(None)
    };
    let unrelated = BgpSessionReport { peer: "deleted".into(), ..session(None) };
    scene.report("node2", |report| report.bgp_sessions = vec![session(None), second, unrelated]);
    scene.assert_false("tor", READY, "RoutesHeldBack", "no IPv6 routes");
    assert_eq!(sessions(&mut scene), "3/3");
    assert_eq!(scene.settled_status("tor")["sessions"][0]["bfd"], "Up");
}

#[test]
fn the_last_report_of_a_dead_node_or_agent_does_not_count() {
    let mut scene = established();
    scene.report("node1", |report| {
        report.bgp_sessions.push(session(None));
        report.silent_nodes = Some(["node2".into()].into());
    });
    scene.assert_false("tor", READY, "NodeSilent", "on node2");
    assert_eq!(sessions(&mut scene), "1/2");
    scene.put(Update::Nodes, "node2", unready(node(2)));
    scene.assert_true("tor", READY);
    assert_eq!(sessions(&mut scene), "1/1");
    scene.pod("agent", "node1", "Running");
    scene.assert_false("tor", READY, "Pending", "the agent is not ready");
    assert_eq!(sessions(&mut scene), "0/1");
}

#[test]
fn the_report_of_a_node_that_is_not_selected_does_not_count() {
    let mut scene = established();
    scene.peer("tor", json!({"nodeSelector": in_rack("a")}));
    assert_eq!(sessions(&mut scene), "1/1");
    scene.peer("tor", json!({"nodeSelector": in_rack("c")}));
    scene.assert_false("tor", READY, "NoNodes", "nodeSelector");
    assert_eq!(scene.settled_status("tor")["sessions"], Value::Null);
}

#[test]
fn a_node_without_a_session_is_awaited_or_named_as_too_old() {
    let mut scene = established();
    scene.report("node2", |_| {});
    scene.assert_false("tor", READY, "Pending", "on node2: the agent has yet to report");
    scene.report("node2", |report| report.features.clear());
    scene.assert_false("tor", READY, "AgentsTooOld", "on node2");
}
