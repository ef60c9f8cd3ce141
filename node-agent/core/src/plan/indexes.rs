//! The indexes, which follow from the pools.

use std::collections::BTreeMap;
use std::sync::Arc;

use ulb_layout::{Backend, Endpoint, Frontend, Host, PoolId, Port, PortPrefix, Sender, hand_off};

use crate::image::{Indexes, PoolImage};

pub(super) fn of(pools: &BTreeMap<PoolId, Arc<PoolImage>>, old: &Indexes) -> Indexes {
    let (mut frontends, mut senders, mut ranges, mut targets) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut features = 0;
    for pool in pools.values() {
        for (&frontend, entry) in &pool.frontends {
            frontends.push((Endpoint::new(entry.address, entry.port), frontend));
            let key = |(port, length)| PortPrefix::new(false, entry.address, port, length);
            ranges.extend(blocks(entry).map(|block| (key(block), Sender { backend: 0, frontend })));
            features |= if entry.has(Frontend::HOST_ADDRESS) { Host::OWN_ADDRESS } else { 0 };
        }
        let vni = pool.frontends.values().next().map_or(0, |frontend| frontend.vni);
        for (&backend, entry) in pool.backends.iter().filter(|(_, entry)| entry.path != Backend::ABSENT) {
            if vni != 0 {
                targets.push((hand_off::target(vni, hand_off::backend_name(entry.identity)), backend));
            }
            match entry.path {
                Backend::OUTSIDE => features |= Host::OUTSIDE_SERVERS,
                Backend::LOCAL if entry.has_host_address() => features |= Host::OWN_ADDRESS,
                Backend::LOCAL => {}
                _ => continue,
            }
            senders.push((Endpoint::new(entry.address, Port::NONE), Sender::default()));
            // Backwards, because the last of equal keys wins, and that should be the first VIP.
            for (&frontend, served) in pool.frontends.iter().rev() {
                let (port, sender) = (entry.port_for(served, served.port), Sender { backend, frontend });
                if port != Port::NONE && served.more_ports == 0 {
                    senders.push((Endpoint::new(entry.address, port), sender));
                } else if port != Port::NONE {
                    let key = |(port, length)| PortPrefix::new(true, entry.address, port, length);
                    ranges.extend(blocks(served).map(|block| (key(block), sender)));
                }
            }
        }
    }
    Indexes {
        features: features | if ranges.is_empty() { 0 } else { Host::PORT_RANGES },
        frontends: frontends.into_iter().collect(),
        senders: keeping_incumbents(senders, &old.senders),
        port_ranges: keeping_incumbents(ranges, &old.port_ranges),
        targets: targets.into_iter().collect(),
    }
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
fn blocks(frontend: &Frontend) -> impl Iterator<Item = (Port, u32)> {
    let mut next = u32::from(frontend.port.number());
    let end = if frontend.more_ports == 0 { next } else { next + u32::from(frontend.more_ports) + 1 };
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
            let frontend =
                Frontend { port: Port::new(first), more_ports: last - first, ..Frontend::default() };
            let ports =
                |(port, length): (Port, u32)| port.number()..=port.number() | (0xffff_u32 >> length) as u16;
            assert!(blocks(&frontend).flat_map(ports).eq(first..=last) && blocks(&frontend).count() <= 30);
        }
    }
}
