//! What the BPF maps hold of the configuration, and the writes that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use bytemuck::Zeroable;
use ulb_layout::snat::SnatPool;
use ulb_layout::{
    Address, Backend, BackendGroup, BackendId, Endpoint, Features, Frontend, FrontendFlags, FrontendId,
    GroupId, HandOffSettings, HomeSet, Hop, NodeRoute, Page, PageKey, PortOwner, PortPrefix, Prefix, Sender,
    Vip,
};

use crate::collections::{SharedMap, diff};

pub type GroupImages = SharedMap<GroupId, Arc<GroupImage>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub groups: BTreeMap<GroupId, GroupImage>,
    pub indexes: Indexes,
    pub host: HostImage,
}

/// What describes the host and its cluster rather than a balancer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostImage {
    pub hand_off: HandOffSettings,
    pub nodes: BTreeMap<Address, NodeRoute>,
    pub cluster_ranges: BTreeSet<Prefix>,
    pub routes: BTreeMap<Prefix, Hop>,
    pub octet_routes: BTreeMap<u8, Hop>,
    pub vips: BTreeMap<Address, Vip>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupImage {
    pub group: BackendGroup,
    pub frontends: BTreeMap<FrontendId, Frontend>,
    pub backends: SharedMap<BackendId, Backend>,
    /// Source ranges, and `serverInitiated` targets.
    pub ranges: BTreeSet<Prefix>,
    /// The nanoseconds between one source's packets, if those are limited.
    pub client_interval: Option<u64>,
    pub server_ids: BTreeMap<u64, BackendId>,
    pub homes: Option<Box<HomeSet>>,
    pub snat: Option<Box<SnatPool>>,
    /// Which pages exist. What they hold is too big to keep.
    pub pages: BTreeSet<u16>,
}

pub(crate) static NO_GROUP: LazyLock<GroupImage> = LazyLock::new(GroupImage::default);

/// The maps that lead from a packet to an id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indexes {
    pub frontends: SharedMap<Endpoint, FrontendId>,
    pub senders: SharedMap<Endpoint, Sender>,
    pub port_ranges: SharedMap<PortPrefix, Sender>,
    pub targets: SharedMap<u64, BackendId>,
    pub features: Features,
}

/// `None` removes the entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    ResetGroupCounters(GroupId),
    ResetBackendCounters(BackendId),
    HandOff(HandOffSettings),
    Node(Address, Option<NodeRoute>),
    Route(Prefix, Option<Hop>),
    OctetRoute(u8, Option<Hop>),
    BackendGroup(GroupId, Option<BackendGroup>),
    Range(Prefix, Option<()>),
    ClientRate(GroupId, Option<u64>),
    Homes(GroupId, Option<Box<HomeSet>>),
    SnatPool(GroupId, Option<Box<SnatPool>>),
    ServerId(u64, Option<BackendId>),
    Page(PageKey, Option<Box<Page>>),
    Backend(BackendId, Option<Box<Backend>>),
    Frontend(FrontendId, Option<Frontend>),
    Target(u64, Option<BackendId>),
    Sender(Endpoint, Option<Sender>),
    FrontendIndex(Endpoint, Option<FrontendId>),
    PortRange(PortPrefix, Option<Sender>),
    Features(Features),
    Vip(Address, Option<Vip>),
}

impl Write {
    /// Writes go in this order, so that a packet never follows a pointer to nothing: first what is
    /// pointed to, then the pointer, and for removals the other way round.
    pub fn phase(&self) -> u8 {
        match self {
            Self::ResetGroupCounters(_) | Self::ResetBackendCounters(_) => 0,
            Self::HandOff(_) | Self::Node(_, Some(_)) | Self::Route(_, Some(_)) | Self::OctetRoute(..) => 0,
            Self::Backend(_, Some(_)) | Self::Range(_, Some(_)) | Self::Homes(_, Some(_)) => 1,
            Self::SnatPool(_, Some(_)) => 1,
            Self::ClientRate(_, Some(_)) => 1,
            Self::Frontend(_, Some(_)) | Self::Features(_) => 2,
            // A backend can answer before it can be picked.
            Self::Target(_, Some(_)) | Self::Sender(_, Some(_)) => 3,
            Self::PortRange(range, Some(_)) if range.owner == PortOwner::BACKEND => 3,
            Self::Page(_, Some(_)) | Self::ServerId(..) => 4,
            Self::BackendGroup(_, Some(_)) => 5,
            Self::FrontendIndex(_, Some(_)) | Self::PortRange(_, Some(_)) => 6,
            // An address is announced only while it is served.
            Self::Vip(..) => 7,
            Self::FrontendIndex(_, None) | Self::PortRange(_, None) => 8,
            Self::Target(_, None) | Self::Sender(_, None) => 8,
            Self::Frontend(_, None) => 9,
            Self::BackendGroup(_, None) | Self::ClientRate(_, None) => 10,
            Self::Page(_, None) | Self::Range(_, None) | Self::Homes(_, None) | Self::SnatPool(_, None) => 11,
            Self::Backend(_, None) => 12,
            Self::Node(_, None) | Self::Route(_, None) => 13,
        }
    }

