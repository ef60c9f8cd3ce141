//! Gives drafts their ids, and turns them into writes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ulb_layout::snat::SnatPool;
use ulb_layout::{
    Backend, BackendId, Endpoint, Frontend, FrontendFlags, FrontendId, GroupId, Location, PICKS_PER_PAGE,
    PageKey, Prefix, connection_id,
};

use super::conflicts::Refusal;
use super::draft::Draft;
use super::host::prefix;
use super::ids::{IdAllocator, Retired};
use super::output::{PlacedBackend, PlacedGroup};
use super::shares;
use crate::collections::{Difference, IdSet};
use crate::desired::{Algorithm, Balancer};
use crate::family::Family;
use crate::image::{GroupImage, GroupImages, NO_GROUP, Write};
use crate::level::loads;
use crate::picks::{self, Share};

/// How many entries the maps have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub groups: u32,
    pub frontends: u32,
    pub backends: u32,
    pub senders: u32,
}

pub(super) struct Groups {
    pub images: GroupImages,
    by_identity: BTreeMap<u64, GroupId>,
    /// What each group's pages were made from. Unknown after a start, so they are written anew.
    sequences: BTreeMap<GroupId, (Algorithm, Vec<Share>, Vec<BackendId>)>,
    group_ids: IdAllocator,
    frontend_ids: IdAllocator,
    backend_ids: IdAllocator,
    sender_limit: usize,
    senders: usize,
    /// From a backend's id before a change of affinity to its id after.
    pub renumbered: BTreeMap<BackendId, BackendId>,
}

/// The id that each of a draft's frontends and backends has already, if any.
pub(super) struct KnownIds {
    frontends: Vec<Option<FrontendId>>,
    backends: Vec<Option<BackendId>>,
    /// If not, the backends get new ids, which ends all associations.
    keeps_affinity: bool,
}

fn frontend_key(frontend: &Frontend) -> Endpoint {
    Endpoint::new(frontend.address, frontend.port)
}

/// The most entries of `SENDERS` that these backends' ports can take.
fn senders<'a>(backends: impl Iterator<Item = &'a Backend>) -> usize {
    let near =
        backends.filter(|backend| matches!(backend.location(), Location::Local(_) | Location::Outside(_)));
    near.map(|backend| backend.ports.iter().filter(|port| port.number() != 0).count()).sum()
}

impl Groups {
    pub fn new(images: BTreeMap<GroupId, GroupImage>, capacity: Capacity) -> Self {
        let all = || images.values();
        Self {
            by_identity: images.iter().map(|(id, image)| (image.group.identity, *id)).collect(),
            sequences: BTreeMap::new(),
            renumbered: BTreeMap::new(),
            group_ids: IdAllocator::new(capacity.groups, images.keys().copied()),
            frontend_ids: IdAllocator::new(
                capacity.frontends,
                all().flat_map(|image| image.frontends.keys().copied()),
            ),
            backend_ids: IdAllocator::new(
                capacity.backends,
                all().flat_map(|image| image.backends.keys().copied()),
            ),
            sender_limit: capacity.senders as usize,
            senders: senders(all().flat_map(|image| image.backends.values())),
            images: images.into_iter().map(|(id, image)| (id, Arc::new(image))).collect(),
        }
    }

    pub fn id(&self, uid: &str, family: Family) -> Option<GroupId> {
        self.by_identity.get(&family.identity(uid)).copied()
    }

    /// An empty image if there is none.
    pub fn image(&self, uid: &str, family: Family) -> &GroupImage {
        self.id(uid, family).map_or(&NO_GROUP, |id| &self.images[&id])
    }

    /// Whether all of a balancer's drafts fit, so that it is never half made. Returns what [`Self::put`] needs for each.
    pub fn check_room(&self, uid: &str, drafts: &[Draft]) -> Result<Vec<KnownIds>, Refusal> {
        let (mut groups, mut frontends, mut backends, mut more_senders) = (0, 0, 0, 0);
        let known: Vec<_> = drafts.iter().map(|draft| known(self.image(uid, draft.family), draft)).collect();
        for (draft, known) in drafts.iter().zip(&known) {
            let old = self.image(uid, draft.family);
            groups += usize::from(self.id(uid, draft.family).is_none());
            frontends += known.frontends.iter().filter(|id| id.is_none()).count();
            backends += known.backends.iter().filter(|id| id.is_none()).count();
            let new_senders = senders(draft.backends.iter().map(|backend| &backend.entry));
            more_senders += new_senders.saturating_sub(senders(superseded(old, draft).map(|it| it.1)));
        }
        let of = |ids: &IdAllocator| (ids.available(), ids.limit);
        let wants = [
            ("balancers, counting each address family", groups, of(&self.group_ids)),
            ("pairs of address and port", frontends, of(&self.frontend_ids)),
            ("backends", backends, of(&self.backend_ids)),
            (
                "ports of local and outside backends",
                more_senders,
                (self.sender_limit.saturating_sub(self.senders), self.sender_limit),
            ),
        ];
        let lacking = wants.into_iter().find(|(_, wanted, (available, _))| wanted > available);
        lacking.map_or(Ok(known), |(what, _, (_, limit))| Err(Refusal::NoRoom { what, limit }))
    }

