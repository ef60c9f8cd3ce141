//! Which clients to move, and where to.

use std::collections::{BTreeMap, BinaryHeap};

use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendId, GroupId};

use super::{Target, Targets};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// The key of the client's association.
    pub client: Key<3>,
    pub from: BackendId,
    pub to: BackendId,
}

/// Picks the first moves toward some groups' targets, from one walk over the tables.
pub struct Selection {
    most: usize,
    /// For each backend with too many: how many it gives, and its longest idle clients so far, by tick.
    givers: BTreeMap<BackendId, (usize, BinaryHeap<(u32, Key<3>)>)>,
    /// For each group: how many each backend lacks.
    takers: BTreeMap<GroupId, BinaryHeap<(u32, BackendId)>>,
}

impl Selection {
    pub fn new(targets: &Targets, most: usize) -> Self {
        let givers = targets.values().flatten().filter(|it| it.excess() > 0);
        let takers = |targets: &[Target]| {
            targets.iter().map(|it| (it.should_have.saturating_sub(it.has), it.backend)).collect()
        };
        Self {
            most,
            givers: givers
                .map(|it| (it.backend, (most.min(it.excess() as usize), BinaryHeap::new())))
                .collect(),
            takers: targets.iter().map(|(group, targets)| (*group, takers(targets))).collect(),
        }
    }

    pub fn offer(&mut self, client: &Key<3>, value: Value) {
        let Some((count, idlest)) = self.givers.get_mut(&value.backend()) else { return };
        if idlest.len() < *count {
            idlest.push((value.tick(), *client));
        } else if let Some(mut latest) = idlest.peek_mut().filter(|latest| value.tick() < latest.0) {
            *latest = (value.tick(), *client);
        }
    }

    /// The longest idle client comes first. Each goes to the backend that then lacks the most.
    pub fn into_moves(mut self) -> Vec<Move> {
        let with_backend = |(from, (_, idlest)): (_, (_, BinaryHeap<_>))| {
            idlest.into_iter().map(move |(tick, client)| (tick, client, from))
        };
        let mut clients: Vec<(u32, Key<3>, BackendId)> =
            self.givers.into_iter().flat_map(with_backend).collect();
        clients.sort_unstable();
        let place = |(_, client, from): (u32, Key<3>, _)| {
            let mut taker = self.takers.get_mut(&client.group())?.peek_mut()?;
            taker.0 = taker.0.checked_sub(1)?;
            Some(Move { client, from, to: taker.1 })
        };
        clients.into_iter().take(self.most).filter_map(place).collect()
    }
}
