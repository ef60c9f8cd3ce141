//! A balancer and its backends.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use std::time::Duration;

use ipnet::IpNet;
use ulb_layout::connection_id::IdFormat;

use super::backend_list::BackendList;
use super::own_ports::PortBlocks;
use super::routing::Routing;
use super::split::{ServiceSet, Split};
use crate::family::Family;
use crate::presence::PodHash;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancer {
    /// Associations belong to the UID: they last as long as it does, across restarts too.
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// The agent reports this revision once the balancer is programmed.
    pub revision: String,
    /// Names the balancer in hand-offs. Unused on a single host.
    pub vni: u32,
    /// The addresses that it takes packets for, and announces. That includes those in `snat`.
    pub vips: Vec<Vip>,
    /// The addresses from which outside servers see the clients. Empty if they see the clients' own.
    pub snat: BTreeSet<IpAddr>,
    /// Without any, the VIPs are only announced.
    pub ports: Vec<PortRange>,
    /// Those of `ports` of which each backend has a block to itself.
    pub own_ports: Vec<PortBlocks>,
    /// The UID of a balancer that may list the same addresses and ports. This one then serves them, and clients keep
    /// their backends when a port passes between the two.
    pub takes_over: Option<String>,
    /// The nodes that take clients' packets. `None` is every node.
    pub ingress_nodes: Option<BTreeSet<String>>,
    /// The nodes whose own addresses are the VIPs. Empty unless the VIPs come from nodes.
    pub vip_owners: BTreeSet<String>,
    /// Whether a node answers ARP and NDP for the VIPs that are no node's own.
    pub announce: bool,
    /// Whether it does so even if another host answers for one.
    pub force_announce: bool,
    /// Never set together with `announce`.
    pub routing: Option<Routing>,
    /// The nodes that the balancer's BGP peers select. `None` if any node may draw its packets.
    pub bgp_nodes: Option<BTreeSet<String>>,
    /// Whether kube-proxy has endpoints for other protocols on the VIPs. Known only under `routing`.
    pub has_other_backends: bool,
    pub algorithm: Algorithm,
    pub affinity: Affinity,
    /// The generation that last changed `affinity`. 0 if none did, and on a single host.
    pub affinity_generation: u64,
    /// `None` admits everyone.
    pub source_ranges: Option<Vec<IpNet>>,
    /// The clients to which a backend may speak first.
    pub server_initiated: Vec<IpNet>,
    /// How long a silent client keeps its association. `None` is until the room is needed.
    pub idle_timeout: Option<Duration>,
    /// How many clients a second may be moved, unasked, to level the backends.
    pub rebalance_rate: Option<u32>,
    pub limits: Limits,
    pub reply_path: ReplyPath,
    /// Whether packets enter a pod that has a veth past the kernel's stack.
    pub redirects: bool,
    /// Whether each datagram to a backend starts with a PROXY header.
    pub proxy_protocol: bool,
    pub connection_id: Option<IdFormat>,
    pub health_check: Option<HealthCheck>,
    pub health: HealthSettings,
    /// Both families. Round robin follows this order.
    pub backends: BackendList,
    /// `None` unless the backends are those of a list of weighted Services.
    pub split: Option<Split>,
    /// Whether backends that an earlier agent left in the maps may yet return. They keep their clients
    /// meanwhile, as absent ones.
    pub awaits_backends: bool,
}

impl Balancer {
    pub fn learns_ids(&self) -> bool {
        self.connection_id.is_some_and(IdFormat::is_learned)
    }

    /// Whether its connection ids hold server ids.
    pub fn reads_server_ids(&self) -> bool {
        self.connection_id.is_some() && !self.learns_ids()
    }

    /// The part of a [`Self::backend_digest`] that outlasts a change of affinity.
    pub const LASTING_DIGEST_BITS: u64 = (1 << 40) - 1;

    /// The addresses that clients send to.
    pub fn client_vips(&self) -> impl Iterator<Item = &Vip> + Clone {
        self.vips.iter().filter(|vip| !self.snat.contains(&vip.address))
    }

    /// Each address with each range of ports that the balancer takes on it.
    pub fn claims(&self) -> impl Iterator<Item = (IpAddr, PortRange)> {
        let served = self.client_vips().flat_map(|vip| self.ports.iter().map(|ports| (vip.address, *ports)));
        served.chain(self.snat.iter().map(|address| (*address, PortRange::SNAT)))
    }

