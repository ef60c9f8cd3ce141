//! A balancer's backends. Its versions share those that stay the same, so that one endpoint's change in a Service of
//! thousands copies only pointers, and a later stage can tell which backends to work on.

use std::cmp::Ordering;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::sync::Arc;

use super::balancer::Backend;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendList(Arc<Vec<Arc<Backend>>>);

/// What has become of a backend between two lists, with its indexes there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Kept { old: usize, new: usize },
    Removed(usize),
    Added(usize),
}

impl BackendList {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Backend> + ExactSizeIterator + Clone {
        self.0.iter().map(Arc::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Backend> {
        self.deref_mut().iter_mut().map(Arc::make_mut)
    }

    /// Each backend of either list once, in order. One that has changed is removed and added. So may be one that has
    /// not, unless both lists are in the order of their identities, as a Service's are.
    pub fn edits_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Edit> {
        let (mut old, mut new) = (0, 0);
        std::iter::from_fn(move || {
            let edit = match (earlier.get(old), self.get(new)) {
                // Equal `Arc`s are compared by their pointers first.
                (Some(was), Some(is)) if was == is => Edit::Kept { old, new },
                (Some(was), Some(is)) if order(was, is).is_gt() => Edit::Added(new),
                (Some(_), _) => Edit::Removed(old),
                (None, is) => is.map(|_| Edit::Added(new))?,
            };
            old += usize::from(!matches!(edit, Edit::Added(_)));
            new += usize::from(!matches!(edit, Edit::Removed(_)));
            Some(edit)
        })
    }
}

fn order(one: &Backend, other: &Backend) -> Ordering {
    (&one.identity, one.address.is_ipv6()).cmp(&(&other.identity, other.address.is_ipv6()))
}

impl Deref for BackendList {
    type Target = Vec<Arc<Backend>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for BackendList {
    fn deref_mut(&mut self) -> &mut Self::Target {
        Arc::make_mut(&mut self.0)
    }
}

impl Index<usize> for BackendList {
    type Output = Backend;

    fn index(&self, index: usize) -> &Backend {
        &self.0[index]
    }
}

impl IndexMut<usize> for BackendList {
    fn index_mut(&mut self, index: usize) -> &mut Backend {
        Arc::make_mut(&mut self.deref_mut()[index])
    }
}

impl<B: Into<Arc<Backend>>> FromIterator<B> for BackendList {
    fn from_iter<I: IntoIterator<Item = B>>(backends: I) -> Self {
        let mut backends = Vec::from_iter(backends.into_iter().map(B::into));
        backends.shrink_to_fit();
        Self(Arc::new(backends))
    }
}

impl<B: Into<Arc<Backend>>> From<Vec<B>> for BackendList {
    fn from(backends: Vec<B>) -> Self {
        backends.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Edit::{Added, Kept, Removed};
    use super::*;
    use crate::desired::{BackendState, Place, ServiceSet};

    /// Each letter is an identity, and a capital one is draining.
    fn list(letters: &str) -> BackendList {
        let backend = |letter: char| Backend {
            identity: letter.to_ascii_lowercase().into(),
            name: String::new(),
            address: [10, 0, 0, 1].into(),
            place: Place::Outside,
            state: if letter.is_uppercase() { BackendState::Draining } else { BackendState::Ready },
            ports: Vec::new(),
            weight: 1,
            services: ServiceSet::EMPTY,
            server_id: None,
            holder: None,
        };
        letters.chars().map(backend).collect()
    }

    #[test]
    fn the_edits_between_sorted_lists_keep_every_backend_that_is_the_same() {
        let edits = Vec::from_iter(list("bCdef").edits_since(&list("abce")));
        let kept = |old, new| Kept { old, new };
        assert_eq!(edits, [Removed(0), kept(1, 0), Removed(2), Added(1), Added(2), kept(3, 3), Added(4)]);
    }

    #[test]
    fn an_edit_of_a_copy_leaves_the_original_and_shares_the_other_backends() {
        let original = list("ab");
        let mut copy = original.clone();
        copy[1].state = BackendState::Draining;
        assert_eq!([&original, &copy], [&list("ab"), &list("aB")]);
        assert!(std::ptr::eq(&original[0], &copy[0]));
    }
}
