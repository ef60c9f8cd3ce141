//! The indexes, which follow from the groups.

use ulb_layout::{
    Backend, Endpoint, Features, Frontend, FrontendFlags, Location, Port, PortOwner, PortPrefix, hand_off,
};

use super::aliases::Aliases;
use super::changes::GroupChange;
use super::claims::{Claim, Claims, Winners};
use super::take_over::is_takers;
use crate::collections::{SharedMap, Sign, Tally};
use crate::image::{GroupImage, Indexes, Write};

/// It is valid for one set of the host's addresses.
pub(super) struct IndexPlanner {
    frontends: Claims<Endpoint>,
    senders: Claims<Endpoint>,
    port_ranges: Claims<PortPrefix>,
    targets: Claims<u64>,
    /// The bits of the features that each frontend and backend uses.
    features: Tally<u32>,
}

impl IndexPlanner {
    pub fn new(image: &Indexes) -> Self {
        Self {
            frontends: Claims::new(&image.frontends),
            senders: Claims::new(&image.senders),
            port_ranges: Claims::new(&image.port_ranges),
            targets: Claims::new(&image.targets),
            features: Tally::default(),
        }
    }

    pub fn note_group(&mut self, change: &GroupChange, aliases: &Aliases) {
        let (sign, claim) = (change.sign, Claim { is_firm: true, group: change.id, ..Claim::default() });
        for &(frontend, entry) in &change.frontends {
            self.note_frontend(sign, Claim { frontend, ..claim }, entry);
        }
        for &(backend, entry) in &change.backends {
            self.note_sender(sign, Claim { backend, ..claim }, (entry, change.group), aliases);
            self.note_target(sign, Claim { backend, ..claim }, (entry, change.group));
        }
    }

    fn note_frontend(&mut self, sign: Sign, claim: Claim, entry: &Frontend) {
        self.frontends.note(sign, Endpoint::new(entry.address, entry.port), claim);
        for (port, length) in blocks(entry.port, entry.more_ports) {
            self.port_ranges.note(
                sign,
                PortPrefix::new(PortOwner::FRONTEND, entry.address, port, length),
                claim,
            );
        }
        let mut features = Features::empty();
        features.set(Features::OWN_ADDRESS, entry.has(FrontendFlags::HOST_ADDRESS));
        features.set(Features::OWN_PORTS, entry.has(FrontendFlags::OWN_PORTS));
        features.set(Features::PORT_RANGES, entry.more_ports != 0);
        self.features.count(sign, features.bits());
    }

    fn note_sender(
        &mut self,
        sign: Sign,
        claim: Claim,
        (entry, group): (&Backend, &GroupImage),
        aliases: &Aliases,
    ) {
        let features = match entry.reply_location() {
            Location::Outside(_) => Features::OUTSIDE_SERVERS,
            Location::Local(None) => Features::OWN_ADDRESS | Features::LOCAL_BACKENDS,
            Location::Local(Some(_)) => Features::LOCAL_BACKENDS,
            Location::Remote { .. } | Location::Absent => return,
        };
        self.features.count(sign, features.bits());
        // An absent backend's address may be another backend's by now, which then goes first.
        let claim = Claim { is_firm: !entry.is_absent(), ..claim };
        self.senders.note(sign, Endpoint::new(entry.address, Port::NONE), claim);
        for (&frontend, served) in group.vip_frontends() {
            let Some((port, more_ports)) = entry.ports_for(served) else { continue };
            let claim = Claim { frontend, ..claim };
            self.note_source(sign, claim, Endpoint::new(entry.address, port), more_ports);
            // A backend's own address comes before another's alias.
            for alias in aliases.of(entry.address) {
                self.note_source(
                    sign,
                    Claim { is_firm: false, ..claim },
                    Endpoint::new(alias, port),
                    more_ports,
                );
            }
        }
    }

    /// The backend answers from `source`, and from `more_ports` after it.
    fn note_source(&mut self, sign: Sign, claim: Claim, source: Endpoint, more_ports: u16) {
        if more_ports == 0 {
            self.senders.note(sign, source, claim);
        }
        for (port, length) in blocks(source.port(), more_ports) {
            self.port_ranges.note(
                sign,
                PortPrefix::new(PortOwner::BACKEND, source.address, port, length),
                claim,
            );
        }
    }

    fn note_target(&mut self, sign: Sign, claim: Claim, (entry, group): (&Backend, &GroupImage)) {
        let first = group.frontends.values().next();
        let Some(frontend) = first.filter(|it| it.vni != 0 && !entry.is_absent()) else { return };
        let target = hand_off::target(frontend.vni, hand_off::backend_name(entry.identity));
        self.targets.note(sign, target, Claim { is_firm: !is_takers(frontend), ..claim });
        if is_takers(frontend) {
            self.targets.touch(hand_off::second_target(target, claim.group));
        }
    }

    /// Brings `image` in step with the changes that have been noted.
    pub fn plan(&mut self, image: &mut Indexes, sender_limit: usize, writes: &mut Vec<Write>) {
        let senders = self.senders.take_senders(&image.senders, sender_limit);
        let port_ranges = self.port_ranges.take_senders(&image.port_ranges, sender_limit);
        writes.extend(update(&mut image.frontends, self.frontends.take_frontends(), Write::FrontendIndex));
        writes.extend(update(&mut image.senders, senders, Write::Sender));
        writes.extend(update(&mut image.targets, self.targets.take_targets(), Write::Target));
        writes.extend(update(&mut image.port_ranges, port_ranges, Write::PortRange));
        let features = self.features.iter().map(|(bits, _)| Features::from_bits_retain(*bits)).collect();
        if std::mem::replace(&mut image.features, features) != features {
            writes.push(Write::Features(features));
        }
    }
}

fn update<K: Ord + Copy, V: PartialEq + Copy>(
    index: &mut SharedMap<K, V>,
    winners: Winners<K, V>,
    write: fn(K, Option<V>) -> Write,
) -> impl Iterator<Item = Write> {
    let changed = winners.into_iter().filter(|(key, value)| index.set(*key, *value) != *value);
    changed.map(move |(key, value)| write(key, value))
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
