use serde_json::json;
use ulb_crds::condition::{ACCEPTED, ADDRESSES_UNIQUE, NODES_FIT, PROGRAMMED, READY, REPLIES_TRANSLATED};
use ulb_crds::report::AddressConflict;
use ulb_crds::{NodeCounts, ProxyProtocol, UdpBalancerStatus};

use super::scene::{Scene, node, spec, unready, with};
use crate::world::Update;

fn scene() -> Scene {
    let mut scene = Scene::new();
    scene.apply("a/b", spec("203.0.113.1", 53));
    scene
}

#[test]
fn ready_waits_for_every_node_to_program_this_generation() {
    let mut scene = scene();
    scene.report("node1", |_| {});
    scene.assert_false("a/b", READY, "Pending", "node2");
    assert_eq!(scene.status("a/b").nodes, Some(NodeCounts { programmed: 1, total: 2 }));
    scene.program();
    scene.assert_true("a/b", READY);

    scene.apply("a/b", spec("203.0.113.1", 54));
    scene.assert_false("a/b", READY, "Pending", "node1, node2");
    let status = scene.status("a/b");
    assert_eq!(status.observed_generation, Some(2));
    assert!(status.conditions.iter().all(|condition| condition.observed_generation == Some(2)));
}

#[test]
fn a_node_that_is_down_is_not_waited_for_unless_all_are() {
    let mut scene = scene();
    scene.report("node1", |_| {});
    scene.put(Update::Nodes, "node2", unready(node(2)));
    scene.assert_true("a/b", READY);
    scene.put(Update::Nodes, "node1", unready(node(1)));
    scene.assert_false("a/b", READY, "NoNodes", "agent.nodeSelector");
}

#[test]
fn a_nodes_own_reason_reaches_the_status() {
    let mut scene = scene();
    let vni = scene.config("a/b").unwrap().vni;
    scene.report("node1", |report| report.failed = [(vni, "no room".into())].into());
    scene.report("node2", |report| report.problem = Some("no uplink".into()));
    scene.assert_false("a/b", PROGRAMMED, "Failed", "node node1: no room; node node2: no uplink");
}

#[test]
fn a_nodes_obstacle_is_named_while_it_lasts_and_only_for_pods() {
    let mut scene = scene();
    scene.apply("a/pods", with(spec("203.0.113.2", 53), json!({"backends": {"service": {"name": "dns"}}})));
    let is_named = |status: UdpBalancerStatus| status.conditions.iter().any(|it| it.type_ == NODES_FIT);
    scene.program();
    scene.report("node2", |report| report.obstacles = [("conntrack".into(), "full".into())].into());
    scene.assert_false("a/pods", NODES_FIT, "PacketsMayBeLost", "node node2, conntrack: full");
    assert!(!is_named(scene.status("a/b")));
    scene.program();
    assert!(!is_named(scene.status("a/pods")));
}

#[test]
fn another_host_with_the_address_is_named_and_stops_only_a_new_address() {
    let mut scene = scene();
    let vni = scene.config("a/b").unwrap().vni;
    let report = |scene: &mut Scene, announced| {
        let (address, mac) = ([203, 0, 113, 1].into(), "02:00:00:00:00:07".into());
        scene.program();
        scene.report("node1", |report| {
            report.conflicts = [(vni, AddressConflict { address, mac, announced })].into()
        });
    };
    report(&mut scene, false);
    scene.assert_false("a/b", READY, "AddressInUse", "02:00:00:00:00:07 answers for 203.0.113.1");
    report(&mut scene, true);
    scene.assert_true("a/b", READY);
    scene.assert_false("a/b", ADDRESSES_UNIQUE, "AddressInUse", "02:00:00:00:00:07");
    scene.program();
    assert!(scene.status("a/b").conditions.iter().all(|it| it.type_ != ADDRESSES_UNIQUE));
}

#[test]
fn a_pod_whose_replies_leave_from_no_vip_is_named_on_its_own_balancer_while_that_lasts() {
    let mut scene = scene();
    scene.apply("a/other", spec("203.0.113.2", 53));
    let is_named =
        |status: UdpBalancerStatus| status.conditions.iter().any(|it| it.type_ == REPLIES_TRANSLATED);
    scene.program();
    let vni = scene.config("a/b").unwrap().vni;
    scene.report("node2", |report| report.untranslated = [(vni, [[10, 244, 2, 7].into()].into())].into());
    scene.assert_false("a/b", REPLIES_TRANSLATED, "WrongSource", "10.244.2.7 on node node2");
    assert!(!is_named(scene.status("a/other")));
    scene.report("node2", |report| report.untranslated.clear());
    assert!(!is_named(scene.status("a/b")));
}

