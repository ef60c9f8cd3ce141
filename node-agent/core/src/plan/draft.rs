//! One family of a balancer as map entries, before they have ids.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use std::net::IpAddr;

use ipnet::IpNet;

use ulb_layout::snat::SnatPool;
use ulb_layout::{Backend, BackendGroup, Frontend, FrontendFlags, HomeSet, MAX_PORTS, Port, Scheduler};

use super::kept::Kept;
use super::output::Placed;
use super::take_over::TakeOvers;
use super::{host, own_ports, pod_link, redirect};
use crate::desired::{
    self, Affinity, Algorithm, BackendState, Balancer, Cluster, Place, PortRange, ReplyPath, Roles,
};
use crate::family::Family;
use crate::image::GroupImage;
use crate::network::{Network, NextHop};
use crate::snat;

/// All that a draft depends on besides its balancer.
pub(super) struct DraftContext<'a> {
    pub network: &'a Network,
    pub cluster: Option<&'a Cluster>,
    pub node_hops: &'a host::NodeHops,
    pub roles: &'a Roles,
    /// Outside servers with a port that more than one frontend leads to.
    pub shared_senders: &'a BTreeSet<IpAddr>,
    pub take_overs: &'a TakeOvers,
}

/// The entries of one backend group. They have group id 0, and no picks yet.
pub(super) struct Draft {
    pub family: Family,
    pub algorithm: Algorithm,
    pub group: BackendGroup,
    pub frontends: Vec<Frontend>,
    /// Those that are not `kept`.
    pub backends: Vec<DraftBackend>,
    pub kept: Kept,
    /// See [`Balancer::awaits_backends`].
    pub awaits_backends: bool,
    pub source_ranges: Vec<IpNet>,
    /// See [`GroupImage::client_interval`].
    pub client_interval: Option<u64>,
    pub targets: Vec<IpNet>,
    pub homes: Option<Box<HomeSet>>,
    /// Its addresses are among `frontends`.
    pub snat: Option<SnatPool>,
}

pub(super) struct DraftBackend {
    /// The index in the balancer's `backends`.
    pub index: usize,
    pub entry: Backend,
    /// Set only if this server id names this backend.
    pub server_id: Option<u64>,
}

impl Draft {
    /// `None` if the balancer has no use for this family. It must have at most `MAX_PORTS` ports. For
    /// `earlier`, see [`Kept::new`].
    pub fn new(
        balancer: &Balancer,
        family: Family,
        (old, earlier): (&GroupImage, Option<&Placed>),
        context: &DraftContext,
    ) -> Option<Self> {
        let slots = port_slots(&balancer.ports, old);
        let of_family = |vip: &&desired::Vip| Family::of(vip.address) == family;
        let snat_addresses =
            balancer.vips.iter().filter(of_family).filter(|vip| balancer.snat.contains(&vip.address));
        let frontends: Vec<_> = (balancer.client_vips().filter(of_family))
            .flat_map(|vip| balancer.ports.iter().zip(&slots).map(move |(ports, slot)| (vip, *ports, *slot)))
            .map(|(vip, ports, slot)| (ports, frontend(balancer, vip, ports, slot, context.network)))
            .map(|(ports, frontend)| own_ports::frontend(balancer, ports, frontend))
            .filter_map(|frontend| context.take_overs.apply(balancer, frontend))
            .chain(snat_addresses.map(|vip| snat_address(balancer, vip)))
            .collect();
        // A balancer that has lost all its addresses keeps its clients for when they return.
        let keeps_backends = || {
            balancer.awaits_backends || balancer.backends.iter().any(|it| Family::of(it.address) == family)
        };
        let awaits_addresses = balancer.vips.is_empty() && !old.backends.is_empty() && keeps_backends();
        // One without ports has a group too, whose homes tell a restarted agent its role.
        if balancer.vips.iter().all(|vip| Family::of(vip.address) != family) && !awaits_addresses {
            return None;
        }
        // With no client to hash, taking turns spreads packets best.
        let algorithm =
            if balancer.affinity == Affinity::None { Algorithm::RoundRobin } else { balancer.algorithm };
        let rate = balancer.limits.new_clients_per_second;
        let of_family = |ranges: &[IpNet]| {
            ranges.iter().copied().filter(|range| Family::of(range.addr()) == family).collect()
        };
        let homes = context.roles.homes.get(&balancer.uid).zip(context.cluster);
        let kept = Kept::new(balancer, family, old, earlier);
        let backends = backends(balancer, (family, &kept.fresh), &slots, old, context);
        Some(Self {
            family,
            algorithm,
            group: BackendGroup {
                identity: family.identity(&balancer.uid),
                picks: 0,
                scheduler: match algorithm {
                    Algorithm::Maglev => Scheduler::MAGLEV,
                    // LeastAssociations gets its own once the backends have their ids.
                    Algorithm::RoundRobin | Algorithm::LeastAssociations => Scheduler::ROUND_ROBIN,
                },
                admission_interval: rate.map_or(0, |rate| 1_000_000_000_u32.div_ceil(rate.max(1))),
                connection_id: balancer.connection_id.unwrap_or_default(),
            },
            frontends,
            backends,
            kept,
            awaits_backends: balancer.awaits_backends,
            source_ranges: of_family(balancer.source_ranges.as_deref().unwrap_or_default()),
            client_interval: (balancer.limits.client_packets_per_second)
                .map(|rate| 1_000_000_000_u64.div_ceil(rate.max(1).into())),
            targets: of_family(&balancer.server_initiated),
            homes: homes.and_then(|(homes, cluster)| host::homes(homes, cluster)),
            snat: (!balancer.snat.is_empty()).then(|| snat_pool(balancer, old, context)),
        })
    }
}