    /// The addresses that are announced without a probe.
    pub fn forced_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.vips.iter().filter(|_| self.force_announce).map(|vip| vip.address)
    }

    /// Whether the two balancers have an address and port in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: PortRange, b: PortRange| a.first <= b.last && b.first <= a.last;
        self.vips.iter().any(|vip| other.vips.iter().any(|theirs| theirs.address == vip.address))
            && self
                .claims()
                .any(|(address, ports)| other.claims().any(|it| it.0 == address && meet(ports, it.1)))
    }

    /// What associations name the backend with this [`Backend::identity`] by. A change of affinity renames
    /// every backend, so no earlier association fits again, whichever node has kept it. Hand-offs carry only
    /// the low 40 bits, and those stay.
    pub fn backend_digest(&self, family: Family, identity: &str) -> u64 {
        family.identity(identity) ^ self.affinity_generation << 40
    }

    /// Whether the weights, its own and its Services', let a backend have new clients.
    pub fn gives_weight_to(&self, backend: &Backend) -> bool {
        backend.weight > 0
            && self.split.as_ref().is_none_or(|split| split.weighted().intersects(backend.services))
    }

    /// Whether packets to a VIP of this family have anywhere to go, or will once `holdFor` has found a successor.
    pub fn has_backend(&self, family: Family) -> bool {
        let counts = |backend: &Backend| backend.state != BackendState::Absent || backend.is_held();
        self.has_other_backends
            || self.backends.iter().any(|it| Family::of(it.address) == family && counts(it))
    }

    /// Whether this node picks backends for clients' packets although it is no candidate.
    pub fn picks_without_home(&self) -> bool {
        self.affinity == Affinity::None && !self.announce && self.vips.iter().any(|vip| vip.ingress)
    }

    /// See [`ulb_layout::table::Key::end_of_period`]. A copy's age is off by at most a period: a
    /// minute, or a quarter of the idle timeout.
    pub fn period_shift(&self) -> u8 {
        let quarter = self.idle_timeout.map_or(u64::MAX, |timeout| timeout.as_secs() / 4);
        quarter.clamp(1, 64).ilog2() as u8
    }
}

/// Includes both ends. A range of several keeps the port number on the way to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub const SNAT: Self = Self { first: ulb_layout::snat::PORTS.first, last: u16::MAX };

    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }

    pub fn is_single(self) -> bool {
        self.first == self.last
    }
}

impl From<u16> for PortRange {
    fn from(port: u16) -> Self {
        Self { first: port, last: port }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_single() { write!(f, "{}", self.first) } else { write!(f, "{}-{}", self.first, self.last) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub probe: Probe,
    /// With `None`, each backend is probed on its target port for the balancer's first port.
    pub port: Option<u16>,
    pub interval: Duration,
    /// At most `interval`.
    pub timeout: Duration,
    pub failure_threshold: u8,
    /// Whether each probe starts with a PROXY header.
    pub proxy_protocol: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    CoapPing,
    Dns,
    Stun,
    /// The answer must contain `expect`, which may be empty.
    Custom {
        send: Vec<u8>,
        expect: Vec<u8>,
    },
}

/// What the source says about a balancer's health checks, besides how to probe.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthSettings {
    /// Whether this host is the one that probes the outside servers.
    pub probes_servers: bool,
    /// How much longer than usual a failing backend keeps its clients.
    pub hold_for: Duration,
    /// The backends that the operator has declared failing. Empty on a single host.
    pub declared_failing: BTreeSet<IpAddr>,
}

/// Limits apply on each node, and to each address family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub associations: Option<u32>,
    pub new_clients_per_second: Option<u32>,
    /// For each IPv4 address, and each /64.
    pub client_packets_per_second: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReplyPath {
    #[default]
    Direct,
    ViaIngress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vip {
    pub address: IpAddr,
    /// Whether this host takes clients' packets for it. If not, it only delivers hand-offs.
    pub ingress: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Algorithm {
    #[default]
    Maglev,
    RoundRobin,
    LeastAssociations,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
pub enum Affinity {
    #[default]
    #[strum(serialize = "AddressAndPort")]
    AddressAndPort,
    #[strum(serialize = "Address")]
    Address,
    /// Each packet gets its own pick.
    #[strum(serialize = "None")]
    None,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// What its clients are tied to: a pod's UID, its server id under `holdFor`, or an outside
    /// server's address.
    pub identity: String,
    /// For people: the pod's name, or the address.
    pub name: String,
    pub address: IpAddr,
    pub place: Place,
    pub state: BackendState,
    /// Its port for each of the balancer's `ports`, in that order. `None` where it has none.
    /// For a range, any number will do.
    pub ports: Vec<Option<u16>>,
    /// Its share of new clients, against the weights of the others in its Service. With 0 it gets none.
    pub weight: u16,
    /// The Services that list it. They matter only under a [`Balancer::split`].
    pub services: ServiceSet,
    /// The backend's number in connection ids, and that of its block of ports. If backends share one, the one in the best state gets it.
    pub server_id: Option<u64>,
    /// The pod, if `identity` is its server id.
    pub holder: Option<PodHash>,
}

impl Backend {
    /// Tells a pod from its successor, even under `holdFor`.
    pub fn pod(&self) -> PodHash {
        self.holder.unwrap_or_else(|| PodHash::of(&self.identity, self.address))
    }

    /// Whether it stands for a pod that has gone, under `holdFor`.
    pub fn is_held(&self) -> bool {
        self.state == BackendState::Absent && self.ports.iter().all(Option::is_none)
    }

    /// Only serving backends are probed. The others get no new clients anyway, and their address may
    /// have been reused.
    pub fn is_serving(&self) -> bool {
        matches!(self.state, BackendState::Ready | BackendState::Draining)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Outside,
    /// A pod on the named node.
    Node(String),
}

/// A backend in any state keeps its clients. The source leaves out one that should lose them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum BackendState {
    /// Takes new clients.
    #[strum(serialize = "ready")]
    Ready,
    /// Serving, but unready or terminating: takes new clients only if none is `Ready`.
    #[strum(serialize = "draining")]
    Draining,
    /// Not serving, or in no EndpointSlice, for a short while yet: takes no new clients.
    #[strum(serialize = "lingering")]
    Lingering,
    /// Awaited under `holdFor`, or unlisted while there is no other. Its clients' packets are dropped, since its address may
    /// be another's by now.
    #[strum(serialize = "absent")]
    Absent,
}
