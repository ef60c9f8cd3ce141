//! How a password gets from its user's Secret to the agents', and nowhere else.

use serde_json::{Value, json};
use ulb_crds::condition::ACCEPTED;

use super::{nodes_of, two_racks};
use crate::tests::scene::Scene;
use crate::tests::scene::bgp::in_rack;
use crate::world::Update;

const SECRET: &str = "ulb-system/md5";
const AGENTS_SECRET: &str = "ulb-system/ulb-bgp";

fn with_secret(name: &str) -> Value {
    json!({"passwordSecret": {"name": name}, "nodeSelector": in_rack("a")})
}

fn scene() -> Scene {
    let mut scene = two_racks();
    scene.settle();
    scene.config_map_writes.clear();
    scene.secret(SECRET, "password", "hunter2");
    scene.peer("tor", with_secret("md5"));
    scene
}

#[test]
fn agents_get_a_password_before_its_peer_and_lose_it_after() {
    let mut scene = scene();
    assert_eq!(scene.passwords(), json!({"tor": "hunter2"}));
    assert!(scene.peer_config("tor").unwrap().has_password);
    scene.delete_peer("tor");
    assert_eq!(scene.passwords(), json!({}));
    assert_eq!(scene.config_map_writes, ["ulb-bgp", "ulb-cluster", "ulb-cluster", "ulb-bgp"]);
    scene.assert_idle();
}

#[test]
fn a_changed_password_is_followed_without_its_line_ending() {
    let mut scene = scene();
    let longest = "x".repeat(80);
    for (value, wanted) in
        [("one\n", "one"), ("two\r\n", "two"), (" three ", " three "), (&format!("{longest}\n"), &longest)]
    {
        scene.secret(SECRET, "password", value);
        assert_eq!(scene.passwords(), json!({"tor": wanted}));
    }
}

#[test]
fn a_bad_secret_leaves_the_last_good_password_running_through_a_restart() {
    let mut scene = scene();
    let good = scene.peer_config("tor");
    let long = "hunter2".repeat(12);
    for (key, value, words) in
        [("md5", "hunter2", "no key password"), ("password", "\n", "empty"), ("password", &long, "80 bytes")]
    {
        scene.secret(SECRET, key, value);
        scene.assert_false("tor", ACCEPTED, "NoPassword", words);
        scene.assert_idle();
        assert_eq!((scene.passwords(), scene.peer_config("tor")), (json!({"tor": "hunter2"}), good.clone()));
        let status = scene.settled_status("tor");
        let shown = format!(
            "{status} {:?} {:?}",
            scene.peer_events,
            Vec::from_iter(scene.world.config_maps.values())
        );
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn a_peer_whose_secret_is_gone_still_takes_new_nodes_but_no_new_router() {
    let mut scene = scene();
    scene.settle();
    scene.delete(Update::PasswordSecrets, SECRET);
    scene.rack(2, "a");
    scene.assert_false("tor", ACCEPTED, "NoPassword", "Secret ulb-system/md5 does not exist");
    assert_eq!(nodes_of(&mut scene, "tor"), json!(["node1", "node2"]));

    let before = scene.peer_config("tor");
    scene.peer("tor", json!({"address": "10.0.0.253", "passwordSecret": {"name": "other"}}));
    assert_eq!(scene.peer_config("tor"), before);
}

#[test]
fn a_new_peer_waits_for_its_secret_in_ulbs_namespace() {
    let mut scene = two_racks();
    scene.secret("team/md5", "password", "theirs");
    scene.peer("tor", with_secret("md5"));
    scene.assert_false("tor", ACCEPTED, "NoPassword", "does not exist");
    assert_eq!((scene.peer_config("tor"), scene.world.agent_passwords.only().is_some()), (None, false));
    scene.secret(SECRET, "password", "ours");
    scene.assert_true("tor", ACCEPTED);
}

#[test]
fn the_agents_secret_is_restored_even_while_its_source_is_gone() {
    let mut scene = scene();
    scene.settle();
    scene.delete(Update::PasswordSecrets, SECRET);
    scene.delete(Update::AgentPasswords, AGENTS_SECRET);
    assert_eq!(scene.passwords(), json!({"tor": "hunter2"}));
    scene.put(Update::AgentPasswords, AGENTS_SECRET, json!({"data": {"tor": "eA==", "stray": "eA=="}}));
    assert_eq!(scene.passwords(), json!({"tor": "hunter2"}));
}
