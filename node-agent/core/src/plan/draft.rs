//! One family of a balancer as map entries, before they have ids.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::net::{IpAddr, SocketAddr};

use bytemuck::Zeroable;
use ipnet::IpNet;
use siphasher::sip::SipHasher13;
use ulb_layout::{Backend, Frontend, MAX_PORTS, Pool, Port, Prefix};

use super::host;
use crate::desired::{self, Affinity, Algorithm, Balancer, Cluster, Place};
use crate::image::PoolImage;
use crate::network::Network;
use crate::picks;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Names a pool or a backend, on every node and in every release alike. Never 0.
    pub fn identity(self, name: &str) -> u64 {
        let mut hasher = SipHasher13::new();
        hasher.write(&[if self == Self::V4 { 4 } else { 6 }]);
        hasher.write(name.as_bytes());
        hasher.finish().max(1)
    }
}

/// All that a draft depends on besides its balancer.
pub(super) struct Surroundings<'a> {
    pub network: &'a Network,
    pub cluster: Option<&'a Cluster>,
    /// Outside servers' ports that more than one frontend leads to.
    pub shared_senders: &'a BTreeSet<SocketAddr>,
}

/// Entries here have pool 0, and ranges scope 0.
pub(super) struct Draft {
    pub family: Family,
    pub pool: Pool,
    pub frontends: Vec<Frontend>,
    pub backends: Vec<DraftBackend>,
    pub source_ranges: Vec<Prefix>,
}

pub(super) struct DraftBackend {
    /// In the balancer's `backends`.
    pub index: usize,
    pub entry: Backend,
    pub takes_new_clients: bool,
}

impl Draft {
    /// `None` if the balancer has no VIP of this family. It must have at most `MAX_PORTS` ports.
    pub fn new(balancer: &Balancer, family: Family, old: &PoolImage, around: &Surroundings) -> Option<Self> {
        let ports: Vec<_> = balancer.ports.iter().map(|range| range.first).collect();
        let slots = port_slots(&ports, old);
        let vips = balancer.vips.iter().filter(|vip| Family::of(vip.address) == family);
        let frontends: Vec<_> = vips
            .flat_map(|vip| ports.iter().zip(&slots).map(move |(port, slot)| (vip, *port, *slot)))
            .map(|(vip, port, slot)| frontend(balancer, vip, port, slot, around.network))
            .collect();
        if frontends.is_empty() {
            return None;
        }

        let of_family =
            || balancer.backends.iter().enumerate().filter(|(_, b)| Family::of(b.address) == family);
        let best = of_family().filter_map(|(_, backend)| picks::rank(backend)).min();
        let mut seen = BTreeSet::new();
        let backends: Vec<_> = of_family()
            .filter(|(_, backend)| seen.insert(&backend.identity))
            .map(|(index, backend)| DraftBackend {
                index,
                entry: backend_entry(backend, &slots, around),
                takes_new_clients: best.is_some() && picks::rank(backend) == best,
            })
            .collect();

        let takers = backends.iter().filter(|backend| backend.takes_new_clients).count();
        let pool = Pool {
            identity: family.identity(&balancer.uid),
            picks: picks::length(balancer.algorithm, takers) as u32,
            round_robin: (balancer.algorithm == Algorithm::RoundRobin).into(),
        };
        let ranges =
            balancer.source_ranges.iter().flatten().filter(|range| Family::of(range.addr()) == family);
        Some(Self {
            family,
            pool,
            frontends,
            backends,
            source_ranges: ranges.map(|range| prefix(0, *range)).collect(),
        })
    }
}

pub(super) fn prefix(scope: u32, range: IpNet) -> Prefix {
    Prefix::new(scope, range.network().into(), range.addr().is_ipv4(), range.prefix_len())
}

/// Frontends and backends change one after another, so a port keeps its slot, and a new port takes
/// one that no frontend still reads.
fn port_slots(ports: &[u16], old: &PoolImage) -> Vec<u8> {
    let held: BTreeMap<u16, u8> =
        old.frontends.values().map(|old| (old.port.number(), old.port_slot)).collect();
    let mut taken = BTreeSet::new();
    // After a half-written plan, two ports may hold one slot.
    let kept: Vec<_> =
        ports.iter().map(|port| held.get(port).copied().filter(|slot| taken.insert(*slot))).collect();
    let mut spare: Vec<u8> = (0..MAX_PORTS as u8).rev().filter(|slot| !taken.contains(slot)).collect();
    spare.sort_by_key(|slot| !held.values().any(|held| held == slot));
    kept.into_iter()
        .map(|slot| slot.or_else(|| spare.pop()).expect("there is a slot for each port"))
        .collect()
}

fn frontend(
    balancer: &Balancer,
    vip: &desired::Vip,
    port: u16,
    port_slot: u8,
    network: &Network,
) -> Frontend {
    let flags = [
        (!vip.ingress, Frontend::NOT_INGRESS),
        (balancer.source_ranges.is_some(), Frontend::RESTRICTED),
        (network.addresses.contains_key(&vip.address), Frontend::HOST_ADDRESS),
        (!balancer.server_initiated.is_empty(), Frontend::SERVER_INITIATED),
    ];
    Frontend {
        address: vip.address.into(),
        port: Port::new(port),
        client_port_mask: if balancer.affinity == Affinity::Address { 0 } else { !0 },
        port_slot,
        flags: flags.into_iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum(),
        vni: balancer.vni,
        ..Frontend::zeroed()
    }
}

fn backend_entry(backend: &desired::Backend, slots: &[u8], around: &Surroundings) -> Backend {
    let mut entry = Backend {
        address: backend.address.into(),
        identity: Family::of(backend.address).identity(&backend.identity),
        path: Backend::LOCAL,
        needs_reply_record: 1,
        ..Backend::zeroed()
    };
    for (port, slot) in backend.ports.iter().zip(slots) {
        entry.ports[usize::from(*slot)] = port.map_or(Port::NONE, Port::new);
    }
    match (&backend.place, around.cluster) {
        (Place::Node(node), Some(cluster)) if *node != cluster.this_node => {
            entry.path = Backend::REMOTE;
            if let Some(address) = host::hand_off_address(cluster, node) {
                entry.node = address.into();
                entry.hop = host::hop(around.network.next_hop(address));
            }
        }
        (Place::Outside, _) if !around.network.addresses.contains_key(&backend.address) => {
            let shared =
                |port: &u16| around.shared_senders.contains(&SocketAddr::new(backend.address, *port));
            entry.path = Backend::OUTSIDE;
            entry.hop = host::hop(around.network.next_hop(backend.address));
            entry.needs_reply_record = backend.ports.iter().flatten().any(shared).into();
        }
        _ => {}
    }
    entry
}

pub(super) fn shared_senders<'a>(balancers: impl Iterator<Item = &'a Balancer>) -> BTreeSet<SocketAddr> {
    let mut claims = Vec::new();
    for balancer in balancers {
        for backend in balancer.backends.iter().filter(|backend| backend.place == Place::Outside) {
            let vips =
                balancer.vips.iter().filter(|vip| Family::of(vip.address) == Family::of(backend.address));
            for _ in vips.take(2) {
                claims.extend(
                    backend.ports.iter().flatten().map(|port| SocketAddr::new(backend.address, *port)),
                );
            }
        }
    }
    claims.sort_unstable();
    claims.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect()
}
