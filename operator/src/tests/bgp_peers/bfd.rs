//! BFD's ports on the nodes' own addresses belong to whichever came first.

use serde_json::{Value, json};
use ulb_crds::condition::ACCEPTED;

use super::two_racks;
use crate::tests::scene::bgp::in_rack;
use crate::tests::scene::{spec, with};

const NODE1: &str = "10.0.0.1";

fn bfd_in(rack: &str) -> Value {
    json!({"bfd": {}, "nodeSelector": in_rack(rack)})
}

#[test]
fn no_balancer_takes_a_port_of_bfd_on_a_node_where_it_runs() {
    let mut scene = two_racks();
    scene.apply("a/b", spec(NODE1, 53));
    scene.peer("tor", bfd_in("a"));
    let range = with(spec(NODE1, 1), json!({"ports": [{"port": 3000, "endPort": 4000}]}));
    for (refused, words) in [(spec(NODE1, 3784), "3784"), (spec(NODE1, 4784), "4784"), (range, "3784")] {
        scene.apply("a/b", refused);
        scene.assert_false("a/b", ACCEPTED, "ReservedPort", &format!("BgpPeer tor needs UDP port {words}"));
    }
    for allowed in [spec(NODE1, 3785), spec("10.0.0.2", 3784), spec("203.0.113.1", 3784)] {
        scene.apply("a/b", allowed);
        scene.assert_true("a/b", ACCEPTED);
    }
    scene.apply("a/b", spec(NODE1, 3784));
    scene.assert_idle();
    scene.assert_true("tor", ACCEPTED);
    scene.peer("tor", json!({}));
    scene.assert_true("a/b", ACCEPTED);
}

#[test]
fn bfd_waits_for_a_running_balancer_to_give_up_its_port() {
    let mut scene = two_racks();
    scene.peer("tor", bfd_in("b"));
    scene.apply("a/b", spec(NODE1, 3784));
    let before = scene.peer_config("tor");
    scene.peer("tor", bfd_in("a"));
    scene.assert_false("tor", ACCEPTED, "Conflict", "a/b serves on node node1");
    scene.assert_idle();
    scene.assert_true("a/b", ACCEPTED);
    assert_eq!(scene.peer_config("tor"), before);

    scene.apply("a/b", spec(NODE1, 53));
    scene.assert_true("tor", ACCEPTED);
    assert!(scene.peer_config("tor").unwrap().selects("node1"));
}
