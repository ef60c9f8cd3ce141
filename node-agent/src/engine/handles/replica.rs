//! This node's association table, for replication and snapshots.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use tokio::sync::broadcast;
use ulb_core::desired::Place;
use ulb_core::portable::{Association, IdMap};
use ulb_core::snat::RestingPort;
use ulb_layout::table::{Key, Value};
use ulb_layout::{GroupId, TableUpdate};

use super::editors::Importer;
use super::inspector::Inspector;
use crate::dataplane::{IdCursor, Slots};
use crate::engine::entry::TableEntry;
use crate::engine::level::Moved;
use crate::engine::snat;
use crate::engine::sweep::Sweeper;

#[derive(Clone)]
pub struct Replica {
    pub(in crate::engine) inspector: Inspector,
    pub(in crate::engine) importer: Importer,
    pub(in crate::engine) sweeper: Arc<Sweeper>,
    pub(in crate::engine) forgotten: broadcast::Sender<Arc<[Association]>>,
    pub(in crate::engine) moved: broadcast::Sender<Arc<[Moved]>>,
}

impl Replica {
    /// See [`Importer::id_map`].
    pub fn id_map(&self) -> Arc<IdMap> {
        self.importer.id_map()
    }

    /// See [`Importer::prepare`].
    pub fn prepare(&self, ids: &IdMap, association: &Association) -> Result<Option<TableUpdate>> {
        self.importer.prepare(ids, association)
    }

    /// See [`Inspector::portable`].
    pub fn portable(&self, ids: &IdMap, key: &Key<3>, value: Value) -> Result<Option<Association>> {
        self.inspector.portable(ids, key, value)
    }

    /// See [`Importer::merge`].
    pub fn merge(&self, updates: &mut [TableUpdate]) -> Result<()> {
        self.importer.merge(updates)
    }

    /// See [`Importer::wait_for_room`].
    pub fn wait_for_room(&self) {
        self.importer.wait_for_room();
    }

    /// See [`Inspector::association`].
    pub fn find(&self, group: GroupId, client: SocketAddr) -> Result<Option<Value>> {
        self.inspector.association(group, client)
    }

    /// See [`Inspector::associations`].
    pub fn walk(&self, visit: impl FnMut(TableEntry) -> Result<()>) -> Result<()> {
        self.inspector.associations(visit)
    }

    /// For a walk that needs the slots' numbers, or many learned ids.
    pub fn slots_and_ids(&self) -> (Slots, IdCursor) {
        self.inspector.maps.slots_and_ids()
    }

    /// See [`Importer::adopt_ids`].
    pub fn adopt_ids<'a>(
        &self,
        ids: &IdMap,
        merged: impl IntoIterator<Item = &'a Association>,
    ) -> Result<()> {
        self.importer.adopt_ids(ids, merged)
    }

    /// How many associations belong to the balancers whose UIDs are `chosen`.
    pub fn count(&self, chosen: impl Fn(&str) -> bool) -> Result<u64> {
        let snapshot = self.inspector.snapshot.borrow().clone();
        let placed = snapshot.placed.iter().filter(|(uid, _)| chosen(uid));
        placed
            .flat_map(|(_, placed)| &placed.groups)
            .map(|group| self.inspector.counters().associations(group.id))
            .sum()
    }

    /// The resting SNAT ports of the balancers whose UIDs are `chosen`.
    pub fn resting_ports(&self, chosen: impl Fn(&str) -> bool) -> Result<Vec<RestingPort>> {
        let snapshot = self.inspector.snapshot.borrow().clone();
        let placed = snapshot.placed.iter().filter(|(uid, _)| chosen(uid));
        let addresses: BTreeSet<_> = placed.flat_map(|(_, it)| &it.balancer.snat).copied().collect();
        // Building the id map takes time for each backend.
        if addresses.is_empty() {
            return Ok(Vec::new());
        }
        snat::resting_ports(&self.inspector.maps, &self.id_map(), &addresses)
    }

    /// See [`snat::rest`].
    pub fn rest(&self, ports: &[RestingPort]) -> Result<()> {
        snat::rest(&self.inspector.maps, ports)
    }

    /// Blocks while it revokes this node's reply records of associations that have ended.
    pub fn revoke(&self, ended: impl Iterator<Item = Association>) -> Result<()> {
        let ids = self.id_map();
        let entries = ended.filter_map(|association| ids.to_entry(&association).ok());
        let ended: BTreeSet<_> = entries.map(|(key, value)| (key, value.backend())).collect();
        self.sweeper.revoke_reply_records(|record| ended.contains(&(record.key(), record.value.backend())))
    }

    /// The node of each pod in these groups, by [`Association::group`] and [`Association::backend`].
    pub fn nodes_of_pods(&self, groups: &BTreeSet<u64>) -> HashMap<(u64, u64), String> {
        let (snapshot, mut nodes) = (self.inspector.snapshot.borrow().clone(), HashMap::new());
        for (uid, placed) in &snapshot.placed {
            for group in placed.groups.iter().filter(|group| groups.contains(&group.family.identity(uid))) {
                for backend in group.backends.iter().map(|it| &placed.balancer.backends[it.index]) {
                    if let Place::Node(node) = &backend.place {
                        let digest = placed.balancer.backend_digest(group.family, &backend.identity);
                        nodes.insert((group.family.identity(uid), digest), node.clone());
                    }
                }
            }
        }
        nodes
    }

    /// The associations that `forget` removes from now on.
    pub fn forgotten(&self) -> broadcast::Receiver<Arc<[Association]>> {
        self.forgotten.subscribe()
    }

    /// The clients that this node moves from now on. Whoever listens must revoke their reply records.
    pub fn moved(&self) -> broadcast::Receiver<Arc<[Moved]>> {
        self.moved.subscribe()
    }

    /// Call this after giving an association another backend.
    pub fn note_replaced(&self, group: GroupId) {
        self.sweeper.replacements.note(group);
    }

    /// Call this after removing an association that a peer has forgotten.
    pub fn note_forgotten(&self) {
        self.sweeper.forgettings.fetch_add(1, Ordering::Release);
    }

    /// Changes after associations have been forgotten, here or by a peer.
    pub fn forgettings(&self) -> u64 {
        self.sweeper.forgettings.load(Ordering::Acquire)
    }

    /// See [`Snapshot::transfers`](crate::engine::Snapshot::transfers).
    pub fn transfers(&self) -> u64 {
        self.inspector.snapshot.borrow().transfers
    }

    /// Waits for the next reconciliation, after which the table may know more backends.
    pub async fn reprogrammed(&mut self) -> Result<()> {
        Ok(self.inspector.snapshot.changed().await?)
    }
}