    /// Divides writes that are in order: those that add frontends and backends, those that lead packets to them, and
    /// those that remove the old ones.
    pub fn stages(writes: &[Self]) -> [&[Self]; 3] {
        let start = |phase| writes.iter().take_while(|write| write.phase() < phase).count();
        let (switch, removals) = (start(3), start(9));
        [&writes[..switch], &writes[switch..removals], &writes[removals..]]
    }
}

/// The keys whose values differ, each with its new value. The removals come last.
pub(crate) fn changes<K: Ord + Copy, V: PartialEq + Copy>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>)> {
    let all = diff(old, new, V::eq).map(|it| (*it.key, it.new.copied()));
    let (put, removed): (Vec<_>, Vec<_>) = all.partition(|(_, value)| value.is_some());
    put.into_iter().chain(removed)
}

/// Sets or removes an entry. Returns whether that changed anything.
pub(crate) fn apply<K: Ord, V: PartialEq + Copy>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> bool {
    value != if let Some(value) = value { map.insert(key, value) } else { map.remove(&key) }
}

pub(crate) fn range_writes<'a>(
    old: &'a BTreeSet<Prefix>,
    new: &'a BTreeSet<Prefix>,
) -> impl Iterator<Item = Write> + 'a {
    old.symmetric_difference(new).map(|range| Write::Range(*range, new.contains(range).then_some(())))
}

impl Image {
    /// Puts an entry of `RANGES` with its owner.
    pub fn add_range(&mut self, range: Prefix) {
        match range.scope {
            Prefix::CLUSTER_SCOPE => self.host.cluster_ranges.insert(range),
            scope => self.groups.entry(scope as GroupId).or_default().ranges.insert(range),
        };
    }

    pub fn add_server_id(&mut self, key: u64, backend: BackendId) {
        self.groups
            .entry(ulb_layout::connection_id::group_of(key))
            .or_default()
            .server_ids
            .insert(key, backend);
    }
}

impl GroupImage {
    /// The frontends that clients send to, and not those of SNAT addresses.
    pub fn vip_frontends(&self) -> impl DoubleEndedIterator<Item = (&FrontendId, &Frontend)> {
        self.frontends.iter().filter(|(_, frontend)| !frontend.has(FrontendFlags::SNAT_ADDRESS))
    }

    pub fn snat_frontends(&self) -> impl Iterator<Item = (&FrontendId, &Frontend)> {
        self.frontends.iter().filter(|(_, frontend)| frontend.has(FrontendFlags::SNAT_ADDRESS))
    }

    /// Adds every write except those of pages' content, which only the caller knows.
    pub(crate) fn writes_to(&self, new: &Self, id: GroupId, writes: &mut Vec<Write>) {
        let backends = new.backends.diff_by(&self.backends, Backend::eq);
        writes.extend(backends.map(|it| Write::Backend(*it.key, it.new.copied().map(Box::new))));
        writes.extend(changes(&self.frontends, &new.frontends).map(|(id, entry)| Write::Frontend(id, entry)));
        writes.extend(range_writes(&self.ranges, &new.ranges));
        writes.extend(changes(&self.server_ids, &new.server_ids).map(|(key, id)| Write::ServerId(key, id)));
        if self.client_interval != new.client_interval {
            writes.push(Write::ClientRate(id, new.client_interval));
        }
        if self.homes != new.homes {
            writes.push(Write::Homes(id, new.homes.clone()));
        }
        if self.snat != new.snat {
            writes.push(Write::SnatPool(id, new.snat.clone()));
        }
        writes.extend(
            self.pages.difference(&new.pages).map(|&page| Write::Page(PageKey { group: id, page }, None)),
        );
        if self.group != new.group {
            writes.push(Write::BackendGroup(id, (new.group != BackendGroup::zeroed()).then_some(new.group)));
        }
    }
}