    pub fn put(
        &mut self,
        balancer: &Balancer,
        draft: Draft,
        known: KnownIds,
        writes: &mut Vec<Write>,
    ) -> PlacedGroup {
        let id = *self.by_identity.entry(draft.group.identity).or_insert_with(|| {
            let id = self.group_ids.take();
            writes.push(Write::ResetGroupCounters(id));
            id
        });
        let old = self.images.get(&id).map_or(&*NO_GROUP, Arc::as_ref);
        let sources = draft.source_ranges.iter().map(|range| prefix(id.into(), *range));
        let targets = draft.targets.iter().map(|range| prefix(Prefix::targets_scope(id), *range));
        let mut new = GroupImage {
            group: ulb_layout::BackendGroup { picks: old.group.picks, ..draft.group },
            ranges: sources.chain(targets).collect(),
            client_interval: draft.client_interval,
            homes: draft.homes,
            backends: old.backends.clone(),
            ..GroupImage::default()
        };
        for (frontend, known) in draft.frontends.into_iter().zip(known.frontends) {
            new.frontends.insert(
                known.unwrap_or_else(|| self.frontend_ids.take()),
                Frontend { group: id, ..frontend },
            );
        }
        new.snat = draft.snat.map(|pool| Box::new(with_addresses(pool, &new)));
        let staying: IdSet = known.backends.iter().flatten().copied().collect();
        for gone in draft.kept.superseded.iter().filter(|id| !staying.contains(**id)) {
            if draft.awaits_backends && known.keeps_affinity {
                new.backends.insert(*gone, old.backends[gone].as_absent());
            } else {
                new.backends.remove(gone);
            }
        }
        let mut backends = draft.kept.backends;
        backends.reserve_exact(draft.backends.len());
        for (backend, known) in draft.backends.iter().zip(known.backends) {
            let backend_id = known.unwrap_or_else(|| {
                let id = self.backend_ids.take();
                writes.push(Write::ResetBackendCounters(id));
                id
            });
            new.server_ids
                .extend(backend.server_id.map(|server| (connection_id::key(id, server), backend_id)));
            let mut entry = backend.entry;
            entry.group = id;
            if new.backends.get(&backend_id) != Some(&entry) {
                new.backends.insert(backend_id, entry);
            }
            let (index, digest) = (backend.index, entry.identity);
            backends.push(PlacedBackend { id: backend_id, index, digest, takes_new_clients: false });
        }
        new.backends.shrink_to_fit();
        // This sort merges the two runs.
        backends.sort_by_key(|backend| backend.index);
        let shares = divide(balancer, &mut backends);

        self.renumbered.extend(renumbered(old, &new));

        self.put_pages(id, &mut new, draft.algorithm, shares, writes);
        self.replace(id, new, writes);
        PlacedGroup { id, family: draft.family, backends }
    }

    fn put_pages(
        &mut self,
        group: GroupId,
        new: &mut GroupImage,
        algorithm: Algorithm,
        shares: Vec<Share>,
        writes: &mut Vec<Write>,
    ) {
        let has_roster = new.frontends.values().any(|frontend| frontend.has(FrontendFlags::PER_PACKET));
        let count = std::iter::once(new.backends.len() as u16);
        let roster: Vec<_> = count.chain(new.backends.keys().copied()).filter(|_| has_roster).collect();
        new.pages = picks::roster_pages(&roster).map(|(page, _)| page).collect();
        if algorithm == Algorithm::LeastAssociations {
            new.group.scheduler = loads::scheduler(&shares);
        }
        let source = (algorithm, shares, roster);
        if self.sequences.get(&group) != Some(&source) {
            let sequence = picks::sequence(algorithm, &source.1);
            new.group.picks = sequence.len() as u32;
            let pages = (0..).zip(picks::pages(&sequence)).chain(picks::roster_pages(&source.2));
            writes.extend(pages.map(|(page, ids)| Write::Page(PageKey { group, page }, Some(Box::new(ids)))));
            self.sequences.insert(group, source);
        }
        new.pages.extend(0..(new.group.picks as usize).div_ceil(PICKS_PER_PAGE) as u16);
    }

