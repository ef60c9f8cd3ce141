//! All the maps: applying a plan's writes, and reading back what they hold.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use ulb_core::image::{HostImage, Image, Indexes, Write};
use ulb_core::plan::Capacity;
use ulb_core::room::{Bounds, Room};
use ulb_layout::connection_id::NamedBy;
use ulb_layout::learned_ids::LearnedIds;
use ulb_layout::loads::{LoadKey, Loads};
use ulb_layout::spill::TableId;
use ulb_layout::table::{Key, Value};
use ulb_layout::{
    Address, BackendCounters, BackendId, BackendShard, ClosedPort, Endpoint, FrontendId, GroupCounters,
    GroupId, HomeSet, Hop, NodeRoute, OwnFlow, Page, PageKey, PortPrefix, Prefix, RecentSlot, Sender,
    UntranslatedReply, Vip,
};

use super::client_rates::ClientRates;
use super::counters::CounterMap;
use super::host::HostEntry;
use super::learned_ids::{IdCursor, IdMaps};
use super::map::Map;
use super::own_clients::OwnClients;
use super::sizes::Sizes;
use super::snat::SnatMaps;
use super::spills::Spills;
use super::swept::SweptCounts;
use super::tables::{Slots, Tables};

pub struct Maps {
    pub bounds: Bounds,
    pub host: HostEntry,
    pub tables: Tables,
    pub snat: SnatMaps,
    pub learned_ids: IdMaps,
    pub spills: Spills,
    pub swept: SweptCounts,
    pub turns: Map<u32, u64>,
    admissions: Map<u32, u64>,
    pub client_rates: ClientRates,
    pub picks: Map<PageKey, Page>,
    pub loads: Map<LoadKey, Loads>,
    pub frontend_index: Map<Endpoint, FrontendId>,
    pub senders: Map<Endpoint, Sender>,
    pub targets: Map<u64, BackendId>,
    pub nodes: Map<Address, NodeRoute>,
    pub ranges: Map<Prefix, u8>,
    pub port_ranges: Map<PortPrefix, Sender>,
    pub server_ids: Map<u64, BackendId>,
    pub named_by: Map<u32, NamedBy>,
    pub homes: Map<GroupId, HomeSet>,
    pub vips: Map<Address, Vip>,
    pub routes: Map<Prefix, Hop>,
    octet_routes: Map<u32, Hop>,
    pub own_flows: Map<OwnFlow, u32>,
    pub own_clients: OwnClients,
    pub closed_ports: Map<ClosedPort, u32>,
    pub recent_senders: Map<u32, RecentSlot>,
    pub untranslated: Map<BackendId, UntranslatedReply>,
    pub untranslated_counts: Map<u32, u64>,
    pub masqueraded_at: Map<u32, u64>,
    /// By backend id: an interface's index, and 0 for no XDP program.
    pub pod_veths: Map<u32, [u32; 2]>,
    backend_counters: CounterMap<BackendCounters, BackendShard>,
    group_counters: CounterMap<GroupCounters, GroupCounters>,
}

impl std::ops::Deref for Maps {
    type Target = Tables;

    fn deref(&self) -> &Tables {
        &self.tables
    }
}

impl Maps {
    pub fn open(folder: &Path, sizes: &Sizes) -> Result<Self> {
        let tables = Tables::open(folder)?;
        let host = HostEntry::open(&Map::open(folder, "HOST")?)?;
        Ok(Self {
            bounds: sizes.bounds(),
            learned_ids: IdMaps::open(folder, host.secret())?,
            host,
            tables,
            snat: SnatMaps::open(folder, sizes.snat_ports())?,
            spills: Spills::open(folder)?,
            swept: SweptCounts::open(&Map::open(folder, "SWEPT")?)?,
            turns: Map::open(folder, "TURNS")?,
            admissions: Map::open(folder, "ADMISSIONS")?,
            client_rates: ClientRates::open(folder)?,
            picks: Map::open(folder, "PICKS")?,
            loads: Map::open(folder, "LOADS")?,
            frontend_index: Map::open(folder, "FRONTEND_INDEX")?,
            senders: Map::open(folder, "SENDERS")?,
            targets: Map::open(folder, "TARGETS")?,
            nodes: Map::open(folder, "NODES")?,
            ranges: Map::open(folder, "RANGES")?,
            port_ranges: Map::open(folder, "PORT_RANGES")?,
            server_ids: Map::open(folder, "SERVER_IDS")?,
            named_by: Map::open(folder, "NAMED_BY")?,
            homes: Map::open(folder, "HOMES")?,
            vips: Map::open(folder, "VIPS")?,
            routes: Map::open(folder, "ROUTES")?,
            octet_routes: Map::open(folder, "OCTET_ROUTES")?,
            own_flows: Map::open(folder, "OWN_FLOWS")?,
            own_clients: OwnClients::open(folder)?,
            closed_ports: Map::open(folder, "CLOSED_PORTS")?,
            recent_senders: Map::open(folder, "RECENT_SENDERS")?,
            untranslated: Map::open(folder, "UNTRANSLATED")?,
            untranslated_counts: Map::open(folder, "UNTRANSLATED_COUNTS")?,
            masqueraded_at: Map::open(folder, "MASQUERADED_AT")?,
            pod_veths: Map::open(folder, "POD_VETHS")?,
            backend_counters: CounterMap::open(folder, "BACKEND_COUNTERS", "BACKEND_SHARDS")?,
            group_counters: CounterMap::open(folder, "POOL_COUNTERS", "GROUP_SHARDS")?,
        })
    }

