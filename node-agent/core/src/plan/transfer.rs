//! What becomes of associations and reply records when a take-over moves ports from one group to another.

use std::collections::BTreeMap;

use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendId, Frontend, FrontendFlags, FrontendId, GroupId, Port};

use super::take_over::is_takers;
use crate::desired::Balancer;
use crate::family::Family;
use crate::image::{GroupImage, GroupImages, Write};

/// Ports pass from one group to another, and clients keep their backends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    from: GroupId,
    to: GroupId,
    /// Never empty.
    moves: Vec<Move>,
    /// From the old group's ids to the new one's. The clients of a backend that it lacks start anew.
    backends: BTreeMap<BackendId, BackendId>,
    /// Whether the old group has no frontend left.
    is_total: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Move {
    old: (FrontendId, Frontend),
    new: (FrontendId, Frontend),
}

impl Transfer {
    pub(super) fn between(before: &GroupImages, after: &GroupImages) -> Vec<Self> {
        let mut by_groups = BTreeMap::<_, Vec<_>>::new();
        for moved in moves(before, after) {
            by_groups.entry((moved.old.1.group, moved.new.1.group)).or_default().push(moved);
        }
        let transfer = |((from, to), moves)| Self {
            from,
            to,
            moves,
            backends: same_backends(&before[&from], &after[&to]),
            is_total: after.get(&from).is_none_or(|group| group.frontends.is_empty()),
        };
        by_groups.into_iter().map(transfer).collect()
    }

    /// The old group, then the new one.
    pub fn groups(&self) -> (GroupId, GroupId) {
        (self.from, self.to)
    }

    pub fn family(&self) -> Family {
        Family::of(self.moves[0].old.1.address.into())
    }

    /// The new group's copy of an association.
    ///
    /// A client that last used another port may use a moved one too, so it is copied as well. Its copy is not
    /// established, and is the first to be evicted.
    pub fn association(&self, key: &Key<3>, value: Value) -> Option<(Key<3>, Value)> {
        if key.group() != self.from || !self.keeps_affinity() {
            return None;
        }
        let used = self.moves.iter().find(|moved| moved.old.0 == value.frontend());
        let (frontend, _) = used.unwrap_or(&self.moves[0]).new;
        let established = value.established() && (used.is_some() || self.is_total);
        let (client, port) = key.client();
        let copy = Value::new(*self.backends.get(&value.backend())?, frontend, value.tick(), established);
        Some((Key::association(self.to, client, port), copy))
    }

    /// Whether the old group has no more use for the association.
    pub fn leaves_unused(&self, group: GroupId) -> bool {
        self.is_total && group == self.from
    }

    /// What a reply record of a moved port becomes.
    pub fn reply_record(&self, key: &Key<3>, value: Value) -> Option<Value> {
        // A reply record's key has the backend's port in place of a group. In a range, that is the VIP's port.
        let fits = |Move { old, new }: &&Move| {
            old.0 == value.frontend() && (!old.1.is_range() || new.1.covers(Port(key.group())))
        };
        let (frontend, _) = self.moves.iter().find(fits)?.new;
        let record =
            Value::new(*self.backends.get(&value.backend())?, frontend, value.tick(), value.established());
        Some(if self.keeps_affinity() { record } else { record.revoked() })
    }

    /// If not, the associations end, as with any change of affinity.
    fn keeps_affinity(&self) -> bool {
        let affinity = |it: Frontend| (it.client_port_mask, it.has(FrontendFlags::PER_PACKET));
        affinity(self.moves[0].old.1) == affinity(self.moves[0].new.1)
    }
}

/// An old frontend serves on while its clients are copied, so its backends lose their ports for it only in the end.
pub(super) fn keep_old_ports(transfers: &[Transfer], before: &GroupImages, writes: &mut Vec<Write>) {
    let mut last = BTreeMap::new();
    for write in writes.iter_mut() {
        let Write::Backend(id, Some(backend)) = write else { continue };
        let planned = **backend;
        let moves = transfers.iter().filter(|it| it.from == planned.group).flat_map(|it| &it.moves);
        for slot in moves.map(|moved| usize::from(moved.old.1.port_slot)) {
            let Some(old) = before[&planned.group].backends.get(id) else { break };
            if planned.ports[slot] == Port::NONE {
                backend.ports[slot] = old.ports[slot];
            }
            last.insert(*id, Box::new(planned));
        }
    }
    writes.extend(last.into_iter().map(|(id, backend)| Write::Backend(id, Some(backend))));
}

/// Each frontend that has lost a port to another group with the same VNI, and the frontend that has the port now.
fn moves(before: &GroupImages, after: &GroupImages) -> Vec<Move> {
    let changed = after.changes_since(before).filter_map(|it| it.old);
    let mut old = BTreeMap::<_, Vec<_>>::new();
    for (&id, &frontend) in changed.flat_map(|group| &group.frontends) {
        let now = after.get(&frontend.group).and_then(|group| group.frontends.get(&id));
        if now.is_none_or(|now| now.more_ports < frontend.more_ports) {
            old.entry((frontend.vni, frontend.address)).or_default().push((id, frontend));
        }
    }
    let mut moves = Vec::new();
    if old.is_empty() {
        return moves;
    }
    for (&id, &new) in after.values().flat_map(|group| &group.frontends) {
        let gave_way = |(_, old): &&(FrontendId, Frontend)| {
            old.group != new.group
                && !(old.flags | new.flags).contains(FrontendFlags::OWN_PORTS)
                && (is_takers(old) || is_takers(&new))
                && (old.covers(new.port) || new.covers(old.port))
        };
        let givers = old.get(&(new.vni, new.address)).into_iter().flatten().filter(gave_way);
        moves.extend(givers.map(|&old| Move { old, new: (id, new) }));
    }
    moves
}

/// `holdFor` gives a pod another identity, so its address serves as a second clue.
fn same_backends(old: &GroupImage, new: &GroupImage) -> BTreeMap<BackendId, BackendId> {
    let digest = |identity| identity & Balancer::LASTING_DIGEST_BITS;
    let by_digest: BTreeMap<_, _> = new.backends.iter().map(|(id, it)| (digest(it.identity), *id)).collect();
    let present = new.backends.iter().filter(|(_, backend)| !backend.is_absent());
    let by_address: BTreeMap<_, _> = present.map(|(id, backend)| (backend.address, *id)).collect();
    let same = old.backends.iter().filter_map(|(id, backend)| {
        let at_its_address = by_address.get(&backend.address).filter(|_| !backend.is_absent());
        Some((*id, *by_digest.get(&digest(backend.identity)).or(at_its_address)?))
    });
    same.collect()
}