#[test]
fn a_report_in_another_format_proves_nothing() {
    let mut scene = scene();
    scene.program();
    scene.report("node2", |report| report.version += 1);
    scene.assert_false("a/b", READY, "Pending", "node2");
}

#[test]
fn a_selector_that_matches_no_node_is_not_ready() {
    let mut scene = scene();
    let edge = json!({"ingressNodeSelector": {"matchExpressions": [{"key": "edge", "operator": "Exists"}]}});
    scene.apply("a/b", with(spec("203.0.113.1", 53), edge));
    scene.program();
    scene.assert_false("a/b", READY, "NoIngressNodes", "ingressNodeSelector");
}

#[test]
fn time_alone_changes_no_status() {
    let mut scene = scene();
    let before = scene.status("a/b");
    scene.now += 3600;
    scene.stale.mark_everything();
    assert_eq!(scene.status("a/b"), before);
    scene.program();
    assert_eq!(scene.condition("a/b", READY).last_transition_time.0, scene.time());
}

#[test]
fn each_fault_and_each_recovery_gives_one_event() {
    let events = |scene: &mut Scene| -> Vec<String> {
        scene.status("a/b");
        scene.status_events.drain(..).map(|event| event.reason).collect()
    };
    let mut scene = scene();
    assert_eq!(events(&mut scene), [""; 0]);
    scene.program();
    assert_eq!(events(&mut scene), ["Ready"]);
    scene.apply("a/b", with(spec("203.0.113.1", 53), json!({"backends": {"service": {"name": "absent"}}})));
    assert_eq!(events(&mut scene), ["ServiceNotFound"]);
    scene.program();
    assert_eq!(events(&mut scene), [""; 0]);
}

#[test]
fn the_announcing_node_is_the_ready_one_that_said_so_last() {
    let mut scene = scene();
    let vni = scene.config("a/b").unwrap().vni;
    for node in ["node1", "node2", "node1"] {
        scene.report(node, |report| report.announcing = [vni].into());
        assert_eq!(scene.status("a/b").announcing_node.as_deref(), Some(node));
    }
    scene.report("node2", |report| report.announcing.clear());
    scene.put(Update::Nodes, "node1", unready(node(1)));
    assert_eq!(scene.status("a/b").announcing_node, None);
    scene.assert_false("a/b", READY, "NotAnnounced", "announce.mode");
}

#[test]
fn a_balancer_with_nothing_to_announce_is_ready_without_an_announcer() {
    for fields in [json!({"announce": {"mode": "None"}}), json!({"addresses": ["10.0.0.1"]})] {
        let mut scene = scene();
        scene.apply("a/b", with(spec("203.0.113.1", 53), fields));
        scene.program();
        scene.report("node1", |report| report.announcing.clear());
        scene.assert_true("a/b", READY);
    }
}

#[test]
fn a_balancer_runs_without_the_proxy_protocol_until_every_agent_has_it() {
    let mut scene = scene();
    scene.report("node2", |report| assert!(report.features.remove("proxyProtocol")));
    let before = scene.config("a/b");
    assert!(!serde_json::to_string(&before).unwrap().contains("proxyProtocol"));
    scene.apply("a/b", with(spec("203.0.113.1", 53), json!({"proxyProtocol": "V2"})));
    scene.assert_false("a/b", ACCEPTED, "AgentsTooOld", "node2");
    assert_eq!(scene.config("a/b"), before);
    scene.program();
    assert_eq!(scene.config("a/b").unwrap().proxy_protocol, Some(ProxyProtocol::V2));
}

#[test]
fn each_way_of_levelling_load_waits_until_every_agent_has_it() {
    for (feature, fields) in [
        ("clientLimits", json!({"limits": {"perClient": {"packetsPerSecond": 1}}})),
        ("leastAssociations", json!({"algorithm": "LeastAssociations"})),
        ("rebalance", json!({"affinity": {"rebalance": {"clientsPerSecond": 1}}})),
    ] {
        let mut scene = scene();
        scene.report("node2", |report| assert!(report.features.remove(feature)));
        scene.apply("a/b", with(spec("203.0.113.1", 53), fields));
        scene.assert_false("a/b", ACCEPTED, "AgentsTooOld", "node2");
    }
}
