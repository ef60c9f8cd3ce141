//! Take-over: one balancer, the *taker*, serves some ports of another, the *owner*, which still lists them.
//!
//! The taker's frontends are flagged, and have the owner's VNI. So the maps alone tell which groups belong together,
//! and nodes accept each other's hand-offs whichever of the two configs each has seen.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ulb_layout::{Address, Frontend, FrontendFlags};

use super::groups::Groups;
use crate::desired::Balancer;
use crate::family::Family;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct TakeOvers {
    /// The UIDs that the takers name.
    owners: BTreeSet<String>,
    /// By a taker's UID, its owner's VNI.
    vnis: BTreeMap<String, u32>,
    /// The takers' frontends in the maps: the VNI, the address, and the first and last port. An owner gives way
    /// only to these, so it serves on while its taker is refused, or has not arrived.
    taken: BTreeSet<(u32, Address, u16, u16)>,
}

impl TakeOvers {
    /// `unconfigured` has the UIDs of the balancers whose config is missing.
    pub fn new<'a>(
        balancers: impl Iterator<Item = &'a Arc<Balancer>> + Clone,
        unconfigured: &BTreeSet<String>,
        groups: &Groups,
    ) -> Self {
        let named: BTreeSet<_> = balancers.clone().filter_map(|it| it.takes_over.clone()).collect();
        let owners: BTreeMap<_, _> =
            balancers.clone().filter(|it| named.contains(&it.uid)).map(|it| (&it.uid, it.vni)).collect();
        let vni = |taker: &Arc<Balancer>| {
            let owner = taker.takes_over.as_ref()?;
            let placed =
                Family::BOTH.iter().flat_map(|family| groups.image(&taker.uid, *family).frontends.values());
            let last =
                placed.filter(|it| is_takers(it) && unconfigured.contains(owner)).map(|it| it.vni).next();
            Some((taker.uid.clone(), owners.get(owner).copied().or(last)?))
        };
        let frontends = groups.images.values().flat_map(|group| group.frontends.values());
        let taken = frontends.filter(|it| is_takers(it)).map(|it| {
            let first = it.port.number();
            (it.vni, it.address, first, first.saturating_add(it.more_ports))
        });
        Self { owners: named, vnis: balancers.filter_map(vni).collect(), taken: taken.collect() }
    }

    /// Whether the balancer is an owner, or has a taker's frontends in the maps.
    pub fn involves(&self, uid: &str, groups: &Groups) -> bool {
        let mut frontends =
            Family::BOTH.iter().flat_map(|family| groups.image(uid, *family).frontends.values());
        self.owners.contains(uid) || self.vnis.contains_key(uid) || frontends.any(is_takers)
    }

    /// `None` unless the balancer is a taker, and its owner runs here.
    pub fn owners_vni(&self, balancer: &Balancer) -> Option<u32> {
        self.vnis.get(&balancer.uid).copied().filter(|_| balancer.takes_over.is_some())
    }

    /// The frontend as it goes into the maps, or `None` if a taker serves it.
    pub fn apply(&self, balancer: &Balancer, frontend: Frontend) -> Option<Frontend> {
        if let Some(vni) = self.owners_vni(balancer) {
            return Some(Frontend { vni, flags: frontend.flags | FrontendFlags::TAKEN_OVER, ..frontend });
        }
        let (vni, address, port) = (frontend.vni, frontend.address, frontend.port.number());
        let below = self.taken.range((vni, address, 0, 0)..=(vni, address, port, u16::MAX)).next_back();
        below.is_none_or(|(.., last)| *last < port).then_some(frontend)
    }
}

pub(super) fn is_takers(frontend: &Frontend) -> bool {
    frontend.has(FrontendFlags::TAKEN_OVER)
}
