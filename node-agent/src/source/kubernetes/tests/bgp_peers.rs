//! Which peers this node gets, and with which password.

use ulb_core::desired::Password;

use super::*;

fn see_peer(agent: &mut Agent, fields: Value) {
    let second = json!({"secs": 9, "nanos": 0});
    let mut peer = json!({
        "address": {"fixed": "10.0.0.9"}, "asn": 1, "localAsn": 2, "holdTime": second, "restartTime": second,
    });
    peer.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let content = json!({"version": 1, "nodes": {"node-1": []}, "balancers": [], "bgpPeers": {"tor": peer}});
    agent.see_config(config_map(config::CLUSTER_NAME, config::KIND_CLUSTER, &content));
}

fn see_password(agent: &mut Agent, password: Option<&str>) {
    let passwords = password.map(|it| [("tor".to_owned(), Password(it.into()))].into());
    agent.see(Change::Passwords(Update::One(key(config::PASSWORD_SECRET), passwords)));
}

#[test]
fn a_peer_that_selects_other_nodes_is_left_out() {
    let mut agent = Agent::with(&[]);
    for (node, count) in [("node-1", 1), ("node-2", 0)] {
        see_peer(&mut agent, json!({"nodes": [node]}));
        assert_eq!(agent.desired().bgp_peers.len(), count);
    }
}

#[test]
fn a_peer_waits_for_its_password_and_keeps_it_when_the_secret_goes() {
    let mut agent = Agent::with(&[]);
    let password = |agent: &Agent| agent.desired().bgp_peers.get("tor").map(|peer| peer.password.clone());
    see_peer(&mut agent, json!({"hasPassword": true}));
    assert_eq!(password(&agent), None);
    for secret in [Some("sesame"), None] {
        see_password(&mut agent, secret);
        assert_eq!(password(&agent), Some(Some(Password("sesame".into()))));
    }
    see_peer(&mut agent, json!({}));
    assert_eq!(password(&agent), Some(None));
}
