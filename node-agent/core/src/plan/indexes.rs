//! The indexes, which follow from the pools.

use std::collections::BTreeMap;

use ulb_layout::{Backend, Endpoint, PoolId, Port, Sender, hand_off};

use crate::image::{Indexes, PoolImage};

/// Of several frontends that lead to one backend's port, the one in `old` stays its sender.
pub(super) fn of(pools: &BTreeMap<PoolId, PoolImage>, old: &Indexes) -> Indexes {
    let (mut frontends, mut senders, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for pool in pools.values() {
        frontends
            .extend(pool.frontends.iter().map(|(id, entry)| (Endpoint::new(entry.address, entry.port), *id)));
        let vni = pool.frontends.values().next().map_or(0, |frontend| frontend.vni);
        for (&backend, entry) in pool.backends.iter().filter(|(_, entry)| entry.path != Backend::REMOTE) {
            if entry.path == Backend::LOCAL && vni != 0 {
                targets.push((hand_off::target(vni, hand_off::backend_name(entry.identity)), backend));
            }
            // Backwards, because the last of equal keys wins, and that should be the first VIP.
            for (&frontend, served) in pool.frontends.iter().rev() {
                let port = entry.port_for(served);
                if port != Port::NONE {
                    senders.push((Endpoint::new(entry.address, port), Sender { backend, frontend }));
                }
            }
        }
    }
    let incumbents: Vec<_> =
        senders.iter().filter(|(key, new)| old.senders.get(key) == Some(new)).copied().collect();
    Indexes {
        frontends: frontends.into_iter().collect(),
        senders: senders.into_iter().chain(incumbents).collect(),
        targets: targets.into_iter().collect(),
    }
}
