//! What the config's pods do to a Service's backends.

use super::*;
use crate::source::kubernetes::holds::NAMING_PATIENCE;

const HOLD_FOR: Duration = Duration::from_secs(60);
const SERVER: &str = "server-id/7";

/// The config, with these pods under the server id 7, which is held or not.
fn holding(uids: &[&str], is_held: bool) -> (ObjectKey, Option<ConfigObject>) {
    let named: BTreeMap<_, _> = uids.iter().map(|uid| (uid, json!({"serverId": 7}))).collect();
    let held = json!({"serverId": 7, "name": "echo-7", "node": "node-2", "address": "10.244.0.1"});
    let pods = json!({"named": named, "held": Vec::from_iter(is_held.then_some(held))});
    balancer("echo", json!({"holdFor": HOLD_FOR, "pods": pods}))
}

fn started_with(config: (ObjectKey, Option<ConfigObject>), pods: &[Value]) -> Agent {
    let mut agent = Agent::new();
    agent.see(keys(1));
    agent.see(Change::Configs(all([cluster(&["echo"]), config])));
    agent.see(Change::Slices(all([slice("echo", "a", pods)])));
    agent
}

#[test]
fn without_hold_for_a_pod_keeps_its_uid_whatever_the_config_says_unless_it_is_drained() {
    let mut agent = Agent::with(&[ready("a", 1), ready("b", 2), pod("c", 3, "serving terminating")]);
    let named = json!({"a": {"serverId": 7, "weight": 5}, "c": {"drained": true}});
    agent.see_config(balancer("echo", json!({"pods": {"named": named}})));
    let backends = agent.desired().balancers["echo"].backends.iter();
    let found: Vec<_> = backends.map(|it| (it.identity.as_str(), it.weight, it.server_id)).collect();
    assert_eq!(found, [("a", 5, Some(7)), ("b", 1, None)]);
}

#[test]
fn a_successor_takes_the_identity_over_with_no_gap_whichever_news_comes_first() {
    for config_first in [true, false] {
        let mut agent = started_with(holding(&["a"], true), &[ready("a", 1)]);
        assert_eq!(agent.backends(), [(SERVER, Ready)]);
        for is_config in [config_first, !config_first] {
            match is_config {
                true => agent.see_config(holding(&["b"], true)),
                false => agent.see_pods(&[ready("b", 2)]),
            };
            assert_eq!(Vec::from_iter(agent.backends().iter().map(|it| it.0)), [SERVER]);
        }
        assert_eq!(agent.backends(), [(SERVER, Ready)]);
        assert_eq!(agent.desired().balancers["echo"].backends[0].address.to_string(), "10.244.0.2");
    }
}

#[test]
fn of_two_pods_with_one_id_the_ready_one_wins() {
    let pods = [pod("a", 1, "serving terminating"), ready("b", 2), pod("c", 3, "")];
    let agent = started_with(holding(&["a", "b", "c"], true), &pods);
    let [only] = agent.desired().balancers["echo"].backends.as_slice() else {
        panic!("expected one backend")
    };
    assert_eq!(only.name, "pod-b");
}

#[test]
fn an_agent_that_starts_during_a_wait_keeps_the_place_until_the_config_drops_it() {
    let mut agent = started_with(holding(&[], true), &[]);
    assert_eq!(agent.backends(), [(SERVER, Absent)]);
    agent.see_config(holding(&[], false));
    assert_eq!(agent.backends(), []);
    assert_eq!(agent.state.next_deadline(), None);
}

#[test]
fn with_the_operator_away_a_wait_still_ends_and_a_new_pod_is_the_last_resort() {
    let mut agent = started_with(holding(&["a"], true), &[ready("a", 1)]);
    agent.see_pods(&[ready("b", 1)]);
    assert_eq!(agent.backends(), [(SERVER, Absent)]);
    assert_eq!(agent.state.next_deadline(), Some(agent.now + NAMING_PATIENCE));
    agent.wait(HOLD_FOR - MOMENT);
    assert_eq!(agent.backends(), [("b", Draining), (SERVER, Absent)]);
    agent.wait(MOMENT);
    assert!(!agent.see_config(holding(&["a"], true)));
    assert_eq!(agent.backends(), [("b", Draining)]);
}