    /// Opens anew each map that [`Room`] gives its size.
    pub(super) fn reopen(&self, folder: &Path) -> Result<()> {
        TableId::ALL.into_iter().try_for_each(|id| self.table(id).reopen(folder))?;
        self.learned_ids.reopen()?;
        self.frontends.reopen(folder)?;
        self.frontend_index.reopen(folder)?;
        self.vips.reopen(folder)?;
        self.backends.reopen(folder)?;
        self.backend_counters.reopen(folder)?;
        self.untranslated.reopen(folder)?;
        self.targets.reopen(folder)?;
        self.named_by.reopen(folder)?;
        self.server_ids.reopen(folder)?;
        self.senders.reopen(folder)?;
        self.groups.reopen(folder)?;
        self.picks.reopen(folder)
    }

    pub fn room(&self) -> Room {
        Room { tables: TableId::ALL.map(|id| self.table(id).capacity()), config: self.capacity() }
    }

    /// The same, once the resizing that has begun is done.
    pub fn coming_room(&self) -> Room {
        let (targets, room) = (self.spills.targets(), self.room());
        Room { tables: std::array::from_fn(|id| targets[id].unwrap_or(room.tables[id])), ..room }
    }

    /// A table may outgrow its next size before it has got it.
    pub fn raise_target(&self, id: TableId) -> Result<()> {
        let Some(target) = self.spills.targets()[id as usize] else { return Ok(()) };
        let raised = self.bounds.holding(id as usize, target, self.table(id).estimate()?);
        if raised == target { Ok(()) } else { self.spills.raise(id, raised) }
    }

    /// Ids lie by their associations' slots, so both must be from the same side of a resize.
    pub fn slots_and_ids(&self) -> (Slots, IdCursor) {
        let _shared = self.gate.share();
        (self.slots(), self.learned_ids.tables().cursor())
    }

    /// The ids of the client's association, if that has the backend of `value`. It waits for a switch to end.
    pub fn ids_of(&self, key: &Key<3>, value: Value) -> Result<LearnedIds> {
        let _shared = self.gate.share();
        self.learned_ids.tables().ids_of(self, key, value)
    }

    pub fn capacity(&self) -> Capacity {
        Capacity {
            groups: self.groups.length(),
            frontends: self.frontends.length(),
            backends: self.backends.length(),
            senders: self.senders.length() / super::sizes::OLD_AND_NEW - self.backends.length(),
        }
    }

