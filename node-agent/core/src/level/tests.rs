use std::time::{Duration, Instant};

use ulb_layout::loads::{Loads, point};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Address, Port, mix};

use super::loads::{self, Patience, Pickers};
use super::{Census, FairShares, Run, Selection, Targets};
use crate::desired::Algorithm;
use crate::picks::{Share, WeightedBackend};

/// Its backends' ids count from `first`.
fn share(weight: u32, first: u16, weights: &[u16]) -> Share {
    let backend = |(id, &weight)| WeightedBackend { identity: mix(u64::from(id)), id, weight };
    Share { weight, backends: (first..).zip(weights).map(backend).collect() }
}

fn even(backends: usize) -> [Share; 1] {
    [share(1, 0, &vec![1; backends])]
}

fn census(counts: &[u32]) -> Census {
    Census(counts.to_vec())
}

/// The counts after `clients` more have come to homes that hear nothing of each other.
fn after_picks(shares: &[Share], counts: &[u32], homes: u32, clients: u64) -> Vec<u32> {
    let parts = |seed| loads::parts(shares, &census(counts), Pickers { homes, seed });
    let (mut homes, mut after) = (Vec::from_iter((0..homes).map(|seed| (0, parts(seed)))), census(counts));
    for client in 0..clients {
        let home = mix(client) as usize % homes.len();
        let (turn, parts) = &mut homes[home];
        let part = parts.iter_mut().find(|part| point(*turn) <= part.last_point).unwrap();
        let place = Loads::place_of(*part.words.iter().min().unwrap()).unwrap();
        part.words[place] += Loads::word(part.steps[place].into(), 0);
        after.add(part.backends[place]);
        *turn += 1;
    }
    after.0
}

#[test]
fn sixteen_homes_together_fill_new_backends_without_overshooting() {
    let after = after_picks(&even(6), &[1000, 1000, 1000, 0, 0, 0], 16, 3000);
    assert!(after.iter().all(|count| count.abs_diff(1000) <= 50), "{after:?}");
}

#[test]
fn homes_break_ties_differently() {
    let after = after_picks(&even(16), &[0; 16], 16, 16);
    assert!(after.iter().all(|count| *count <= 5), "{after:?}");
}

#[test]
fn a_new_canary_gets_only_its_services_share_of_new_clients() {
    let after = after_picks(&[share(9, 0, &[1, 1]), share(1, 2, &[1])], &[5000, 0, 0], 1, 1000);
    assert!(after[0] == 5000 && after[2].abs_diff(100) <= 3, "{after:?}");
}

#[test]
fn a_group_of_several_parts_is_levelled_as_a_whole() {
    let before = Vec::from_iter((0..600).map(|id| if id < 300 { 10 } else { 0 }));
    let after = after_picks(&even(600), &before, 1, 3000);
    assert!(after.iter().all(|count| count.abs_diff(10) <= 1), "{after:?}");
    assert_eq!(loads::parts(&even(8193), &census(&[]), Pickers { homes: 1, seed: 0 }), []);
}

#[test]
fn the_scheduler_changes_with_each_backend_and_weight() {
    let all = [share(1, 1, &[1, 1]), share(1, 2, &[1, 1]), share(1, 1, &[1, 2]), share(1, 1, &[1])];
    assert_eq!(std::collections::BTreeSet::from_iter(all.map(|it| loads::scheduler(&[it]))).len(), 4);
}

#[test]
fn targets_follow_the_weights_and_round_so_that_the_fewest_move() {
    let targets = |shares: &[Share], counts: &[u32]| -> Vec<_> {
        FairShares::new(shares).targets(&census(counts)).iter().map(|it| it.should_have).collect()
    };
    assert_eq!(targets(&even(4), &[200, 0, 0, 0]), [50; 4]);
    assert_eq!(targets(&even(3), &[0, 300, 0]), [100; 3]);
    assert_eq!(targets(&even(4), &[0, 0, 5, 5]), [2, 2, 3, 3]);
    assert_eq!(targets(&even(3), &[3, 4, 3]), [3, 4, 3]);
    assert_eq!(targets(&[share(1, 0, &[3, 1])], &[0, 100, 77]), [75, 25], "the third takes no new clients");
    let dropped = Share { weight: 5, backends: Vec::new() };
    assert_eq!(targets(&[share(9, 0, &[1, 1]), share(1, 2, &[1]), dropped], &[100, 0, 0]), [45, 45, 10]);
}

