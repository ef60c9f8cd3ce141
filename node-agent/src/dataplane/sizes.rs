//! The most room that the maps may have, and each map's length.

use std::net::IpAddr;

use ulb_core::picks::most_pages;
use ulb_core::plan::Capacity;
use ulb_core::room::{Bounds, Room};
use ulb_layout::table::Geometry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub associations_v4: u32,
    pub associations_v6: u32,
    pub reply_records: u32,
    /// The capacity with which tables start, if they are to grow.
    pub initial_associations: Option<u32>,
    pub config: Capacity,
    /// Whether there are other nodes to hand off to, and to report changes for.
    pub has_peers: bool,
    /// The possible CPUs, for each of which the kernel keeps a copy of a per-CPU map.
    pub cpus: u32,
}

/// By [`ulb_layout::spill::TableId`].
pub(super) const TABLES: [&str; 3] = ["ASSOCIATIONS_V4", "ASSOCIATIONS_V6", "REPLY_RECORDS"];
/// Tries take memory only for what they hold, so their limit can be generous.
const TRIE_ENTRIES: u32 = 1 << 23;
/// Both addresses of each node in the largest cluster that Kubernetes supports, with room to spare.
const NODE_ADDRESSES: u32 = 1 << 14;
/// A plan adds new entries before it removes old ones, so an index needs room for both.
pub(super) const OLD_AND_NEW: u32 = 2;
/// The ring's size in bytes. It holds 87,000 changes, so a short stall of the agent loses none of 50,000 a
/// second.
const CHANGES: u32 = 1 << 22;
/// A single host reads the ring only while it moves to new maps.
const FEW_CHANGES: u32 = 1 << 16;
/// The ring's size in bytes: some 7,000 small hand-offs, or 600 full ones.
const HELD: u32 = 1 << 20;
/// Up to here each CPU has its own counters, in 4 MiB. With more, shards take 88 MiB in all.
const MOST_CPUS_UNSHARDED: u32 = 32;
/// Each CPU keeps up to this many of an LRU map's free entries to itself: the kernel's `LOCAL_FREE_TARGET`.
const LRU_BATCH: u32 = 128;

/// If they can't be counted, loading fails and says why.
pub(super) fn possible_cpus() -> u32 {
    aya::util::nr_cpus().map_or(1, |cpus| cpus as u32)
}

pub(super) fn lru_length(usable: u32, cpus: u32) -> u32 {
    usable + LRU_BATCH * cpus
}

impl Sizes {
    pub fn cluster(associations: u32) -> Self {
        Self {
            associations_v4: associations,
            associations_v6: associations,
            reply_records: associations,
            initial_associations: None,
            config: Capacity {
                groups: 2 * 4096 + 1,
                frontends: 1 << 16,
                backends: 1 << 16,
                senders: 3 << 16,
            },
            has_peers: true,
            cpus: possible_cpus(),
        }
    }

    pub fn single_host(associations: u32) -> Self {
        Self { has_peers: false, ..Self::cluster(associations) }
    }

    /// Sizes for sbulb's flags: one VIP, and no port mapping. Only a server on this host then needs reply
    /// records.
    pub fn one_balancer(associations: u32, vip: IpAddr) -> Self {
        Self {
            associations_v4: if vip.is_ipv4() { associations } else { 1 },
            associations_v6: if vip.is_ipv6() { associations } else { 1 },
            reply_records: associations.min(8192),
            initial_associations: None,
            config: Capacity { groups: 8, frontends: 256, backends: 3072, senders: 13 << 10 },
            has_peers: false,
            cpus: possible_cpus(),
        }
    }

    pub fn bounds(&self) -> Bounds {
        let tables = [self.associations_v4, self.associations_v6, self.reply_records];
        Bounds::new(Room { tables, config: self.config }, self.initial_associations)
    }

    pub(super) fn snat_ports(&self) -> u32 {
        Geometry::for_capacity(self.associations_v4.max(self.associations_v6)).capacity()
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.cpus > MOST_CPUS_UNSHARDED
    }

    /// The LRU maps. One that is pinned with another length is kept, since that is not worth a migration.
    pub(super) fn cache_lengths(&self) -> [(&'static str, u32); 3] {
        [("DATAGRAMS", 4096), ("OWN_FLOWS", 4096), ("CLOSED_PORTS", 1024)]
            .map(|(name, usable)| (name, lru_length(usable, self.cpus)))
    }

    /// Each other map that the programs declare with one entry, and its real length. A map whose length depends on
    /// `room` must be in [`super::Maps::reopen`] too.
    pub(super) fn lengths(&self, room: &Room) -> [(&'static str, u32); 32] {
        let buckets = |capacity| Geometry::for_capacity(capacity).buckets();
        let with_peers = |length| if self.has_peers { length } else { 1 };
        let per_cpu = |length| if self.is_sharded() { 1 } else { length };
        let sharded = |length| if self.is_sharded() { length } else { 1 };
        let (Capacity { frontends, backends, senders, .. }, groups) = (room.config, self.config.groups);
        [
            (TABLES[0], buckets(room.tables[0])),
            (TABLES[1], buckets(room.tables[1])),
            (TABLES[2], buckets(room.tables[2])),
            ("FRONTENDS", frontends),
            ("FRONTEND_INDEX", OLD_AND_NEW * frontends),
            ("VIPS", frontends),
            ("ARRIVALS", with_peers(frontends)),
            ("BACKENDS", backends),
            ("BACKEND_COUNTERS", per_cpu(backends)),
            ("BACKEND_SHARDS", sharded(backends)),
            ("UNTRANSLATED", backends),
            ("TARGETS", with_peers(OLD_AND_NEW * backends)),
            ("NAMED_BY", backends),
            ("SERVER_IDS", OLD_AND_NEW * backends),
            ("SENDERS", OLD_AND_NEW * (senders + backends)),
            ("POOLS", room.config.groups),
            // A copy would miss some counts, and the number of associations is worked out from these.
            ("POOL_COUNTERS", per_cpu(groups)),
            ("GROUP_SHARDS", sharded(groups)),
            ("UNTRANSLATED_COUNTS", groups),
            ("TURNS", groups),
            ("ADMISSIONS", groups),
            ("SWEPT", groups),
            ("HOMES", groups),
            ("CHANGES", if self.has_peers { CHANGES } else { FEW_CHANGES }),
            ("HELD", if self.has_peers { HELD } else { FEW_CHANGES }),
            ("SNAT_POOLS", groups),
            ("ID_COUNTERS", groups),
            ("PICKS", most_pages(room.config.groups, backends)),
            ("NODES", NODE_ADDRESSES),
            ("RANGES", TRIE_ENTRIES),
            ("PORT_RANGES", TRIE_ENTRIES),
            ("ROUTES", TRIE_ENTRIES),
        ]
    }
}