    pub fn write(&self, write: &Write) -> Result<()> {
        match write {
            Write::ResetGroupCounters(id) => {
                self.turns.put(&u32::from(*id), &0)?;
                self.admissions.put(&u32::from(*id), &0)?;
                self.untranslated_counts.put(&u32::from(*id), &0)?;
                self.swept.reset(*id);
                self.group_counters.reset(*id)
            }
            Write::ResetBackendCounters(id) => {
                put_entry(&self.named_by, *id, None)?;
                self.untranslated.set(id, None)?;
                self.backend_counters.reset(*id)
            }
            Write::HandOff(settings) => {
                self.host.set_hand_off(settings);
                Ok(())
            }
            Write::Node(address, peer) => self.nodes.set(address, peer.as_ref()),
            Write::Route(prefix, hop) => self.routes.set(prefix, hop.as_ref()),
            Write::OctetRoute(octet, hop) => put_entry(&self.octet_routes, (*octet).into(), hop.as_ref()),
            Write::BackendGroup(id, group) => {
                self.learned_ids.follow(*id, group.as_ref())?;
                put_entry(&self.groups, *id, group.as_ref())
            }
            Write::Features(features) => {
                self.host.set_features(*features);
                Ok(())
            }
            Write::Range(range, present) => self.ranges.set(range, present.map(|()| &1)),
            Write::PortRange(ports, sender) => self.port_ranges.set(ports, sender.as_ref()),
            Write::ServerId(key, id) => self.server_ids.set(key, id.as_ref()),
            Write::ClientRate(id, interval) => self.client_rates.set(*id, *interval),
            Write::Homes(id, homes) => self.homes.set(id, homes.as_deref()),
            Write::SnatPool(id, pool) => self.snat.set_pool(*id, pool.as_deref()),
            Write::Vip(address, vip) => self.vips.set(address, vip.as_ref()),
            Write::Page(key, page) => self.picks.set(key, page.as_deref()),
            Write::Backend(id, backend) => put_entry(&self.backends, *id, backend.as_deref()),
            Write::Frontend(id, frontend) => {
                if let Some(frontend) = frontend {
                    self.own_clients.ensure()?;
                    self.learned_ids.prepare_for(frontend, &self.tables)?;
                }
                self.snat.prepare_for(frontend.as_ref());
                put_entry(&self.frontends, *id, frontend.as_ref())
            }
            Write::Target(target, id) => self.targets.set(target, id.as_ref()),
            Write::Sender(endpoint, sender) => self.senders.set(endpoint, sender.as_ref()),
            Write::FrontendIndex(endpoint, id) => self.frontend_index.set(endpoint, id.as_ref()),
        }
    }

    pub fn image(&self) -> Result<Image> {
        let vips =
            self.vips.entries()?.into_iter().map(|(address, vip)| (address, Vip { yielded_at: 0, ..vip }));
        let mut image = Image {
            groups: self.tables.groups()?,
            indexes: Indexes {
                frontends: self.frontend_index.entries()?.into_iter().collect(),
                senders: self.senders.entries()?.into_iter().collect(),
                port_ranges: self.port_ranges.entries()?.into_iter().collect(),
                targets: self.targets.entries()?.into_iter().collect(),
                features: self.host.features(),
            },
            host: HostImage {
                hand_off: self.host.hand_off(),
                nodes: self.nodes.entries()?,
                routes: self.routes.entries()?,
                octet_routes: (self.octet_routes.entries()?.into_iter())
                    .filter(|(_, hop)| hop.has_route())
                    .map(|(octet, hop)| (octet as u8, hop))
                    .collect(),
                vips: vips.collect(),
                ..HostImage::default()
            },
        };
        self.ranges.keys()?.into_iter().for_each(|range| image.add_range(range));
        self.server_ids.entries()?.into_iter().for_each(|(key, backend)| image.add_server_id(key, backend));
        for (group, interval) in self.client_rates.intervals()? {
            image.groups.entry(group).or_default().client_interval = Some(interval);
        }
        for (group, homes) in self.homes.entries()? {
            image.groups.entry(group).or_default().homes = Some(Box::new(homes));
        }
        for (key, pool) in self.snat.pools.entries()? {
            image.groups.entry(key.group()).or_default().snat = Some(Box::new(pool));
        }
        for key in self.picks.keys()? {
            image.groups.entry(key.group).or_default().pages.insert(key.page);
        }
        Ok(image)
    }

    /// `key` is in its wide form. The backend that the result names may be gone.
    pub fn association(&self, key: &Key<3>) -> Result<Option<Value>> {
        if key.is_v4() {
            self.associations_v4.find(&key.narrow::<1>(), &self.host.secret())
        } else {
            self.associations_v6.find(key, &self.host.secret())
        }
    }

    /// How many associations the group has. It reads counters, not the table.
    pub fn associations(&self, group: GroupId) -> Result<u64> {
        let (swept, counters) = (self.swept.of(group), self.group_counters(group)?);
        Ok(counters.made.saturating_sub(counters.evicted + counters.removed + swept.trimmed + swept.others))
    }

    /// The backend's counters, summed over the CPUs.
    pub fn backend_counters(&self, id: BackendId) -> Result<BackendCounters> {
        self.backend_counters.total(id)
    }

    /// The group's counters, summed over the CPUs. Group 0 has the drops that belong to no balancer.
    pub fn group_counters(&self, id: GroupId) -> Result<GroupCounters> {
        self.group_counters.total(id)
    }
}

fn put_entry<V: Pod>(array: &Map<u32, V>, id: u16, entry: Option<&V>) -> Result<()> {
    array.put(&id.into(), entry.unwrap_or(&Zeroable::zeroed()))
}
