//! One snapshot file, and what it already holds.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::Result;
use ulb_core::desired::Place;
use ulb_core::snapshots::{Marks, PERIOD_SHIFT, fingerprint, is_bloated};
use ulb_layout::learned_ids::LearnedIds;
use ulb_layout::{BackendId, GroupId};
use ulb_verbs::snapshot::{LAG, Record, SavedBackend, SnapshotWriter};

use crate::clock;
use crate::engine::{Replica, Snapshot};

const _: () = assert!(1 << PERIOD_SHIFT == LAG);

/// The backends in the maps. A change of affinity gives each another id, and so ends its saved associations.
pub type Backends = BTreeMap<(GroupId, BackendId), SavedBackend>;

pub fn backends(snapshot: &Snapshot) -> Backends {
    let mut all = Backends::new();
    for placed in snapshot.placed.values().filter(|placed| placed.makes_associations()) {
        let balancer = &placed.balancer;
        for (group, at) in
            placed.groups.iter().flat_map(|group| group.backends.iter().map(move |at| (group, at)))
        {
            let backend = &balancer.backends[at.index];
            let saved = SavedBackend {
                namespace: balancer.namespace.clone(),
                balancer: balancer.name.clone(),
                balancer_uid: balancer.uid.clone(),
                identity: backend.identity.clone(),
                digest: balancer.backend_digest(group.family, &backend.identity),
                name: backend.name.clone(),
                address: backend.address,
                node: if let Place::Node(node) = &backend.place { Some(node.clone()) } else { None },
            };
            all.insert((group.id, at.id), saved);
        }
    }
    all
}

pub struct Journal {
    writer: SnapshotWriter<File>,
    /// In bytes.
    first_save: Option<u64>,
    marks: Marks,
    /// Each backend that the file names, after its number.
    named: BTreeMap<(GroupId, BackendId), (u32, SavedBackend)>,
    last_number: u32,
}

impl Journal {
    pub fn start(file: File) -> Result<Self> {
        let (writer, (marks, named)) = (SnapshotWriter::start(file)?, Default::default());
        Ok(Self { writer, first_save: None, marks, named, last_number: 0 })
    }

    pub fn is_bloated(&self) -> bool {
        self.first_save.is_some_and(|first_save| is_bloated(self.writer.length(), first_save))
    }

    /// Blocks until the changes are on the disk, and returns how many bytes they took. After an error, start another.
    pub fn save(&mut self, backends: Backends, replica: &Replica) -> Result<u64> {
        let before = self.first_save.map_or(0, |_| self.writer.length());
        self.name(backends);
        let (Self { writer, marks, named, .. }, ids) = (&mut *self, replica.id_map());
        let (slots, mut cursor) = replica.slots_and_ids();
        slots.walk(|slot, key, value| {
            let Some(&(backend, _)) = named.get(&(key.group(), value.backend())) else { return Ok(()) };
            // Only a client with SNAT costs a lookup on every walk.
            let mapped =
                ids.mapping_key(key, value).map(|_| replica.portable(&ids, key, value)).transpose()?;
            let snat = mapped.flatten().and_then(|it| it.snat);
            let learned =
                if ids.learns_ids(key.group()) { cursor.ids_at(slot, key, value)? } else { LearnedIds::NONE };
            if marks.note(slot.0, fingerprint(key, value, backend, snat) ^ learned.digest() as u32)
                && let Some(it) = ids.to_portable(key, value)
            {
                let vip = it.frontend.map_or(0, |vip| writer.number_vip(vip));
                writer.add(&Record {
                    client: it.client,
                    backend,
                    vip,
                    tick: it.tick,
                    established: it.established,
                    snat: snat.map(|it| (it.mapped, it.made_at)),
                    ids: learned,
                })?;
            }
            Ok(())
        })?;
        self.marks.end_walk();
        if self.writer.end_save(clock::tick())? {
            self.writer.out().sync_data()?;
        }
        self.first_save.get_or_insert(self.writer.length());
        Ok(self.writer.length() - before)
    }

    fn name(&mut self, backends: Backends) {
        let mut before = std::mem::take(&mut self.named);
        before.retain(|id, (number, old)| {
            // An id may have passed to another backend since.
            let stays = backends
                .get(id)
                .is_some_and(|new| (&new.balancer_uid, new.digest) == (&old.balancer_uid, old.digest));
            if !stays {
                self.writer.name_backend(*number, None);
            }
            stays
        });
        for (id, backend) in backends {
            let (number, old) = before.remove(&id).unzip();
            let number = number.unwrap_or_else(|| {
                self.last_number += 1;
                self.last_number
            });
            if old.as_ref() != Some(&backend) {
                self.writer.name_backend(number, Some(backend.clone()));
            }
            self.named.insert(id, (number, backend));
        }
    }
}
