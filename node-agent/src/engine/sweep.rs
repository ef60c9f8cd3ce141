//! Walks over the tables that remove or change entries.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ulb_core::image::Image;
use ulb_core::plan::Retired;
use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendId, Endpoint, FrontendFlags, FrontendId, GroupId};

use super::entry::TableEntry;
use crate::dataplane::{Maps, SnatMaps, SweepAction, Table};

/// Counts the times that a group's associations got another backend, by a move or from a peer.
#[derive(Default)]
pub struct Replacements(Mutex<BTreeMap<GroupId, u64>>);

impl Replacements {
    pub fn note(&self, group: GroupId) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(group).or_default() += 1;
    }

    pub fn of(&self, group: GroupId) -> u64 {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&group).copied().unwrap_or(0)
    }
}

pub struct Sweeper {
    pub maps: Arc<Maps>,
    /// Counts the times that associations were removed on request, made here or at a peer.
    pub forgettings: AtomicU64,
    pub replacements: Replacements,
    sweeping: Mutex<()>,
}

/// Ids that no entry may name.
pub struct DeadIds {
    frontends: Vec<bool>,
    backends: Vec<bool>,
}

impl DeadIds {
    pub fn retired(retired: &Retired) -> Self {
        Self { frontends: marks(&retired.frontends, true), backends: marks(&retired.backends, true) }
    }

    pub fn absent_from(image: &Image) -> Self {
        let groups = || image.groups.values();
        Self {
            // A reply record with frontend 0 is that of a direct flow.
            frontends: marks(groups().flat_map(|group| group.frontends.keys()).chain(&[0]), false),
            backends: marks(groups().flat_map(|group| group.backends.keys()), false),
        }
    }

    fn backend(&self, id: BackendId) -> bool {
        self.backends[usize::from(id)]
    }

    /// A client keeps its backend when the frontend that it last used is removed.
    fn association(&self, value: Value) -> bool {
        self.backend(value.backend())
    }

    fn reply_record(&self, value: Value) -> bool {
        self.association(value) || self.frontends[usize::from(value.frontend())]
    }
}

fn marks<'a>(ids: impl IntoIterator<Item = &'a u16>, listed: bool) -> Vec<bool> {
    let mut marks = vec![!listed; 1 << u16::BITS];
    ids.into_iter().for_each(|id| marks[usize::from(*id)] = listed);
    marks
}

fn remove_if(should_remove: bool) -> SweepAction {
    if should_remove { SweepAction::Remove } else { SweepAction::Keep }
}

