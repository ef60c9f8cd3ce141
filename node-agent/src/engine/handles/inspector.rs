//! A read-only view of the running data plane, for the verbs.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::portable::{Association, IdMap};
use ulb_layout::learned_ids::{LearnedId, LearnedIds};
use ulb_layout::loads::{LoadKey, MAX_PARTS, point};
use ulb_layout::table::{Key, Value};
use ulb_layout::{
    Address, Backend, BackendGroup, BackendId, ClosedPort, Endpoint, Frontend, FrontendId, GroupId, HomeSet,
    NodeRoute, OwnFlow, Page, PageKey, Port, PortOwner, PortPrefix, Prefix, connection_id,
};

use super::counters::Counters;
use crate::dataplane::Maps;
use crate::engine::entry::TableEntry;
use crate::engine::ids::CurrentIds;
use crate::engine::snapshot::Snapshot;
use crate::engine::snat;

#[derive(Clone)]
pub struct Inspector {
    pub(in crate::engine) maps: Arc<Maps>,
    pub(in crate::engine) ids: CurrentIds,
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
}

impl Inspector {
    pub fn counters(&self) -> Counters {
        Counters(Arc::clone(&self.maps))
    }

    /// The programs' clock.
    pub fn tick(&self) -> u32 {
        self.maps.host.tick()
    }

    /// `client`'s port must be 0 where affinity is by address. The backend that the result names may be gone.
    pub fn association(&self, group: GroupId, client: SocketAddr) -> Result<Option<Value>> {
        self.maps.association(&Key::association(group, client.ip().into(), Port::new(client.port())))
    }

    /// An entry with its SNAT mapping and its learned ids. `None` if its group or backend is gone.
    pub fn portable(&self, ids: &IdMap, key: &Key<3>, value: Value) -> Result<Option<Association>> {
        let tables = ids.mapping_key(key, value).and_then(|_| self.maps.snat.tables());
        let mut association = snat::portable(tables.as_deref(), ids, key, value)?;
        if let Some(association) = association.as_mut().filter(|_| ids.learns_ids(key.group())) {
            association.ids = self.learned_ids(key, value)?;
        }
        Ok(association)
    }

    pub fn learned_ids(&self, key: &Key<3>, value: Value) -> Result<LearnedIds> {
        self.maps.ids_of(key, value)
    }

    /// The association to which a learned id leads the frontend's clients.
    pub fn holder_of(&self, frontend: &Frontend, id: LearnedId) -> Result<Option<TableEntry>> {
        let group = (frontend.group, frontend.address.is_v4());
        for (key, value) in self.maps.learned_ids.tables().holders(&self.maps, group, id)? {
            if self.backend(frontend.group, value.backend())?.is_some() {
                return Ok(Some(TableEntry::new(&key, value)));
            }
        }
        Ok(None)
    }

    /// The address and port from which the entry's backend sees its client, under SNAT.
    pub fn mapped(&self, entry: &TableEntry) -> Result<Option<SocketAddr>> {
        Ok(self.portable(&self.ids.get(), &entry.key(), entry.value)?.and_then(|it| Some(it.snat?.mapped)))
    }

    /// Blocks while it walks both tables. An error from `visit` ends the walk.
    pub fn associations(&self, mut visit: impl FnMut(TableEntry) -> Result<()>) -> Result<()> {
        self.maps.walk_associations(|key, value| visit(TableEntry::new(key, value)))
    }

    /// The frontend that serves this VIP and port.
    pub fn frontend_at(&self, vip: SocketAddr) -> Result<Option<(FrontendId, Frontend)>> {
        let vip = Endpoint::from(vip);
        let range = PortPrefix::new(PortOwner::FRONTEND, vip.address, vip.port(), u16::BITS);
        let in_range = self.maps.port_ranges.get(&range)?.map(|found| found.frontend);
        let Some(id) = self.maps.frontend_index.get(&vip)?.or(in_range) else { return Ok(None) };
        Ok(self.maps.frontends.get(&id.into())?.map(|frontend| (id, frontend)))
    }

    /// `None` if the frontend is gone, or its id is now another group's.
    pub fn frontend(&self, group: GroupId, id: FrontendId) -> Result<Option<Frontend>> {
        Ok(self.maps.frontends.get(&id.into())?.filter(|frontend| frontend.group == group))
    }

    /// `None` if the backend is gone, or its id is now another group's.
    pub fn backend(&self, group: GroupId, id: BackendId) -> Result<Option<Backend>> {
        Ok(self.maps.backends.get(&id.into())?.filter(|backend| backend.group == group))
    }

    /// The index of the veth into which the kernel lets this backend's packets be redirected.
    pub fn bound_veth(&self, id: BackendId) -> Result<Option<u32>> {
        Ok(self.maps.pod_veths.get(&id.into())?.map(|[ifindex, _]| ifindex))
    }

    pub fn backend_with_server_id(&self, group: GroupId, server_id: u64) -> Result<Option<BackendId>> {
        self.maps.server_ids.get(&connection_id::key(group, server_id))
    }

    pub fn group(&self, id: GroupId) -> Result<BackendGroup> {
        Ok(self.maps.groups.get(&id.into())?.unwrap_or_default())
    }

    /// A page of a group's lookup table.
    pub fn page(&self, key: PageKey) -> Result<Option<Page>> {
        self.maps.picks.get(&key)
    }

    /// How many clients round robin has placed in the group.
    pub fn turn(&self, group: GroupId) -> Result<Option<u64>> {
        self.maps.turns.get(&group.into())
    }

    /// The backend that the programs would pick by its load. `None` if the group has no loads.
    pub fn least_loaded(&self, id: GroupId) -> Result<Option<BackendId>> {
        let (scheduler, point) = (self.group(id)?.scheduler, point(self.turn(id)?.unwrap_or(0)));
        for number in 0..MAX_PARTS {
            match self.maps.loads.get(&LoadKey::new(id, scheduler, number))? {
                Some(part) if point > part.last_point => {}
                part => return Ok(part.and_then(|part| part.least())),
            }
        }
        Ok(None)
    }

    /// `None` if this node is the group's only home.
    pub fn homes(&self, group: GroupId) -> Result<Option<HomeSet>> {
        self.maps.homes.get(&group)
    }

    pub fn node_route(&self, node: &Address) -> Result<Option<NodeRoute>> {
        self.maps.nodes.get(node)
    }

    pub fn is_announced(&self, vip: IpAddr) -> Result<bool> {
        Ok(self.maps.vips.get(&vip.into())?.is_some_and(|vip| vip.is_announced()))
    }

    pub fn is_in_source_ranges(&self, group: GroupId, client: Address) -> Result<bool> {
        Ok(self.maps.ranges.get(&Prefix::host(group.into(), client))?.is_some())
    }

    /// The ports for which backends have sent "port unreachable" errors, each with the tick of the last.
    pub fn closed_ports(&self) -> Result<BTreeMap<ClosedPort, u32>> {
        self.maps.closed_ports.entries()
    }

    pub fn is_open(&self, flow: &OwnFlow) -> Result<bool> {
        Ok(self.maps.own_flows.get(flow)?.is_some_and(|sent_at| OwnFlow::is_open(sent_at, self.tick())))
    }
}