fn snat_pool(
    balancer: &Balancer,
    old: &GroupImage,
    DraftContext { roles, cluster, .. }: &DraftContext,
) -> SnatPool {
    let Some((homes, cluster)) = roles.homes.get(&balancer.uid).zip(*cluster) else {
        return snat::pool(None);
    };
    match (roles.port_shares.get(&balancer.uid), &old.snat) {
        // The election leaves a balancer whose config is missing as it is.
        (None, Some(old)) => **old,
        (share, _) => snat::pool(Some((share.unwrap_or(&Default::default()), homes, cluster))),
    }
}

fn snat_address(balancer: &Balancer, vip: &desired::Vip) -> Frontend {
    Frontend {
        address: vip.address.into(),
        port: Port::new(PortRange::SNAT.first),
        more_ports: PortRange::SNAT.last - PortRange::SNAT.first,
        client_port_mask: !0,
        flags: host::flags([(true, FrontendFlags::SNAT_ADDRESS), (!vip.ingress, FrontendFlags::NOT_INGRESS)]),
        vni: balancer.vni,
        ..Frontend::default()
    }
}

fn backends(
    balancer: &Balancer,
    (family, indexes): (Family, &[usize]),
    slots: &[u8],
    old: &GroupImage,
    context: &DraftContext,
) -> Vec<DraftBackend> {
    let mut seen = HashSet::with_capacity(indexes.len());
    let backends = indexes.iter().map(|&index| (index, &balancer.backends[index]));
    let backends = backends.filter(|(_, backend)| seen.insert(&backend.identity));

    let named = balancer.server_ids(family);
    let draft = |(index, backend): (usize, &desired::Backend)| {
        let server_id = backend.server_id.filter(|id| named.get(id) == Some(&index));
        let entry = backend_entry(balancer, backend, slots, old, context);
        let entry = own_ports::with_blocks(entry, balancer, slots, server_id);
        DraftBackend { index, entry, server_id }
    };
    backends.map(draft).collect()
}

/// Frontends and backends change one after another, so a port keeps its slot, and a new port takes
/// one that no frontend still reads.
fn port_slots(ports: &[PortRange], old: &GroupImage) -> Vec<u8> {
    let held: BTreeMap<u16, u8> =
        old.vip_frontends().map(|(_, old)| (old.port.number(), old.port_slot)).collect();
    let mut taken = BTreeSet::new();
    // After a half-written plan, two ports may hold one slot.
    let kept: Vec<_> = ports
        .iter()
        .map(|ports| held.get(&ports.first).copied().filter(|slot| taken.insert(*slot)))
        .collect();
    let mut spare: Vec<u8> = (0..MAX_PORTS as u8).rev().filter(|slot| !taken.contains(slot)).collect();
    spare.sort_by_key(|slot| !held.values().any(|held| held == slot));
    kept.into_iter()
        .map(|slot| slot.or_else(|| spare.pop()).expect("there is a slot for each port"))
        .collect()
}

