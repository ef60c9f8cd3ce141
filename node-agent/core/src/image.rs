//! What the config maps hold, and the writes that change it.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Zeroable;
use ulb_layout::{
    Address, Backend, BackendId, Endpoint, Frontend, FrontendId, HandOffSettings, Hop, Page, PageKey, Peer,
    Pool, PoolId, Prefix, Sender,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub pools: BTreeMap<PoolId, PoolImage>,
    pub indexes: Indexes,
    pub hand_off: HandOffSettings,
    pub nodes: BTreeMap<Address, Peer>,
    pub routes: BTreeMap<Prefix, Hop>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolImage {
    pub pool: Pool,
    pub frontends: BTreeMap<FrontendId, Frontend>,
    pub backends: BTreeMap<BackendId, Backend>,
    pub source_ranges: BTreeSet<Prefix>,
    /// Which pages exist. What they hold is too big to keep.
    pub pages: BTreeSet<u16>,
}

/// The maps that lead from a packet to an id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indexes {
    pub frontends: BTreeMap<Endpoint, FrontendId>,
    pub senders: BTreeMap<Endpoint, Sender>,
    pub targets: BTreeMap<u64, BackendId>,
}

/// `None` removes the entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    ResetPoolCounters(PoolId),
    ResetBackendCounters(BackendId),
    HandOff(HandOffSettings),
    Node(Address, Option<Peer>),
    Route(Prefix, Option<Hop>),
    Pool(PoolId, Option<Pool>),
    SourceRange(Prefix, Option<()>),
    Page(PageKey, Option<Box<Page>>),
    Backend(BackendId, Option<Box<Backend>>),
    Frontend(FrontendId, Option<Frontend>),
    Target(u64, Option<BackendId>),
    Sender(Endpoint, Option<Sender>),
    FrontendIndex(Endpoint, Option<FrontendId>),
}

impl Write {
    /// Writes go in this order, so that a packet never follows a pointer to nothing: first what is
    /// pointed to, then the pointer, and for removals the other way round.
    pub fn phase(&self) -> u8 {
        match self {
            Self::ResetPoolCounters(_) | Self::ResetBackendCounters(_) => 0,
            Self::HandOff(_) | Self::Node(_, Some(_)) | Self::Route(_, Some(_)) => 0,
            Self::Backend(_, Some(_)) | Self::SourceRange(_, Some(_)) => 1,
            Self::Frontend(_, Some(_)) => 2,
            // A backend can answer before it can be picked.
            Self::Target(_, Some(_)) | Self::Sender(_, Some(_)) => 3,
            Self::Page(_, Some(_)) => 4,
            Self::Pool(_, Some(_)) => 5,
            Self::FrontendIndex(_, Some(_)) => 6,
            Self::FrontendIndex(_, None) | Self::Target(_, None) | Self::Sender(_, None) => 7,
            Self::Frontend(_, None) => 8,
            Self::Pool(_, None) => 9,
            Self::Page(_, None) | Self::SourceRange(_, None) => 10,
            Self::Backend(_, None) => 11,
            Self::Node(_, None) | Self::Route(_, None) => 12,
        }
    }
}

/// The keys whose values differ, each with its new value.
pub(crate) fn changes<'a, K: Ord + Copy, V: PartialEq + Copy>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>)> + 'a {
    // Comparing in step is far quicker than looking each key up, and most maps don't change.
    let differ = if old == new { 0 } else { usize::MAX };
    let put = new.iter().take(differ).filter(|(key, value)| old.get(key) != Some(value));
    let removed = old.keys().take(differ).filter(|key| !new.contains_key(key));
    put.map(|(key, value)| (*key, Some(*value))).chain(removed.map(|key| (*key, None)))
}

impl PoolImage {
    /// All but the content of pages, which only the caller knows.
    pub(crate) fn writes_to(&self, new: &Self, id: PoolId, writes: &mut Vec<Write>) {
        let backends = changes(&self.backends, &new.backends);
        writes.extend(backends.map(|(id, backend)| Write::Backend(id, backend.map(Box::new))));
        writes.extend(changes(&self.frontends, &new.frontends).map(|(id, entry)| Write::Frontend(id, entry)));
        for range in self.source_ranges.symmetric_difference(&new.source_ranges) {
            writes.push(Write::SourceRange(*range, new.source_ranges.contains(range).then_some(())));
        }
        writes.extend(
            self.pages.difference(&new.pages).map(|&page| Write::Page(PageKey { pool: id, page }, None)),
        );
        if self.pool != new.pool {
            writes.push(Write::Pool(id, (new.pool != Pool::zeroed()).then_some(new.pool)));
        }
    }
}

impl Indexes {
    pub(crate) fn writes_to(&self, new: &Self, writes: &mut Vec<Write>) {
        writes
            .extend(changes(&self.frontends, &new.frontends).map(|(key, id)| Write::FrontendIndex(key, id)));
        writes.extend(changes(&self.senders, &new.senders).map(|(key, sender)| Write::Sender(key, sender)));
        writes.extend(changes(&self.targets, &new.targets).map(|(key, id)| Write::Target(key, id)));
    }
}
