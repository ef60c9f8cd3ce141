//! An update of the endpoints that have changed equals an update of all.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ulb_core::presence::{NodePresence, PodHash, PodState, Reach};

use super::presence::on_node_1;
use super::*;

/// A slice's Service, its suffix, its port's name, and its endpoints.
type Listed = (&'static str, &'static str, &'static str, Vec<Value>);

#[derive(Clone, Debug)]
enum Step {
    Slice(Listed),
    Relist(Vec<Listed>),
    /// How node-2 is heard, and what it says of its pods.
    Presence(Reach, Option<Vec<(&'static str, u8, PodState)>>),
    /// Whether node-2 is leaving, and whether it lacks an agent.
    Nodes(bool, bool),
    Wait(Duration),
}

impl Step {
    fn take(&self, agent: &mut Agent) {
        let slice = |(service, suffix, port, pods): &Listed| slice_with_port(service, suffix, port, pods);
        match self {
            Self::Slice(listed) => agent.see_slice(slice(listed)),
            Self::Relist(listed) => agent.see(Change::Slices(all(listed.iter().map(slice)))),
            Self::Presence(reach, pods) => {
                let word = |&(uid, host, state): &(&str, u8, _)| {
                    (PodHash::of(uid, [10, 244, 0, host].into()), state)
                };
                let pods = pods.as_ref().map(|pods| Arc::new(pods.iter().map(word).collect()));
                let node = NodePresence { reach: *reach, pods };
                agent.see(Change::Presence(Arc::new([("node-2".to_owned(), node)].into())))
            }
            Self::Nodes(is_leaving, lacks_agent) => {
                let (key, Some(ConfigObject::Cluster(mut config))) = cluster(&UIDS) else { unreachable!() };
                config.leaving.extend(is_leaving.then(|| "node-2".to_owned()));
                config.without_agent.extend(lacks_agent.then(|| "node-2".to_owned()));
                agent.see_config((key, Some(ConfigObject::Cluster(config))))
            }
            Self::Wait(time) => agent.wait(*time),
        };
    }
}

const UIDS: [&str; 2] = ["echo", "both"];
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// `both` has `echo`'s Service, and a second one.
fn configs() -> [(ObjectKey, Option<ConfigObject>); 2] {
    let service =
        |name| json!({"namespace": "shop", "name": name, "weight": 1, "targets": [{"slicePort": "coap"}]});
    let backends = json!({"services": {"services": [service("echo"), service("second")]}});
    [balancer("echo", json!({})), balancer("both", json!({"backends": backends}))]
}

fn agent() -> Agent {
    let mut agent = Agent { now: *START, ..Agent::new() };
    agent.see(keys(1));
    agent.see(Change::Configs(all(configs().into_iter().chain([cluster(&UIDS)]))));
    agent.see(Change::Slices(all([])));
    assert_eq!(agent.desired().balancers.len(), UIDS.len());
    agent
}

/// So few that pods move between the slices, and take each other's addresses.
fn pods() -> impl Strategy<Value = (&'static str, u8)> {
    (select(vec!["a", "b", "c", "d"]), 1..4_u8)
}

fn slices() -> impl Strategy<Value = Listed> {
    let conditions = select(vec!["ready serving", "ready serving", "serving terminating", "terminating", ""]);
    let pods = (pods(), conditions).prop_map(|((uid, host), conditions)| match uid {
        "d" => on_node_1(pod(uid, host, conditions)),
        _ => pod(uid, host, conditions),
    });
    let (services, ports) = (select(vec!["echo", "echo", "second"]), select(vec!["coap", "coap", "renamed"]));
    (services, select(vec!["x", "y"]), ports, prop::collection::vec(pods, 0..4))
}

fn steps() -> impl Strategy<Value = Step> {
    let reach = select(vec![Reach::Reachable, Reach::Reachable, Reach::Doubtful, Reach::Lost(*START)]);
    let words = (pods(), select(vec![PodState::Serving, PodState::NotServing, PodState::Gone]));
    let words = prop::collection::vec(words.prop_map(|((uid, host), state)| (uid, host, state)), 0..6);
    prop_oneof![
        8 => slices().prop_map(Step::Slice),
        1 => prop::collection::vec(slices(), 0..3).prop_map(Step::Relist),
        2 => (reach, prop::option::of(words)).prop_map(|(reach, words)| Step::Presence(reach, words)),
        1 => (any::<bool>(), prop::bool::weighted(0.3)).prop_map(|(leaves, lacks)| Step::Nodes(leaves, lacks)),
        3 => select(vec![MOMENT, UNLISTED_GRACE, GRACE]).prop_map(Step::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_changes_give_the_backends_that_updates_of_all_give(steps in prop::collection::vec(steps(), 1..20)) {
        let [mut incremental, mut whole] = [agent(), agent()];
        for step in steps {
            // Its config, even an unchanged one, has all of a balancer's endpoints looked at.
            for (key, config) in configs() {
                whole.state.apply(Change::Configs(Update::One(key, config)));
            }
            step.take(&mut incremental);
            step.take(&mut whole);
            prop_assert_eq!(incremental.desired(), whole.desired());
            prop_assert_eq!(incremental.state.next_deadline(), whole.state.next_deadline());
        }
    }
}