fn frontend(
    balancer: &Balancer,
    vip: &desired::Vip,
    ports: PortRange,
    port_slot: u8,
    network: &Network,
) -> Frontend {
    Frontend {
        address: vip.address.into(),
        port: Port::new(ports.first),
        more_ports: ports.last - ports.first,
        group: 0,
        client_port_mask: if balancer.affinity == Affinity::Address { 0 } else { !0 },
        port_slot,
        flags: host::flags([
            (!vip.ingress, FrontendFlags::NOT_INGRESS),
            (balancer.source_ranges.is_some(), FrontendFlags::RESTRICTED),
            (balancer.limits.client_packets_per_second.is_some(), FrontendFlags::CLIENT_RATE),
            (network.addresses.contains_key(&vip.address), FrontendFlags::HOST_ADDRESS),
            (!balancer.server_initiated.is_empty(), FrontendFlags::SERVER_INITIATED),
            (balancer.affinity == Affinity::None, FrontendFlags::PER_PACKET),
            (balancer.reads_server_ids(), FrontendFlags::CONNECTION_ID),
            (balancer.learns_ids(), FrontendFlags::LEARNS_IDS),
            (balancer.reply_path == ReplyPath::ViaIngress, FrontendFlags::VIA_INGRESS),
            (balancer.proxy_protocol, FrontendFlags::PROXY_PROTOCOL),
            (!balancer.snat.is_empty(), FrontendFlags::SNAT),
        ]),
        vni: balancer.vni,
        period_shift: balancer.period_shift(),
    }
}

fn backend_entry(
    balancer: &Balancer,
    backend: &desired::Backend,
    slots: &[u8],
    old: &GroupImage,
    context: &DraftContext,
) -> Backend {
    let mut entry = locate(balancer, backend, context);
    entry.identity = balancer.backend_digest(Family::of(backend.address), &backend.identity);
    if balancer.redirects {
        entry = redirect::apply(entry, backend.pod(), old, context.network);
    }
    for (port, slot) in backend.ports.iter().zip(slots) {
        entry.ports[usize::from(*slot)] = port.map_or(Port::NONE, Port::new);
    }
    if backend.state == BackendState::Absent { entry.as_absent() } else { entry }
}

/// The part of a backend's entry that says how this host reaches it.
fn locate(balancer: &Balancer, backend: &desired::Backend, context: &DraftContext) -> Backend {
    let (network, address) = (context.network, backend.address.into());
    let hop_to = |to| host::hop(NextHop::choose(network.next_hops(to), backend.address), network);
    match (&backend.place, context.cluster) {
        _ if backend.is_held() => Backend::absent(),
        (Place::Node(node), Some(cluster)) if *node != cluster.this_node => {
            Backend::remote(address, context.node_hops.toward(node, backend.address))
        }
        _ if network.addresses.contains_key(&backend.address) => Backend::local(address, None),
        (Place::Node(_), _) => Backend::local(address, pod_link::of(backend.address, network)),
        (Place::Outside, _) => {
            let may_lack_association = balancer.affinity == Affinity::None || balancer.reads_server_ids();
            let needs_reply_record =
                may_lack_association || context.shared_senders.contains(&backend.address);
            Backend::outside(address, hop_to(backend.address), needs_reply_record)
        }
    }
}

pub(super) fn shared_senders<'a>(balancers: impl Iterator<Item = &'a Balancer>) -> BTreeSet<IpAddr> {
    let mut claims = Vec::new();
    for balancer in balancers {
        for backend in balancer.backends.iter().filter(|backend| backend.place == Place::Outside) {
            let vips =
                balancer.client_vips().filter(|vip| Family::of(vip.address) == Family::of(backend.address));
            let ports = balancer.ports.iter().zip(&backend.ports).filter_map(|(range, own)| {
                own.map(|own| (backend.address, if range.is_single() { own.into() } else { *range }))
            });
            claims.extend(vips.take(2).flat_map(|_| ports.clone()));
        }
    }
    claims.sort_unstable();
    let overlapping =
        claims.array_windows().filter(|[(a, earlier), (b, later)]| a == b && later.first <= earlier.last);
    overlapping.map(|[(address, _), _]| *address).collect()
}
