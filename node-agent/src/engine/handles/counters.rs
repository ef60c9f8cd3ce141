//! The programs' counters. Reading one never walks a table.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use ulb_core::plan::Family;
use ulb_core::room::associations_of;
use ulb_layout::connection_id::NamedBy;
use ulb_layout::learned_ids::IdCounters;
use ulb_layout::{BackendCounters, BackendId, GroupCounters, GroupId, UntranslatedReply};

use crate::dataplane::Maps;

#[derive(Clone)]
pub struct Counters(pub(in crate::engine) Arc<Maps>);

impl Counters {
    pub fn backend(&self, backend: BackendId) -> Result<BackendCounters> {
        self.0.backend_counters(backend)
    }

    /// The counters of every backend that is in the maps.
    pub fn all_backends(&self) -> Result<BTreeMap<BackendId, BackendCounters>> {
        let ids = self.0.backends.used()?.into_iter().map(|(id, _)| id as BackendId);
        ids.map(|id| Ok((id, self.backend(id)?))).collect()
    }

    /// Group 0 counts the drops that belong to no balancer.
    pub fn group(&self, group: GroupId) -> Result<GroupCounters> {
        self.0.group_counters(group)
    }

    pub fn associations(&self, group: GroupId) -> Result<u64> {
        self.0.associations(group)
    }

    /// How many of the group's associations were evicted to make room, or to keep to its limit.
    pub fn evicted(&self, group: GroupId) -> Result<u64> {
        Ok(self.group(group)?.evicted + self.0.swept.of(group).trimmed)
    }

    /// How many replies of the group's backends have left this node from no VIP.
    pub fn untranslated(&self, group: GroupId) -> Result<u64> {
        Ok(self.0.untranslated_counts.get(&group.into())?.unwrap_or(0))
    }

    /// The latest such reply of each backend that has had one.
    pub fn untranslated_replies(&self) -> Result<BTreeMap<BackendId, UntranslatedReply>> {
        self.0.untranslated.entries()
    }

    /// The last tick at which a client's packet reached a pod from one of the node's addresses, or 0.
    pub fn masqueraded_at(&self) -> Result<u32> {
        Ok(self.0.masqueraded_at.get(&0)?.unwrap_or(0) as u32)
    }

    /// The clients whose connection ids have named the backend since [`Self::clear_named_by`].
    pub fn named_by(&self, backend: BackendId) -> Result<NamedBy> {
        Ok(self.0.named_by.get(&backend.into())?.unwrap_or_default())
    }

    pub fn clear_named_by(&self, backend: BackendId) -> Result<()> {
        self.0.named_by.put(&backend.into(), &NamedBy::default())
    }

    /// `None` unless the group learns ids.
    pub fn learned_ids(&self, group: GroupId) -> Result<Option<IdCounters>> {
        self.0.learned_ids.counters(group)
    }

    /// How many associations the family's table has room for, once it has grown.
    pub fn capacity(&self, family: Family) -> u32 {
        self.0.bounds.most.tables[associations_of(family == Family::V4) as usize]
    }
}
