//! The differences between two sorted maps, in one pass over each.

use std::cmp::Ordering;

/// A key that was added, removed, or given another value.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference<'a, K, V> {
    pub key: &'a K,
    pub old: Option<&'a V>,
    pub new: Option<&'a V>,
}

/// Both sides must be in the order of their keys, and so is the result.
pub fn diff<'a, K: Ord + 'a, V: 'a>(
    old: impl IntoIterator<Item = (&'a K, &'a V)>,
    new: impl IntoIterator<Item = (&'a K, &'a V)>,
    is_same: impl Fn(&V, &V) -> bool,
) -> impl Iterator<Item = Difference<'a, K, V>> {
    let (mut old, mut new) = (old.into_iter().peekable(), new.into_iter().peekable());
    std::iter::from_fn(move || {
        loop {
            let order = match (old.peek(), new.peek()) {
                (Some((old, _)), Some((new, _))) => old.cmp(new),
                (Some(_), None) => Ordering::Less,
                (None, _) => Ordering::Greater,
            };
            let (before, now) = (old.next_if(|_| order.is_le()), new.next_if(|_| order.is_ge()));
            let (key, _) = now.or(before)?;
            let (old, new) = (before.map(|(_, value)| value), now.map(|(_, value)| value));
            if !old.zip(new).is_some_and(|(old, new)| is_same(old, new)) {
                return Some(Difference { key, old, new });
            }
        }
    })
}
