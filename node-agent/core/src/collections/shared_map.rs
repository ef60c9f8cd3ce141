//! A sorted map whose copies share the entries that they have in common.
//!
//! The stages pass each other all balancers with every change. With this map a copy is a pointer, an edit copies one
//! chunk, and a comparison with an earlier copy skips the chunks that both have. Chunks are also nearly full, where
//! a `BTreeMap` that is filled in order takes twice the room of its entries.

use std::borrow::Borrow;
use std::fmt;
use std::iter::FlatMap;
use std::ops::Index;
use std::slice;
use std::sync::Arc;

use super::diff::{Difference, diff};

/// The square root of the most balancers, so that a chunk and the list of chunks cost the same to copy.
const LARGEST_CHUNK: usize = 64;

/// A chunk grows by this many entries at a time.
const GROWTH: usize = 4;

/// Never empty.
type Chunk<K, V> = Arc<Vec<(K, V)>>;

pub struct SharedMap<K, V> {
    chunks: Arc<Vec<Chunk<K, V>>>,
    len: usize,
}

type Pairs<'a, K, V> = std::iter::Map<slice::Iter<'a, (K, V)>, fn(&'a (K, V)) -> (&'a K, &'a V)>;
type Iter<'a, K, V> =
    FlatMap<slice::Iter<'a, Chunk<K, V>>, Pairs<'a, K, V>, fn(&'a Chunk<K, V>) -> Pairs<'a, K, V>>;

fn pairs<K, V>(chunk: &Chunk<K, V>) -> Pairs<'_, K, V> {
    chunk.iter().map(|(key, value)| (key, value))
}

impl<K, V> SharedMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn iter(&self) -> Iter<'_, K, V> {
        self.chunks.iter().flat_map(pairs)
    }

    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &K> + Clone {
        self.chunks.iter().flat_map(|chunk| chunk.iter()).map(|(key, _)| key)
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &V> + Clone {
        self.chunks.iter().flat_map(|chunk| chunk.iter()).map(|(_, value)| value)
    }

    /// The chunk in which the key belongs, and its place there. `None` if the map is empty.
    fn find<Q: Ord + ?Sized>(&self, key: &Q) -> Option<(usize, Result<usize, usize>)>
    where
        K: Borrow<Q>,
    {
        let chunk = self.chunks.partition_point(|chunk| chunk[0].0.borrow() <= key).saturating_sub(1);
        Some((chunk, self.chunks.get(chunk)?.binary_search_by(|(own, _)| own.borrow().cmp(key))))
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (chunk, place) = self.find(key)?;
        Some(&self.chunks[chunk][place.ok()?].1)
    }

    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.get(key).is_some()
    }
}

impl<K: Ord, V> SharedMap<K, V> {
    /// The keys that are not less than this one.
    pub fn keys_from(&self, first: &K) -> impl Iterator<Item = &K> + Clone + use<'_, K, V> {
        let (chunk, Ok(place) | Err(place)) = self.find(first).unwrap_or((0, Ok(0)));
        self.chunks[chunk..].iter().flat_map(|chunk| chunk.iter()).skip(place).map(|(key, _)| key)
    }

    /// What has changed since `old`. It is quick if one map was copied from the other, however long ago.
    pub fn diff_by<'a>(
        &'a self,
        old: &'a Self,
        is_same: impl Fn(&V, &V) -> bool,
    ) -> impl Iterator<Item = Difference<'a, K, V>> {
        diff(old.unshared_with(self), self.unshared_with(old), is_same)
    }

    fn unshared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a K, &'a V)> {
        let chunks = if Arc::ptr_eq(&self.chunks, &other.chunks) { &[][..] } else { &self.chunks };
        let mut others = other.chunks.iter().peekable();
        let is_own = move |chunk: &&Chunk<K, V>| {
            while others.next_if(|it| !Arc::ptr_eq(it, chunk) && it[0].0 < chunk[0].0).is_some() {}
            others.next_if(|it| Arc::ptr_eq(it, chunk)).is_none()
        };
        chunks.iter().filter(is_own).flat_map(pairs)
    }
}

