//! The backends whose entries a new version of a balancer leaves as they are. Those need no draft.

use std::collections::BTreeSet;

use ulb_layout::BackendId;

use super::output::{Placed, PlacedBackend};
use crate::desired::{Balancer, Edit};
use crate::family::Family;
use crate::image::GroupImage;

/// For one family of a balancer.
pub(super) struct Kept {
    /// With their indexes in the new version, and in that order.
    pub backends: Vec<PlacedBackend>,
    /// The indexes of the other backends in the new version.
    pub fresh: Vec<usize>,
    /// The ids of the group's other entries, which are rewritten or removed.
    pub superseded: Vec<BackendId>,
}

impl Kept {
    /// `earlier` is the version that `old` was made from, if nothing that its entries depend on has changed since.
    pub fn new(balancer: &Balancer, family: Family, old: &GroupImage, earlier: Option<&Placed>) -> Self {
        let comparable = earlier.filter(|earlier| has_only_other_backends(balancer, &earlier.balancer, old));
        comparable.and_then(|earlier| Self::since(earlier, balancer, family)).unwrap_or_else(|| {
            let of_family = |index: &usize| Family::of(balancer.backends[*index].address) == family;
            Self {
                backends: Vec::new(),
                fresh: (0..balancer.backends.len()).filter(of_family).collect(),
                superseded: old.backends.keys().copied().collect(),
            }
        })
    }

    /// `None` if a fresh backend has a kept one's identity, since only the first of the two gets an entry.
    fn since(earlier: &Placed, balancer: &Balancer, family: Family) -> Option<Self> {
        let placed = &earlier.groups.iter().find(|group| group.family == family)?.backends;
        let (backends, fresh, superseded) = (Vec::with_capacity(placed.len()), Vec::new(), Vec::new());
        let (mut kept, mut placed) = (Self { backends, fresh, superseded }, placed.iter().peekable());
        for edit in balancer.backends.edits_since(&earlier.balancer.backends) {
            let (old, new) = match edit {
                Edit::Kept { old, new } => (Some(old), Some(new)),
                Edit::Removed(old) => (Some(old), None),
                Edit::Added(new) => (None, Some(new)),
            };
            match (placed.next_if(|it| Some(it.index) == old), new) {
                (Some(backend), Some(index)) => kept.backends.push(PlacedBackend { index, ..*backend }),
                (Some(backend), None) => kept.superseded.push(backend.id),
                (None, new) => {
                    kept.fresh.extend(new.filter(|new| Family::of(balancer.backends[*new].address) == family))
                }
            }
        }
        let digest = |index: &usize| balancer.backend_digest(family, &balancer.backends[*index].identity);
        let fresh: BTreeSet<_> = kept.fresh.iter().map(digest).collect();
        kept.backends.iter().all(|backend| !fresh.contains(&backend.digest)).then_some(kept)
    }
}

/// Whether, moreover, each entry depends only on its own backend.
fn has_only_other_backends(new: &Balancer, earlier: &Balancer, old: &GroupImage) -> bool {
    // Backends compete for server ids, and an awaited one has an entry without being listed.
    let are_independent = !new.reads_server_ids() && new.own_ports.is_empty() && !new.awaits_backends;
    // A port without a frontend may get another slot in each draft.
    let has_slot = |first| old.vip_frontends().any(|(_, frontend)| frontend.port.number() == first);
    are_independent
        && new.ports.iter().all(|ports| has_slot(ports.first))
        && *new == Balancer { backends: new.backends.clone(), ..earlier.clone() }
}
