//! An update of the endpoints that have changed equals an update of all.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    /// One of the Service's slices, its port's name, and its endpoints.
    Slice(&'static str, &'static str, Vec<Value>),
    Wait(Duration),
}

fn steps() -> impl Strategy<Value = Step> {
    let conditions = select(vec!["ready serving", "ready serving", "serving terminating", "terminating", ""]);
    // So few that pods move between the slices, and take each other's addresses.
    let pods = (select(vec!["a", "b", "c", "d"]), 1..4_u8, conditions)
        .prop_map(|(uid, host, it)| pod(uid, host, it));
    let slices =
        (select(vec!["x", "y"]), select(vec!["coap", "coap", "renamed"]), prop::collection::vec(pods, 0..4));
    prop_oneof![
        3 => slices.prop_map(|(suffix, port, pods)| Step::Slice(suffix, port, pods)),
        1 => select(vec![MOMENT, UNLISTED_GRACE, GRACE]).prop_map(Step::Wait),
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
    fn any_changes_of_slices_give_the_backends_that_updates_of_all_give(steps in prop::collection::vec(steps(), 1..20)) {
        let [mut incremental, mut whole] = [Agent::with(&[]), Agent::with(&[])];
        for step in steps {
            let before = incremental.state.next_deadline();
            let is_update = match &step {
                Step::Slice(..) => true,
                Step::Wait(time) => before.is_some_and(|deadline| deadline <= incremental.now + *time),
            };
            if is_update {
                // Its config, even an unchanged one, has all of a balancer's endpoints looked at.
                let (key, config) = balancer("echo", json!({}));
                whole.state.apply(Change::Configs(Update::One(key, config)));
            }
            for agent in [&mut incremental, &mut whole] {
                match &step {
                    Step::Slice(suffix, port, pods) => agent.see_slice(slice_with_port("echo", suffix, port, pods)),
                    Step::Wait(time) => agent.wait(*time),
                };
            }
            prop_assert_eq!(incremental.desired(), whole.desired());
            let wait = |agent: &Agent| agent.state.next_deadline().map(|deadline| deadline - agent.now);
            prop_assert_eq!(wait(&incremental), wait(&whole));
        }
    }
}
