//! Services, Gateways and balancers that get their routing from a pool.

use serde_json::{Value, json};
use ulb_crds::condition::{ACCEPTED, READY};

use crate::tests::scene::bgp::session;
use crate::tests::scene::gateway_api::{DNS, EDGE, assert_says, route};
use crate::tests::scene::{Scene, annotated, load_balancer, spec, with};
use crate::world::Update;

const SERVICE: &str = "team/service/dns";
const ALL: [&str; 5] = [SERVICE, EDGE, DNS, "team/pooled", "team/taker"];

fn announce_by(scene: &mut Scene, announce: Value) {
    scene.pool("public", json!({"ranges": ["203.0.113.1-203.0.113.9", "2001:db8::1"], "announce": announce}));
}

/// One balancer of each kind in [`ALL`], under `Layer2`.
fn scene() -> Scene {
    let mut scene = Scene::with_gateway();
    scene.object(DNS, route(json!([{"name": "edge"}])));
    scene.service("team/dns", load_balancer(json!({})));
    for (name, from) in
        [("team/pooled", json!({"pool": {}})), ("team/taker", json!({"service": {"name": "dns"}}))]
    {
        scene.apply(name, with(spec("", 54), json!({"addresses": null, "addressesFrom": from})));
    }
    scene.settle();
    scene
}

/// The same under `Bgp`, with the peer `tor`.
fn routed() -> Scene {
    let mut scene = scene();
    announce_by(&mut scene, json!({"mode": "Bgp"}));
    scene.peer("tor", json!({}));
    scene
}

/// Both nodes program the plan and have a session, but no route out.
fn withdraw(scene: &mut Scene) {
    scene.settle();
    for node in ["node1", "node2"] {
        scene.report(node, |report| report.bgp_sessions.push(session(None)));
    }
}

#[track_caller]
fn assert_announced(scene: &mut Scene, wanted: &Value) {
    for name in ALL {
        let config = scene.running(name).unwrap();
        assert_eq!(&json!(config.announcement()), wanted, "{name}");
        assert!(!(config.announce && config.routing.is_some()), "{name}");
    }
}

#[test]
fn every_kind_follows_its_pool_from_mode_to_mode() {
    let mut scene = scene();
    let by_bgp = json!({"mode": "Bgp", "bgp": {"communities": ["64512:1"]}});
    for announce in [by_bgp, json!({"mode": "Route"}), json!({"mode": "Layer2"})] {
        announce_by(&mut scene, announce.clone());
        assert_announced(&mut scene, &announce);
        scene.assert_idle();
    }
}

#[test]
fn every_kind_stays_in_its_mode_until_all_agents_can_route() {
    let mut scene = scene();
    scene.report("node2", |report| assert!(report.features.remove("routing")));
    announce_by(&mut scene, json!({"mode": "Route"}));
    scene.apply("team/new", with(spec("192.0.2.1", 53), json!({"announce": {"mode": "Route"}})));
    for name in [SERVICE, "team/pooled", "team/taker", "team/new"] {
        scene.assert_false(name, ACCEPTED, "AgentsTooOld", "node2");
    }
    assert_says(&scene.settled_status(EDGE), "Programmed=False/NoResources", "too old");
    scene.assert_idle();
    assert_announced(&mut scene, &json!({"mode": "Layer2"}));
    assert_eq!(scene.running("team/new"), None);
    scene.program();
    assert_announced(&mut scene, &json!({"mode": "Route"}));
}

#[test]
fn a_refused_service_keeps_its_routes() {
    let mut scene = routed();
    scene.settle();
    scene.service("team/dns", annotated(load_balancer(json!({})), json!({"ulb.dev/addresses": "typo"})));
    scene.assert_false(SERVICE, ACCEPTED, "Invalid", "keeps running");
    assert_announced(&mut scene, &json!({"mode": "Bgp", "bgp": {}}));
}

#[test]
fn services_gateways_and_routes_show_their_sessions_problem_and_then_their_count() {
    let mut scene = routed();
    for node in ["node1", "node2"] {
        scene.session(node, Some("nothing listens"));
    }
    let words = "BgpPeer tor on node1, node2: nothing listens";
    scene.assert_false(SERVICE, READY, "SessionDown", words);
    assert_says(&scene.settled_status(EDGE), "Programmed=False/NoResources", words);
    assert_says(&scene.settled_status(DNS)["parents"][0], "Ready=False/SessionDown", words);
    for node in ["node1", "node2"] {
        scene.session(node, None);
    }
    let words = "2 nodes have a route out";
    assert_says(&scene.settled_status(SERVICE), "Ready", words);
    assert_says(&scene.settled_status(EDGE), "Programmed", words);
    assert_says(&scene.settled_status(DNS)["parents"][0], "Ready", words);
}

#[test]
fn without_backends_a_gateway_stays_programmed_and_the_others_name_the_cause() {
    let mut scene = routed();
    scene.endpoints("team/dns", "IPv4", json!([]));
    withdraw(&mut scene);
    assert_says(&scene.settled_status(EDGE), "Programmed", "only while a UDPRoute has a backend");
    assert_says(&scene.settled_status(DNS)["parents"][0], "Ready=False/NoBackends", "team/dns");
    scene.assert_false(SERVICE, READY, "NoBackends", "team/dns");
}

#[test]
fn under_the_local_policy_only_nodes_with_an_endpoint_have_routes() {
    let mut scene = routed();
    scene.service("team/dns", load_balancer(json!({"externalTrafficPolicy": "Local"})));
    for name in [SERVICE, "team/taker"] {
        let config = scene.running(name).unwrap();
        assert_eq!((config.routing.is_some(), json!(config.ingress_nodes)), (true, json!(["node1"])));
    }
    scene.endpoints("team/dns", "IPv4", json!([]));
    scene.assert_false(SERVICE, READY, "NoIngressNodes", "externalTrafficPolicy");
    assert_eq!(scene.running(SERVICE).unwrap().routing, None);
}

#[test]
fn a_service_without_udp_is_announced_while_it_has_an_endpoint() {
    let mut scene = routed();
    scene.service("team/web", load_balancer(json!({"ports": [{"port": 80}]})));
    for ready in [false, true, false] {
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4",
            "ports": [{"port": 80, "protocol": "TCP"}],
            "endpoints": [{"addresses": ["10.244.1.6"], "conditions": {"ready": ready}}],
        });
        scene.put(Update::Slices, "team/web", slice);
        assert_eq!(scene.running("team/service/web").unwrap().has_other_backends, ready);
    }
    assert!(!scene.running(SERVICE).unwrap().has_other_backends);
    withdraw(&mut scene);
    scene.assert_false("team/service/web", READY, "NoBackends", "No endpoint is ready");
}