impl Sweeper {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self {
            maps,
            forgettings: AtomicU64::new(0),
            replacements: Replacements::default(),
            sweeping: Mutex::default(),
        }
    }

    pub fn remove_dead(&self, dead: &DeadIds) -> Result<()> {
        self.remove_associations(|association| dead.association(association.value), |_| {})?;
        for closed in self.maps.closed_ports.keys()?.iter().filter(|closed| dead.backend(closed.backend)) {
            self.maps.closed_ports.set(closed, None)?;
        }
        let _alone = self.alone();
        self.maps.reply_records.sweep(|_, value| remove_if(dead.reply_record(value)), |_, _| {})
    }

    pub fn remove_associations(
        &self,
        should_remove: impl Fn(&TableEntry) -> bool,
        removed: impl FnMut(&TableEntry),
    ) -> Result<()> {
        self.sweep(false, |association| remove_if(should_remove(association)), removed)
    }

    /// As [`Self::remove_associations`], but the removed associations count as evicted.
    pub fn trim(&self, mut should_remove: impl FnMut(&TableEntry) -> bool) -> Result<()> {
        self.sweep(true, |association| remove_if(should_remove(association)), |_| {})
    }

    /// Revokes the reply records that `chosen` picks, so that their backends write only to clients that are
    /// still theirs. `chosen` sees each record as the association that it would belong to.
    pub fn revoke_reply_records(&self, chosen: impl Fn(&TableEntry) -> bool) -> Result<()> {
        let mut frontends = BTreeMap::from_iter(self.maps.frontends.used()?);
        frontends.retain(|_, frontend| !frontend.has(FrontendFlags::PER_PACKET | FrontendFlags::OWN_PORTS));
        let decide = |key: &Key<3>, value: Value| {
            let (address, port) = key.client();
            let association = frontends.get(&value.frontend().into()).map(|frontend| TableEntry {
                group: frontend.group,
                client: Endpoint::new(address, frontend.client_port(port)),
                value,
            });
            if !value.is_revoked() && association.is_some_and(|association| chosen(&association)) {
                SweepAction::Replace(value.revoked())
            } else {
                SweepAction::Keep
            }
        };
        let _alone = self.alone();
        self.maps.reply_records.sweep(decide, |_, _| {})
    }

    /// Removes the records of peers of backends' own ports that `chosen` picks. Revoking would not end them, since no
    /// association stands behind them.
    pub fn remove_peer_records(&self, chosen: impl Fn(&TableEntry) -> bool) -> Result<()> {
        self.sweep_peer_records(|record| remove_if(chosen(record)))
    }

    fn sweep_peer_records(&self, decide: impl Fn(&TableEntry) -> SweepAction) -> Result<()> {
        let groups = self.groups_of_own_ports()?;
        if groups.is_empty() {
            return Ok(());
        }
        let decide = |key: &Key<3>, value: Value| {
            let (address, port) = key.client();
            groups.get(&value.frontend()).map_or(SweepAction::Keep, |&group| {
                decide(&TableEntry { group, client: Endpoint::new(address, port), value })
            })
        };
        let _alone = self.alone();
        self.maps.reply_records.sweep(decide, |_, _| {})
    }

    fn groups_of_own_ports(&self) -> Result<BTreeMap<FrontendId, GroupId>> {
        let frontends = self.maps.frontends.used()?.into_iter();
        let with_own_ports = frontends.filter(|(_, frontend)| frontend.has(FrontendFlags::OWN_PORTS));
        Ok(with_own_ports.map(|(id, frontend)| (id as FrontendId, frontend.group)).collect())
    }

    /// Gives the reply records of backends' old ids to their new ones, revoked. Without a record, a backend's
    /// packets to its former clients would leave from its own address. A peer of an own port keeps its age instead.
    pub fn renumber_reply_records(&self, new_ids: &BTreeMap<BackendId, BackendId>) -> Result<()> {
        let own_ports = self.groups_of_own_ports()?;
        self.replace_reply_records(|_, value| {
            let record = Value::new(
                *new_ids.get(&value.backend())?,
                value.frontend(),
                value.tick(),
                value.established(),
            );
            let has_no_association = value.frontend() == 0 || own_ports.contains_key(&value.frontend());
            Some(if has_no_association { record } else { record.revoked() })
        })
    }

    /// Keeps the records for which `new` returns `None`.
    pub fn replace_reply_records(&self, new: impl Fn(&Key<3>, Value) -> Option<Value>) -> Result<()> {
        let decide = |key: &Key<3>, value| new(key, value).map_or(SweepAction::Keep, SweepAction::Replace);
        let _alone = self.alone();
        self.maps.reply_records.sweep(decide, |_, _| {})
    }

    /// See [`Value::resumed`].
    pub fn advance_ages(&self, then: u32, now: u32) -> Result<()> {
        let decide = |entry: &TableEntry| match entry.value.resumed(then, now) {
            same if same == entry.value => SweepAction::Keep,
            resumed => SweepAction::Replace(resumed),
        };
        self.sweep(false, decide, |_| {})?;
        self.sweep_peer_records(decide)
    }

    fn sweep(
        &self,
        is_trim: bool,
        mut decide: impl FnMut(&TableEntry) -> SweepAction,
        mut removed: impl FnMut(&TableEntry),
    ) -> Result<()> {
        let _alone = self.alone();
        let mut removed = |association: &TableEntry| {
            self.maps.swept.count(association.group, is_trim);
            removed(association);
        };
        sweep_table(&self.maps.associations_v4, &self.maps.snat, &mut decide, &mut removed)?;
        sweep_table(&self.maps.associations_v6, &self.maps.snat, &mut decide, &mut removed)
    }

    fn alone(&self) -> MutexGuard<'_, ()> {
        self.sweeping.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn sweep_table<const W: usize>(
    table: &Table<W>,
    snat: &SnatMaps,
    mut decide: impl FnMut(&TableEntry) -> SweepAction,
    mut removed: impl FnMut(&TableEntry),
) -> Result<()> {
    let removed = |key: &Key<W>, value| {
        snat.note_removal(key);
        removed(&TableEntry::new(key, value));
    };
    table.sweep(|key, value| decide(&TableEntry::new(key, value)), removed)
}
