use serde_json::{Value, json};
use ulb_crds::condition::{ACCEPTED, BACKENDS_AVAILABLE, PORTS_ASSIGNED, PROGRAMMED};
use ulb_crds::limits::NAMED_PODS;
use ulb_crds::pods::{PodConfig, Pods};

use super::scene::{Scene, spec, with};
use crate::world::Update;

/// The balancer `a/b`, on a Service with no endpoints.
fn scene(fields: Value) -> Scene {
    let mut scene = Scene::new();
    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}]);
    scene.put(Update::Services, "a/dns", json!({"spec": {"ports": ports}}));
    let of_service = with(spec("203.0.113.1", 53), json!({"backends": {"service": {"name": "dns"}}}));
    scene.apply("a/b", with(of_service, fields));
    scene
}

fn holding() -> Scene {
    scene(json!({"affinity": {"holdFor": "60s"}}))
}

/// A pod of the StatefulSet `dns`, if its name says so.
fn create(scene: &mut Scene, name: &str, uid: &str, annotations: Value) {
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "dns", "uid": "set"});
    let metadata = json!({"uid": uid, "annotations": annotations, "ownerReferences": [owner]});
    scene.put(Update::PodMetadata, &format!("a/{name}"), json!({"metadata": metadata}));
}

fn endpoint(name: &str, uid: &str) -> Value {
    json!({"addresses": ["10.244.1.2"], "nodeName": "node1", "targetRef": {"kind": "Pod", "name": name, "uid": uid}})
}

fn list(scene: &mut Scene, pods: &[(&str, &str)]) {
    scene.endpoints("a/dns", "IPv4", pods.iter().map(|(name, uid)| endpoint(name, uid)).collect());
}

fn pods(scene: &mut Scene) -> Pods {
    scene.config("a/b").unwrap().pods
}

fn warnings(scene: &mut Scene) -> Vec<String> {
    scene.decide();
    scene.pod_warnings.drain(..).map(|event| event.reason).collect()
}

/// Lets time pass, and returns the ids that are held.
fn held_after(scene: &mut Scene, seconds: i64) -> Vec<u64> {
    scene.now += seconds;
    pods(scene).held.iter().map(|held| held.server_id).collect()
}

#[test]
fn a_server_id_is_the_annotation_else_the_ordinal_and_a_pod_is_named_only_once_seen() {
    let mut scene = holding();
    create(&mut scene, "dns-7", "ordinal", json!({}));
    create(&mut scene, "dns-8", "both", json!({"ulb.dev/server-id": "0x10", "ulb.dev/weight": " 5 "}));
    create(&mut scene, "other-9", "neither", json!({}));
    create(&mut scene, "dns-1", "predecessor", json!({}));
    list(&mut scene, &[("dns-7", "ordinal"), ("dns-8", "both"), ("other-9", "neither"), ("dns-1", "late")]);
    let named = |scene: &mut Scene| {
        ["ordinal", "both", "neither", "late"]
            .map(|uid| pods(scene).named.get(uid).map(|it| (it.server_id, it.weight)))
    };
    assert_eq!(named(&mut scene), [Some((Some(7), 1)), Some((Some(16), 5)), Some((None, 1)), None]);
    create(&mut scene, "dns-1", "late", json!({}));
    assert_eq!(named(&mut scene)[3], Some((Some(1), 1)));
}

#[test]
fn a_plain_balancer_names_only_pods_with_a_weight_and_stays_programmed_meanwhile() {
    let mut scene = scene(json!({}));
    create(&mut scene, "dns-0", "p", json!({}));
    list(&mut scene, &[("dns-0", "p")]);
    scene.program();
    assert_eq!(pods(&mut scene), Pods::default());
    create(&mut scene, "dns-0", "p", json!({"ulb.dev/weight": "0"}));
    assert_eq!(pods(&mut scene).named["p"], PodConfig { weight: 0, ..PodConfig::default() });
    scene.assert_true("a/b", PROGRAMMED);
    scene.assert_false("a/b", BACKENDS_AVAILABLE, "NoBackends", "weight 0");
}

#[test]
fn a_bad_annotation_is_reported_once_and_the_last_good_value_stays() {
    let mut scene = holding();
    create(&mut scene, "dns-0", "p", json!({"ulb.dev/server-id": "3", "ulb.dev/weight": "2"}));
    list(&mut scene, &[("dns-0", "p")]);
    let good = pods(&mut scene);
    create(
        &mut scene,
        "dns-0",
        "p",
        json!({"ulb.dev/server-id": "0x1000000000000", "ulb.dev/weight": "1.5"}),
    );
    assert_eq!(warnings(&mut scene), ["BadAnnotation"; 2]);
    scene.stale.mark_everything();
    assert_eq!(warnings(&mut scene), [""; 0]);
    assert_eq!(pods(&mut scene), good);
}

#[test]
fn a_server_id_that_is_shared_or_too_long_is_reported() {
    let mut scene = scene(json!({"connectionId": {"dtls": {"length": 4, "serverIdLength": 1}}}));
    create(&mut scene, "dns-255", "p", json!({}));
    create(&mut scene, "dns-256", "q", json!({}));
    create(&mut scene, "twin", "r", json!({"ulb.dev/server-id": "255"}));
    list(&mut scene, &[("dns-255", "p"), ("dns-256", "q"), ("twin", "r")]);
    assert_eq!(warnings(&mut scene), ["ServerIdTooLong", "SharedServerId"]);
}

