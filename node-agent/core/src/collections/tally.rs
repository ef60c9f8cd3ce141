//! A multiset, for a union from which a contributor can be taken out again.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Add,
    Remove,
}

#[derive(Clone, Debug)]
pub struct Tally<K>(BTreeMap<K, usize>);

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Tally<K> {
    pub fn count(&mut self, sign: Sign, key: K) {
        match (sign, self.0.entry(key)) {
            (Sign::Add, entry) => *entry.or_default() += 1,
            (Sign::Remove, Entry::Occupied(entry)) if *entry.get() == 1 => drop(entry.remove()),
            (Sign::Remove, Entry::Occupied(mut entry)) => *entry.get_mut() -= 1,
            (Sign::Remove, Entry::Vacant(_)) => debug_assert!(false, "only what was added is removed"),
        }
    }

    pub fn contains(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    /// Each key, and how often it is there.
    pub fn iter(&self) -> impl Iterator<Item = (&K, usize)> {
        self.0.iter().map(|(key, count)| (key, *count))
    }
}