#[test]
fn small_differences_are_neither_skew_nor_worth_a_move() {
    let judge = |counts: &[u32]| {
        let shares = FairShares::new(&even(counts.len()));
        (shares.skew(&census(counts)), shares.is_uneven(&census(counts)))
    };
    assert_eq!(judge(&[200, 0, 0, 0]), (4.0, true));
    assert_eq!(judge(&[82, 70, 25, 23]), (1.64, true));
    assert_eq!(judge(&[12, 0]), (1.0, true));
    assert_eq!([judge(&[55, 45]), judge(&[2, 0]), judge(&[0, 0]), judge(&[])], [(1.0, false); 4]);
}

#[test]
fn the_longest_idle_move_first_and_only_as_many_as_a_backend_has_too_many() {
    let targets = [(1, FairShares::new(&[share(1, 1, &[1; 4])]).targets(&census(&[0, 5, 3])))].into();
    let key = |tick| Key::association(1, Address::from_v4_word(tick), Port::new(1));
    let moves = |most| {
        let mut selection = Selection::new(&targets, most);
        for (backend, tick) in
            [(1, 90), (1, 50), (2, 30), (1, 70), (2, 20), (1, 10), (2, 25), (1, 80), (9, 1)]
        {
            selection.offer(&key(tick), Value::new(backend, 1, tick, true));
        }
        Vec::from_iter(
            selection.into_moves().iter().map(|it| (it.client.client().0.v4_word(), it.from, it.to)),
        )
    };
    assert_eq!(moves(100), [(10, 1, 4), (20, 2, 3), (50, 1, 4), (70, 1, 3)]);
    assert_eq!(moves(2), moves(100)[..2]);
}

#[test]
fn a_burst_leaves_the_programs_tally_alone_for_five_seconds_from_its_first_count() {
    let (mut patience, written) = (Patience::default(), Instant::now());
    let accepted = [60, 61, 64, 65].map(|at| patience.accepts(false, written + Duration::from_secs(at)));
    assert_eq!(accepted, [false, false, false, true]);
    assert!(Patience::default().accepts(true, written));
}

/// Levels two backends by ten moves a batch, and calls `between` on their counts after each. Returns the counts at the
/// end, and how many clients each has given.
fn after_run(mut counts: [u32; 2], algorithm: Algorithm, between: fn(&mut [u32; 2])) -> [[u32; 2]; 2] {
    let targets = |counts: &[u32]| Targets::from([(1, FairShares::new(&even(2)).targets(&census(counts)))]);
    let (mut run, mut given) = (Run::new(&targets(&counts), 10), [0; 2]);
    while let Some(mut selection) = run.plan(targets(&counts), algorithm) {
        for (backend, count) in (0..).zip(counts) {
            let key = |number| Key::association(1, Address::from_v4_word(number), Port::new(backend));
            (0..count).for_each(|number| selection.offer(&key(number), Value::new(backend, 1, 1, true)));
        }
        for batch in selection.into_moves().chunks(10) {
            for step in batch {
                counts[usize::from(step.from)] -= 1;
                given[usize::from(step.from)] += 1;
                counts[usize::from(step.to)] += 1;
            }
            run.note(batch);
            between(&mut counts);
        }
    }
    [counts, given]
}

#[test]
fn a_run_makes_no_more_moves_than_it_first_found_and_takes_none_back() {
    assert_eq!(after_run([400, 0], Algorithm::Maglev, |_| ()), [[200, 200], [200, 0]]);
    assert_eq!(after_run([400, 0], Algorithm::Maglev, |counts| counts[0] += 50)[1], [200, 0]);
    assert_eq!(after_run([400, 0], Algorithm::Maglev, |counts| counts[1] += 50)[1], [100, 0]);
}

#[test]
fn moves_stop_when_new_clients_have_filled_the_emptiest_backend() {
    let arrive = |counts: &mut [u32; 2]| counts[1] += 20;
    assert_eq!(after_run([200, 0], Algorithm::LeastAssociations, arrive), [[150, 150], [50, 0]]);
}
