//! What follows from the placed balancers: the indexes, the needs and the VIPs. Each is told only what has changed.

use super::aliases::Aliases;
use super::changes::GroupChange;
use super::indexes::IndexPlanner;
use super::needs::NeedsTally;
use super::output::PlacedBalancers;
use super::placer::Placer;
use super::vips::VipPlanner;
use crate::collections::Sign;
use crate::image::{GroupImages, HostImage, Indexes};
use crate::network::Network;

pub(super) struct Derived {
    pub indexes: IndexPlanner,
    pub needs: NeedsTally,
    pub vips: VipPlanner,
    /// What those have taken note of.
    groups: GroupImages,
    placed: PlacedBalancers,
}

impl Derived {
    pub fn new(indexes: &Indexes, host: &HostImage) -> Self {
        let (groups, placed, needs) = Default::default();
        Self { indexes: IndexPlanner::new(indexes), needs, vips: VipPlanner::new(&host.vips), groups, placed }
    }

    pub fn follow(&mut self, placer: &Placer, network: &Network) {
        let old_groups = std::mem::replace(&mut self.groups, placer.groups.images.clone());
        let old_placed = std::mem::replace(&mut self.placed, placer.placed.clone());
        let (changes, aliases) =
            (GroupChange::between(&old_groups, &placer.groups.images), Aliases::new(network));
        changes.iter().for_each(|change| self.indexes.note_group(change, &aliases));
        self.note_routed(&changes, &old_placed, network);
    }

    /// For new routes. The indexes depend only on the host's routable addresses and on those that
    /// backends have, which must be the same.
    pub fn follow_network(&mut self, host: &HostImage, network: &Network) {
        (self.needs, self.vips) = (NeedsTally::default(), VipPlanner::new(&host.vips));
        let (none, groups) = (GroupImages::default(), self.groups.clone());
        self.note_routed(&GroupChange::between(&none, &groups), &PlacedBalancers::default(), network);
    }

    /// Tells the two that depend on the routes.
    fn note_routed(&mut self, changes: &[GroupChange], old_placed: &PlacedBalancers, network: &Network) {
        for change in changes {
            self.needs.note_group(change, network);
            self.vips.note_group(change);
        }
        for change in self.placed.changes_since(old_placed) {
            for (sign, placed) in [(Sign::Remove, change.old), (Sign::Add, change.new)] {
                let Some(placed) = placed else { continue };
                self.needs.note_balancer(sign, placed, network);
                self.vips.note_balancer(sign, placed);
            }
        }
    }
}