    pub fn remove(&mut self, id: GroupId, writes: &mut Vec<Write>) {
        self.by_identity.remove(&self.images[&id].group.identity);
        self.replace(id, GroupImage::default(), writes);
        self.images.remove(&id);
        self.sequences.remove(&id);
        self.group_ids.retire(id);
    }

    fn replace(&mut self, id: GroupId, new: GroupImage, writes: &mut Vec<Write>) {
        let old = self.images.get(&id).map_or(&*NO_GROUP, Arc::as_ref);
        // The old `Arc` spares its readers their work, and the heap a second copy of every group.
        if *old == new {
            return;
        }
        old.writes_to(&new, id, writes);
        let gone = old.frontends.keys().filter(|id| !new.frontends.contains_key(id));
        gone.for_each(|id| self.frontend_ids.retire(*id));
        for Difference { key, old, new } in new.backends.diff_by(&old.backends, Backend::eq) {
            self.senders = self.senders - senders(old.into_iter()) + senders(new.into_iter());
            if new.is_none() {
                self.backend_ids.retire(*key);
            }
        }
        self.images.insert(id, Arc::new(new));
    }

    pub fn take_retired(&mut self) -> Retired {
        Retired {
            groups: self.group_ids.take_retired(),
            frontends: self.frontend_ids.take_retired(),
            backends: self.backend_ids.take_retired(),
        }
    }

    pub fn release(&mut self, swept: &Retired) {
        self.group_ids.release(&swept.groups);
        self.frontend_ids.release(&swept.frontends);
        self.backend_ids.release(&swept.backends);
    }
}

/// Also marks the backends that take new clients.
fn divide(balancer: &Balancer, backends: &mut [PlacedBackend]) -> Vec<Share> {
    backends.iter_mut().for_each(|backend| backend.takes_new_clients = false);
    let desired: Vec<_> = backends.iter().map(|backend| &balancer.backends[backend.index]).collect();
    let mut take = |&place: &usize| {
        backends[place].takes_new_clients = true;
        backends[place].weighted(balancer)
    };
    shares::of(balancer, &desired).iter().map(|share| share.map(&mut take)).collect()
}

fn with_addresses(pool: SnatPool, group: &GroupImage) -> SnatPool {
    let mut ids = group.snat_frontends().map(|(id, _)| *id);
    let frontends = std::array::from_fn(|_| ids.next().unwrap_or(0));
    SnatPool { frontends, addresses: frontends.iter().filter(|id| **id != 0).count() as u32, ..pool }
}

fn superseded<'a>(image: &'a GroupImage, draft: &'a Draft) -> impl Iterator<Item = (BackendId, &'a Backend)> {
    draft.kept.superseded.iter().map(|id| (*id, &image.backends[id]))
}

/// The old and the new id of each backend that stays, but gets another id.
fn renumbered(old: &GroupImage, new: &GroupImage) -> Vec<(BackendId, BackendId)> {
    let by_digest = |one: &GroupImage, other: &GroupImage| -> BTreeMap<_, _> {
        let only_in_one = one.backends.diff_by(&other.backends, |_, _| true);
        only_in_one
            .filter_map(|it| Some((it.new?.identity & Balancer::LASTING_DIGEST_BITS, *it.key)))
            .collect()
    };
    let added = by_digest(new, old);
    by_digest(old, new).into_iter().filter_map(|(identity, id)| Some((id, *added.get(&identity)?))).collect()
}

fn known(image: &GroupImage, draft: &Draft) -> KnownIds {
    let affinity = |frontend: &Frontend| (frontend.client_port_mask, frontend.has(FrontendFlags::PER_PACKET));
    let has_affinity = |frontend: &&Frontend| !frontend.has(FrontendFlags::OWN_PORTS);
    let wanted = draft.frontends.iter().find(has_affinity).map(affinity);
    let keeps_affinity = wanted
        .is_none_or(|new| image.frontends.values().filter(has_affinity).all(|old| affinity(old) == new));
    let frontends: BTreeMap<_, _> = image.frontends.iter().map(|(id, it)| (frontend_key(it), *id)).collect();
    let backends: HashMap<_, _> = superseded(image, draft).map(|(id, it)| (it.identity, id)).collect();
    let backend_id = |entry: &Backend| backends.get(&entry.identity).copied().filter(|_| keeps_affinity);
    KnownIds {
        frontends: draft.frontends.iter().map(|it| frontends.get(&frontend_key(it)).copied()).collect(),
        backends: draft.backends.iter().map(|it| backend_id(&it.entry)).collect(),
        keeps_affinity,
    }
}
