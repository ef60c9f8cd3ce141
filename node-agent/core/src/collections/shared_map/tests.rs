use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use ulb_layout::mix;

use super::*;

#[test]
fn any_edits_give_the_entries_and_the_differences_of_a_plain_map() {
    let (mut map, mut plain) = (SharedMap::default(), BTreeMap::new());
    let mut copies = vec![(map.clone(), plain.clone())];
    // It grows to many chunks, and then loses them all.
    for (step, removals_in_4) in (0..3000).map(|step| (step, step / 750 + 1)) {
        let (key, value) = (mix(step) % 200, mix(step + 5000) % 3);
        if mix(step + 10_000) % 4 < removals_in_4 {
            assert_eq!(map.remove(&key), plain.remove(&key));
        } else {
            assert_eq!(map.insert(key, value), plain.insert(key, value));
        }
        if step % 25 == 0 {
            assert!(map.iter().eq(&plain) && map.len() == plain.len());
            assert!(map.keys_from(&key).eq(plain.range(key..).map(|(key, _)| key)));
            for (old, old_plain) in copies.iter().rev().step_by(9).take(3) {
                let keys = BTreeSet::from_iter(plain.keys().chain(old_plain.keys()));
                let all = keys.into_iter().map(|key| Difference {
                    key,
                    old: old_plain.get(key),
                    new: plain.get(key),
                });
                assert!(map.diff_by(old, u64::eq).eq(all.filter(|it| it.old != it.new)), "step {step}");
            }
            copies.push((map.clone(), plain.clone()));
        }
    }
    map.retain(|_, _| false);
    assert!(map.is_empty());
}

#[test]
fn one_edit_among_thousands_is_found_by_comparing_one_chunk() {
    let old: SharedMap<_, _> = (0..4096).map(|key| (key, 0)).collect();
    let (mut new, compared) = (old.clone(), Cell::new(0));
    new.insert(2000, 1);
    let is_same = |a: &i32, b: &i32| {
        compared.set(compared.get() + 1);
        a == b
    };
    assert!(new.diff_by(&old, is_same).map(|it| *it.key).eq([2000]));
    assert!(compared.get() <= LARGEST_CHUNK);
}
