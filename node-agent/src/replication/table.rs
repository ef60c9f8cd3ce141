//! The kernel's association table, in the portable form that replication uses.

use std::sync::Arc;

use anyhow::{Error, Result};
use ulb_core::portable::{Association, IdMap};
use ulb_core::replication::{Entry, Insertion, ReplicaTable};
use ulb_layout::table::Value;
use ulb_layout::{TableUpdate, UpdateFlags};

use crate::engine::Replica;

/// Make one for each batch of work, because backends' ids come and go.
pub struct KernelTable<'a> {
    replica: &'a Replica,
    ids: Arc<IdMap>,
}

impl<'a> KernelTable<'a> {
    pub fn new(replica: &'a Replica) -> Self {
        Self { replica, ids: replica.id_map() }
    }
}

impl ReplicaTable for KernelTable<'_> {
    type Error = Error;

    fn add(&self, entries: &[Entry]) -> Result<Vec<Insertion>> {
        let request = |entry: &Entry| {
            let (key, value) = self.ids.to_entry(&entry.association).ok()?;
            Some(TableUpdate::new(key, value).with(if entry.yields {
                UpdateFlags::YIELDS
            } else {
                UpdateFlags::empty()
            }))
        };
        let requests: Vec<_> = entries.iter().map(request).collect();
        let mut updates: Vec<_> = requests.iter().flatten().copied().collect();
        self.replica.merge(&mut updates)?;
        let mut results = updates.into_iter();
        let mut insertion = |entry: &Entry, request: TableUpdate| match results.next()?.value {
            held if held == Value::FREE || held == request.value => Some(Insertion::Merged),
            held => Some(Insertion::of(&entry.association, self.ids.to_portable(&request.key, held)?)),
        };
        let insertions = entries.iter().zip(requests).map(|(entry, request)| insertion(entry, request?));
        Ok(insertions.map(|insertion| insertion.unwrap_or(Insertion::Unknown)).collect())
    }

    fn replace(&self, old: &Association, new: Option<&Association>) -> Result<()> {
        let (key, old) = self.ids.to_entry(old)?;
        let value =
            new.map(|new| self.ids.to_entry(new)).transpose()?.map_or(Value::FREE, |(_, value)| value);
        self.replica.merge(&mut [TableUpdate { previous: old.backend(), ..TableUpdate::new(key, value) }])?;
        if new.is_none() {
            self.replica.note_forgotten();
        }
        Ok(())
    }

    fn find(&self, like: &Association) -> Result<Option<Association>> {
        let Ok((key, _)) = self.ids.to_entry(like) else { return Ok(None) };
        let value = self.replica.find(key.group(), like.client)?;
        Ok(value.and_then(|value| self.ids.to_portable(&key, value)))
    }

    fn knows(&self, association: &Association) -> bool {
        self.ids.to_entry(association).is_ok()
    }
}
