//! The kernel's association table, in the portable form that replication uses.

use std::cell::OnceCell;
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
    /// Building it takes time for each backend, and most retries have nothing to translate.
    ids: OnceCell<Arc<IdMap>>,
}

impl<'a> KernelTable<'a> {
    pub fn new(replica: &'a Replica) -> Self {
        Self { replica, ids: OnceCell::new() }
    }

    fn ids(&self) -> &IdMap {
        self.ids.get_or_init(|| self.replica.id_map())
    }

    /// A peer may hear of a new address first. Merged now, the association would lose its mapping.
    fn has_snat_address(&self, association: &Association) -> bool {
        association.snat.is_none() || self.ids().to_mapping(association).is_some()
    }
}

impl ReplicaTable for KernelTable<'_> {
    type Error = Error;

    fn add(&self, entries: &[Entry]) -> Result<Vec<Insertion>> {
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        let request = |entry: &Entry| {
            if !self.has_snat_address(&entry.association) {
                return Ok(None);
            }
            let flags = if entry.yields { UpdateFlags::YIELDS } else { UpdateFlags::empty() };
            Ok(self.replica.prepare(self.ids(), &entry.association)?.map(|update| update.with(flags)))
        };
        let requests = entries.iter().map(request).collect::<Result<Vec<_>>>()?;
        let mut updates: Vec<_> = requests.iter().flatten().copied().collect();
        self.replica.merge(&mut updates)?;
        self.replica.adopt_ids(self.ids(), entries.iter().map(|entry| &entry.association))?;
        let mut results = updates.into_iter();
        let insertion = |(entry, request): (&Entry, Option<TableUpdate>)| {
            let Some((request, held)) = request.and_then(|it| Some((it, results.next()?.value))) else {
                return Ok(Insertion::Unknown);
            };
            if held == Value::FREE || held == request.value {
                return Ok(Insertion::Merged);
            }
            let held = self.replica.portable(self.ids(), &request.key, held)?;
            Ok(held.map_or(Insertion::Unknown, |held| Insertion::of(&entry.association, held)))
        };
        entries.iter().zip(requests).map(insertion).collect()
    }

    fn replace(&self, old: &Association, new: Option<&Association>) -> Result<()> {
        let (key, old) = self.ids().to_entry(old)?;
        let value =
            new.map(|new| self.ids().to_entry(new)).transpose()?.map_or(Value::FREE, |(_, value)| value);
        self.replica.merge(&mut [TableUpdate { previous: old.backend(), ..TableUpdate::new(key, value) }])?;
        if new.is_none() {
            self.replica.note_forgotten();
        } else {
            self.replica.note_replaced(key.group());
        }
        self.replica.adopt_ids(self.ids(), new)
    }

    fn find(&self, like: &Association) -> Result<Option<Association>> {
        let Ok((key, _)) = self.ids().to_entry(like) else { return Ok(None) };
        let value = self.replica.find(key.group(), like.client)?;
        value.map_or(Ok(None), |value| self.replica.portable(self.ids(), &key, value))
    }

    fn knows(&self, association: &Association) -> bool {
        self.ids().to_entry(association).is_ok() && self.has_snat_address(association)
    }
}