fn with_two_blocks() -> Value {
    json!({"ports": [{"port": 53}, {"port": 50000, "endPort": 52500, "portsPerBackend": 1000}]})
}

#[test]
fn a_condition_names_each_pod_that_gets_no_block_of_ports() {
    let mut scene = scene(with_two_blocks());
    create(&mut scene, "twin", "twin", json!({"ulb.dev/server-id": "1"}));
    for name in ["dns-0", "dns-1", "dns-2", "other"] {
        create(&mut scene, name, name, json!({}));
    }
    for (third, reason) in [("dns-2", "TooFewPorts"), ("other", "NoServerId"), ("twin", "SharedServerId")] {
        list(&mut scene, &["dns-0", "dns-1", third].map(|name| (name, name)));
        scene.assert_false("a/b", PORTS_ASSIGNED, reason, third);
    }
    list(&mut scene, &["dns-0", "dns-1", "not-yet-seen"].map(|name| (name, name)));
    assert_eq!(scene.find_condition("a/b", PORTS_ASSIGNED), None);
    assert_eq!(pods(&mut scene).named["dns-1"].server_id, Some(1));
    create(&mut scene, "not-yet-seen", "not-yet-seen", json!({}));
    scene.assert_false("a/b", PORTS_ASSIGNED, "NoServerId", "not-yet-seen");
}

#[test]
fn a_balancer_with_own_ports_waits_for_every_agent_to_have_them() {
    let mut scene = scene(json!({}));
    scene.program();
    scene.report("node2", |report| assert!(report.features.remove("portsPerBackend")));
    scene.apply(
        "a/new",
        with(
            spec("203.0.113.2", 53),
            with(with_two_blocks(), json!({"backends": {"service": {"name": "dns"}}})),
        ),
    );
    scene.assert_false("a/new", ACCEPTED, "AgentsTooOld", "node2");
    scene.program();
    scene.assert_true("a/new", ACCEPTED);
}

#[test]
fn an_id_is_held_from_when_it_serves_until_it_has_been_gone_for_hold_for() {
    let mut scene = holding();
    create(&mut scene, "dns-0", "p", json!({}));
    create(&mut scene, "dns-1", "q", json!({}));
    list(&mut scene, &[("dns-0", "p"), ("dns-1", "q")]);
    assert_eq!(held_after(&mut scene, 3600), [0, 1]);
    list(&mut scene, &[]);
    assert_eq!(held_after(&mut scene, 0), [0, 1]);
    create(&mut scene, "dns-1", "successor", json!({}));
    list(&mut scene, &[("dns-1", "successor")]);
    assert_eq!(held_after(&mut scene, 30), [1, 0]);

    scene.plan = None;
    assert_eq!(held_after(&mut scene, 29), [1, 0]);
    assert_eq!(held_after(&mut scene, 1), [1]);
    assert_eq!(scene.next_hold_expiry, None);
}

#[test]
fn port_unreachable_ends_for_good_the_drain_of_a_pod_that_is_terminating() {
    let mut scene = scene(json!({}));
    create(&mut scene, "dns-0", "p", json!({}));
    let vni = scene.config("a/b").unwrap().vni;
    let port_unreachable = |scene: &mut Scene, node| {
        scene.report(node, |report| {
            report.port_unreachable = [(vni, ["10.244.1.2".parse().unwrap()].into())].into()
        });
    };
    let list_as = |scene: &mut Scene, conditions| {
        scene.endpoints(
            "a/dns",
            "IPv4",
            json!([with(endpoint("dns-0", "p"), json!({"conditions": conditions}))]),
        );
    };
    list_as(&mut scene, json!({"ready": false}));
    port_unreachable(&mut scene, "node1");
    assert_eq!(pods(&mut scene), Pods::default());
    scene.program();
    list_as(&mut scene, json!({"ready": false, "serving": true, "terminating": true}));
    port_unreachable(&mut scene, "node2");
    assert_eq!(pods(&mut scene), Pods::default());
    port_unreachable(&mut scene, "node1");
    scene.program();
    assert!(pods(&mut scene).named["p"].drained);
}

#[test]
fn past_the_limit_the_named_pods_stay_and_the_config_fits_a_config_map() {
    let mut scene = holding();
    let names: Vec<_> =
        (0..=NAMED_PODS).map(|n| (format!("dns-{n}"), format!("{:036}", NAMED_PODS - n))).collect();
    let listed: Vec<_> = names.iter().map(|(name, uid)| (name.as_str(), uid.as_str())).collect();
    listed.iter().for_each(|(name, uid)| create(&mut scene, name, uid, json!({})));
    list(&mut scene, &listed[..NAMED_PODS]);
    assert_eq!(warnings(&mut scene), [""; 0]);
    let full = pods(&mut scene);
    list(&mut scene, &listed);
    assert_eq!(warnings(&mut scene), ["TooManyPods"]);
    assert_eq!(pods(&mut scene), full);
    // Half, to leave room for a second family and for longer names.
    assert!(json!(full).to_string().len() < 1 << 19);
}
