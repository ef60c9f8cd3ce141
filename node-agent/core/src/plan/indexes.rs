//! The indexes, which follow from the groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use ulb_layout::{
    BackendId, Endpoint, Features, FrontendFlags, GroupId, Location, Port, PortOwner, PortPrefix, Sender,
    hand_off,
};

use super::aliases::{self, Aliases};
use super::take_over::is_takers;
use crate::image::{GroupImage, Indexes};
use crate::network::Network;

/// Entries for the indexes of single ports and of ranges. Several may have one key.
#[derive(Default)]
struct Claims {
    ports: Vec<(Endpoint, Sender)>,
    ranges: Vec<(PortPrefix, Sender)>,
}

impl Claims {
    /// The backend answers from `source`, and from `more_ports` after it.
    fn add(&mut self, source: Endpoint, more_ports: u16, sender: Sender) {
        if more_ports != 0 {
            let key = |(port, length)| PortPrefix::new(PortOwner::BACKEND, source.address, port, length);
            self.ranges.extend(blocks(source.port(), more_ports).map(|block| (key(block), sender)));
        } else {
            self.ports.push((source, sender));
        }
    }
}

pub(super) fn of(
    groups: &BTreeMap<GroupId, Arc<GroupImage>>,
    network: &Network,
    sender_limit: usize,
    old: &Indexes,
) -> Indexes {
    let mut frontends = Vec::new();
    let (mut claims, mut yielding) = (Claims::default(), Claims::default());
    let mut features = Features::empty();
    let aliases = Aliases::new(network);
    for group in groups.values() {
        for (&frontend, entry) in &group.frontends {
            frontends.push((Endpoint::new(entry.address, entry.port), frontend));
            let key = |(port, length)| PortPrefix::new(PortOwner::FRONTEND, entry.address, port, length);
            let ranges = blocks(entry.port, entry.more_ports);
            claims.ranges.extend(ranges.map(|block| (key(block), Sender { backend: 0, frontend })));
            if entry.has(FrontendFlags::HOST_ADDRESS) {
                features |= Features::OWN_ADDRESS;
            }
            if entry.has(FrontendFlags::OWN_PORTS) {
                features |= Features::OWN_PORTS;
            }
        }
        for (&backend, entry) in &group.backends {
            match entry.reply_location() {
                Location::Outside(_) => features |= Features::OUTSIDE_SERVERS,
                Location::Local(None) => features |= Features::OWN_ADDRESS | Features::LOCAL_BACKENDS,
                Location::Local(Some(_)) => features |= Features::LOCAL_BACKENDS,
                Location::Remote { .. } | Location::Absent => continue,
            }
            // An absent backend's address may be another backend's by now, which then goes first.
            let own = if entry.is_absent() { &mut yielding } else { &mut claims };
            own.ports.push((Endpoint::new(entry.address, Port::NONE), Sender::default()));
            // Backwards, because the last of equal keys wins, and that should be the first VIP.
            for (&frontend, served) in group.vip_frontends().rev() {
                let Some((port, more_ports)) = entry.ports_for(served) else { continue };
                let sender = Sender { backend, frontend };
                let own = if entry.is_absent() { &mut yielding } else { &mut claims };
                own.add(Endpoint::new(entry.address, port), more_ports, sender);
                for alias in aliases.of(entry.address) {
                    yielding.add(Endpoint::new(alias, port), more_ports, sender);
                }
            }
        }
    }
    features.set(Features::PORT_RANGES, !claims.ranges.is_empty());
    let (mut senders, mut port_ranges) =
        (keeping_incumbents(claims.ports, &old.senders), keeping_incumbents(claims.ranges, &old.port_ranges));
    aliases::add(&mut senders, keeping_incumbents(yielding.ports, &old.senders), sender_limit);
    aliases::add(&mut port_ranges, keeping_incumbents(yielding.ranges, &old.port_ranges), sender_limit);
    Indexes {
        features,
        frontends: frontends.into_iter().collect(),
        senders,
        port_ranges,
        targets: targets(groups),
    }
}

/// An owner's backends come before its taker's, so that their keys stay as they are.
fn targets(groups: &BTreeMap<GroupId, Arc<GroupImage>>) -> BTreeMap<u64, BackendId> {
    let (mut plain, mut of_takers) = (Vec::new(), Vec::new());
    for group in groups.values() {
        let Some(frontend) = group.frontends.values().next().filter(|it| it.vni != 0) else { continue };
        for (&id, backend) in group.backends.iter().filter(|(_, backend)| !backend.is_absent()) {
            let target = hand_off::target(frontend.vni, hand_off::backend_name(backend.identity));
            if is_takers(frontend) {
                of_takers.push((target, backend.group, id))
            } else {
                plain.push((target, id))
            }
        }
    }
    let mut targets = BTreeMap::from_iter(plain);
    for (target, group, id) in of_takers {
        let is_free = !targets.contains_key(&target);
        targets.insert(if is_free { target } else { hand_off::second_target(target, group) }, id);
    }
    targets
}

/// Of several frontends that lead to one backend's port, the one in `old` stays its sender.
fn keeping_incumbents<K: Ord + Copy>(
    new: Vec<(K, Sender)>,
    old: &BTreeMap<K, Sender>,
) -> BTreeMap<K, Sender> {
    let incumbents: Vec<_> = new.iter().filter(|(key, new)| old.get(key) == Some(new)).copied().collect();
    new.into_iter().chain(incumbents).collect()
}

/// A range of several ports as prefixes: the first port and the length of each.
fn blocks(first: Port, more_ports: u16) -> impl Iterator<Item = (Port, u32)> {
    let mut next = u32::from(first.number());
    let end = if more_ports == 0 { next } else { next + u32::from(more_ports) + 1 };
    std::iter::from_fn(move || {
        let bits = (end - next).checked_ilog2()?.min(next.trailing_zeros());
        let block = (Port::new(next as u16), u16::BITS - bits);
        next += 1 << bits;
        Some(block)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ranges_blocks_hold_each_of_its_ports_once_and_no_other() {
        for (first, last) in [(1, 65535), (10000, 20000), (255, 256), (32768, 65535), (4, 7)] {
            let prefixes = || blocks(Port::new(first), last - first);
            let ports =
                |(port, length): (Port, u32)| port.number()..=port.number() | (0xffff_u32 >> length) as u16;
            assert!(prefixes().flat_map(ports).eq(first..=last) && prefixes().count() <= 30);
        }
    }
}