impl<K: Ord, T> SharedMap<K, Arc<T>> {
    /// [`Self::diff_by`] the values' pointers.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = Difference<'a, K, Arc<T>>> {
        self.diff_by(old, Arc::ptr_eq)
    }
}

impl<K: Ord + Clone, V: Clone> SharedMap<K, V> {
    fn chunk_mut(&mut self, chunk: usize) -> &mut Vec<(K, V)> {
        Arc::make_mut(&mut Arc::make_mut(&mut self.chunks)[chunk])
    }

    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let (chunk, Ok(place)) = self.find(key)? else { return None };
        Some(&mut self.chunk_mut(chunk)[place].1)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        Arc::make_mut(&mut self.chunks).iter_mut().flat_map(Arc::make_mut).map(|(_, value)| value)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        match self.find(&key) {
            Some((chunk, Ok(place))) => {
                return Some(std::mem::replace(&mut self.chunk_mut(chunk)[place].1, value));
            }
            Some((chunk, Err(place))) => {
                let entries = self.chunk_mut(chunk);
                if entries.len() == entries.capacity() {
                    entries.reserve_exact(GROWTH);
                }
                entries.insert(place, (key, value));
                if entries.len() >= LARGEST_CHUNK {
                    let upper = Arc::new(entries.split_off(LARGEST_CHUNK / 2));
                    entries.shrink_to_fit();
                    Arc::make_mut(&mut self.chunks).insert(chunk + 1, upper);
                }
            }
            None => self.chunks = Arc::new(vec![Arc::new(vec![(key, value)])]),
        }
        self.len += 1;
        None
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (chunk, Ok(place)) = self.find(key)? else { return None };
        let (_, value) = self.chunk_mut(chunk).remove(place);
        self.len -= 1;
        if self.chunks[chunk].is_empty() {
            Arc::make_mut(&mut self.chunks).remove(chunk);
        }
        Some(value)
    }

    /// Inserts or removes an entry, and returns what the key had.
    pub fn set(&mut self, key: K, value: Option<V>) -> Option<V> {
        match value {
            Some(value) => self.insert(key, value),
            None => self.remove(&key),
        }
    }

    /// Frees the room that insertions have left in chunks that no copy shares.
    pub fn shrink_to_fit(&mut self) {
        let chunks = Arc::get_mut(&mut self.chunks).into_iter().flatten();
        chunks.filter_map(Arc::get_mut).for_each(Vec::shrink_to_fit);
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&K, &V) -> bool) {
        for (key, _) in self.clone().iter().filter(|(key, value)| !is_kept(key, value)) {
            self.remove(key);
        }
    }
}

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        Self { chunks: Arc::default(), len: 0 }
    }
}

impl<K, V> Clone for SharedMap<K, V> {
    fn clone(&self) -> Self {
        Self { chunks: Arc::clone(&self.chunks), len: self.len }
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for SharedMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}

impl<K: Ord, V: Eq> PartialEq for SharedMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.diff_by(other, V::eq).next().is_none()
    }
}

impl<K: Ord, V: Eq> Eq for SharedMap<K, V> {}

impl<K: Borrow<Q>, Q: Ord + ?Sized, V> Index<&Q> for SharedMap<K, V> {
    type Output = V;

    fn index(&self, key: &Q) -> &V {
        self.get(key).expect("the map has this key")
    }
}

impl<'a, K, V> IntoIterator for &'a SharedMap<K, V> {
    type Item = (&'a K, &'a V);
    type IntoIter = Iter<'a, K, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<K: Ord + Clone, V: Clone> Extend<(K, V)> for SharedMap<K, V> {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        entries.into_iter().for_each(|(key, value)| drop(self.insert(key, value)));
    }
}

impl<K: Ord + Clone, V: Clone> FromIterator<(K, V)> for SharedMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        map.extend(entries);
        map
    }
}

impl<K: Ord + Clone, V: Clone, const N: usize> From<[(K, V); N]> for SharedMap<K, V> {
    fn from(entries: [(K, V); N]) -> Self {
        entries.into_iter().collect()
    }
}

#[cfg(test)]
mod tests;
