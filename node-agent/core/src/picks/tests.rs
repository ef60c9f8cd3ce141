use ulb_layout::mix;

use super::*;

fn eligible(count: u16) -> Vec<WeightedBackend> {
    (1..=count).map(|id| WeightedBackend { identity: mix(id.into()), id, weight: 1 }).collect()
}

fn unsplit(algorithm: Algorithm, eligible: &[WeightedBackend]) -> Vec<BackendId> {
    sequence(algorithm, &[Share { weight: 1, backends: eligible.to_vec() }])
}

/// Takes each share's weight and its number of backends. Their ids count from 1, through all shares.
fn split(shares: &[(u32, usize)]) -> Vec<Share> {
    let mut backends = eligible(1000).into_iter();
    let share = |&(weight, count)| Share { weight, backends: backends.by_ref().take(count).collect() };
    shares.iter().map(share).collect()
}

#[test]
fn maglev_gives_equal_shares() {
    for count in [2, 3, 40, 41, 163, 164, 655] {
        let mut places = vec![0_usize; count.into()];
        for id in unsplit(Algorithm::Maglev, &eligible(count)) {
            places[usize::from(id) - 1] += 1;
        }
        let (least, most) = (*places.iter().min().unwrap(), *places.iter().max().unwrap());
        assert!(least >= PLACES_PER_BACKEND && most - least <= 1, "{count}: {least} to {most}");
    }
}

#[test]
fn shares_follow_weights_to_within_one_place() {
    for algorithm in [Algorithm::Maglev, Algorithm::RoundRobin] {
        for weights in [&[1, 3][..], &[10, 20, 70], &[1, 1000], &[997, 998, 999, 1000, 991, 7]] {
            let weighted = eligible(9)
                .into_iter()
                .zip(weights)
                .map(|(backend, &weight)| WeightedBackend { weight, ..backend });
            let eligible: Vec<_> = weighted.collect();
            let sequence = unsplit(algorithm, &eligible);
            for backend in eligible {
                let share = f64::from(backend.weight) / f64::from(weights.iter().sum::<u16>());
                let places = sequence.iter().filter(|id| **id == backend.id).count() as f64;
                assert!((places - share * sequence.len() as f64).abs() <= 1.0, "{algorithm:?} {weights:?}");
            }
        }
    }
}

#[test]
fn maglev_ignores_the_order_of_backends() {
    let mut reversed = eligible(7);
    reversed.reverse();
    assert_eq!(unsplit(Algorithm::Maglev, &reversed), unsplit(Algorithm::Maglev, &eligible(7)));
}

#[test]
fn removing_a_backend_leaves_nearly_all_other_places_alone() {
    let (before, after) =
        (unsplit(Algorithm::Maglev, &eligible(10)), unsplit(Algorithm::Maglev, &eligible(9)));
    let moved = before.iter().zip(&after).filter(|(old, new)| **old != 10 && old != new).count();
    assert!(moved < before.len() / 50, "{moved} of {} moved", before.len());
}

#[test]
fn round_robin_keeps_the_order_and_pads_its_page_with_it() {
    let sequence = unsplit(Algorithm::RoundRobin, &eligible(3));
    let pages: Vec<_> = pages(&sequence).collect();
    assert_eq!((sequence, pages.len()), (vec![1, 2, 3], 1));
    assert_eq!(pages[0][..5], [1, 2, 3, 1, 2]);
}

#[test]
fn no_group_needs_more_pages_than_are_set_aside() {
    for count in 1..2000 {
        let pages = table_size(count as usize).div_ceil(PICKS_PER_PAGE);
        assert!(pages <= most_pages(1, count) as usize, "{count} backends");
    }
}

#[test]
fn a_share_follows_its_weight_however_many_backends_it_has() {
    let cases: [&[_]; 6] = [
        &[(90, 1), (10, 9)],
        &[(70, 2), (30, 0)],
        &[(20, 1), (80, 0)],
        &[(986, 1), (14, 39)],
        &[(999, 3), (1, 600)],
        &[(1_000_000, 7), (999_999, 11), (1, 13), (500_000, 0)],
    ];
    for (algorithm, case) in
        cases.iter().flat_map(|it| [(Algorithm::Maglev, it), (Algorithm::RoundRobin, it)])
    {
        let shares = split(case);
        let sequence = sequence(algorithm, &shares);
        let places_of = |id| sequence.iter().filter(|pick| **pick == id).count();
        let total: u32 = shares.iter().map(|share| share.weight).sum();
        for share in shares {
            let mut places = share.map(|backend| places_of(backend.id)).backends;
            places.extend(places.is_empty().then(|| places_of(DROPPED)));
            let wanted = f64::from(share.weight) / f64::from(total) * sequence.len() as f64;
            assert!((places.iter().sum::<usize>() as f64 - wanted).abs() <= 1.0, "{algorithm:?} {case:?}");
            assert!(
                places.iter().max().unwrap() - places.iter().min().unwrap() <= 1,
                "{algorithm:?} {case:?}"
            );
        }
    }
}

#[test]
fn round_robin_interleaves_the_shares_and_ends_on_a_whole_round() {
    assert_eq!(sequence(Algorithm::RoundRobin, &split(&[(5, 1), (5, 3)])), [1, 2, 1, 3, 1, 4]);
}

#[test]
fn with_only_dropped_shares_there_is_nothing_to_pick() {
    assert_eq!(sequence(Algorithm::Maglev, &split(&[(1, 0), (2, 0)])), []);
}

#[test]
fn backends_in_every_share_need_no_more_pages_than_in_one() {
    let shares = vec![Share { weight: 1, backends: eligible(40) }; 16];
    assert_eq!(sequence(Algorithm::Maglev, &shares).len(), MAGLEV_SIZES[0]);
}

/// Nodes of different releases must build the same table.
#[test]
fn maglev_builds_the_table_that_plain_walks_give() {
    let weighted =
        eligible(50).into_iter().map(|it| WeightedBackend { weight: it.id % 7 + 1, ..it }).collect();
    let unsplit = [eligible(2), eligible(41), weighted, eligible(5000)];
    let unsplit = unsplit.map(|backends| vec![Share { weight: 1, backends }]);
    for mut shares in unsplit.into_iter().chain([split(&[(3, 2), (1, 30)])]) {
        let table = sequence(Algorithm::Maglev, &shares);
        let (size, mut plain) = (table.len() as u64, vec![None; table.len()]);
        shares.iter_mut().for_each(|share| share.backends.sort_by_key(|backend| backend.identity));
        let mut steps = vec![0; 1 << 16];
        for (share, backend) in nested_turns(&shares).take(table.len()) {
            let WeightedBackend { identity, id, .. } = shares[share].backends[backend];
            let (hash, steps) = (mix(identity), &mut steps[usize::from(id)]);
            let place =
                |steps| (((hash >> 32) + steps * ((hash & 0xffff_ffff) % (size - 1) + 1)) % size) as usize;
            while plain[place(*steps)].is_some() {
                *steps += 1;
            }
            plain[place(*steps)] = Some(id);
        }
        assert!(table.into_iter().map(Some).eq(plain), "{size} places");
    }
}
