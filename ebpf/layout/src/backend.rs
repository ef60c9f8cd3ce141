//! A backend: a pod or an outside server, and how this host reaches it.

use bytemuck::{Pod, TransparentWrapper, Zeroable};

use crate::{Address, BackendId, Frontend, FrontendFlags, FrontendId, GroupId, Hop, Mac, MacPair, Port};

/// The most ports that a balancer has.
pub const MAX_PORTS: usize = 64;

/// Where a backend runs, and how this host reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location<'a> {
    /// A server outside the cluster, behind this next hop.
    Outside(&'a Hop),
    /// On this host. It has no link if its address is the host's own, or if it is a pod with no route yet.
    Local(Option<&'a PodLink>),
    /// A pod on the node with this address, behind this next hop.
    Remote { node: &'a Address, next_hop: &'a Hop },
    /// Gone for now. Its clients keep their associations, and their packets are dropped.
    Absent,
}

// How an entry stores its location.
const OUTSIDE: u8 = 1;
const LOCAL: u8 = 2;
const REMOTE: u8 = 3;
const ABSENT: u8 = 4;
/// Absent for its clients' packets, and local for its replies.
const ABSENT_LOCAL: u8 = 5;

/// An entry of zeroes is free.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Backend {
    pub address: Address,
    /// A [`PodLink`] for a local backend.
    hop: Hop,
    pub group: GroupId,
    location: u8,
    needs_reply_record: u8,
    /// A digest of what its clients are tied to, the same on every node.
    pub identity: u64,
    /// A [`PodVeth`] for a local backend.
    node: Address,
    /// By [`Frontend::port_slot`]. Read them by [`Self::port_for`]. For a range in blocks, the first port of its own.
    pub ports: [Port; MAX_PORTS],
}

// All that the common path reads lies in the first cache line.
const _: () = assert!(size_of::<Backend>() == 192 && core::mem::offset_of!(Backend, ports) == 64);

impl Backend {
    pub fn outside(address: Address, next_hop: Hop, needs_reply_record: bool) -> Self {
        Self { needs_reply_record: needs_reply_record.into(), ..Self::at(OUTSIDE, address, next_hop) }
    }

    /// `link` is `None` for one of the host's own addresses, and for a pod that has no route yet.
    pub fn local(address: Address, link: Option<PodLink>) -> Self {
        Self::at(LOCAL, address, link.map_or(Hop::NO_ROUTE, |link| link.0))
    }

    /// `node` is the backend node's address and the next hop to it, if the two nodes share a family.
    pub fn remote(address: Address, node: Option<(Address, Hop)>) -> Self {
        let (node, next_hop) = node.unwrap_or((Address::default(), Hop::NO_ROUTE));
        Self { node, ..Self::at(REMOTE, address, next_hop) }
    }

    pub fn absent() -> Self {
        Self { location: ABSENT, ..Self::zeroed() }
    }

    /// Takes no more packets. A local backend may still run, so it keeps what its replies need.
    #[must_use]
    pub fn as_absent(&self) -> Self {
        match self.location {
            LOCAL | ABSENT_LOCAL => Self { location: ABSENT_LOCAL, ..*self },
            _ => Self { identity: self.identity, group: self.group, ..Self::absent() },
        }
    }

    fn at(location: u8, address: Address, hop: Hop) -> Self {
        Self { address, hop, location, needs_reply_record: 1, ..Self::zeroed() }
    }

    #[inline(always)]
    pub fn location(&self) -> Location<'_> {
        match self.location {
            OUTSIDE => Location::Outside(&self.hop),
            LOCAL => Location::Local(self.pod_link()),
            REMOTE => Location::Remote { node: &self.node, next_hop: &self.hop },
            _ => Location::Absent,
        }
    }

    /// Where its replies come from. See [`Self::as_absent`].
    #[inline(always)]
    pub fn reply_location(&self) -> Location<'_> {
        if self.location == ABSENT_LOCAL { Location::Local(self.pod_link()) } else { self.location() }
    }

    #[inline(always)]
    fn pod_link(&self) -> Option<&PodLink> {
        self.hop.has_route().then(|| PodLink::wrap_ref(&self.hop))
    }

    /// Has packets of up to `mtu` bytes redirected into a local pod that has a link.
    #[must_use]
    pub fn with_redirect(mut self, veth: PodVeth, mtu: u16) -> Self {
        if let Location::Local(Some(_)) = self.location() {
            (self.node, self.hop.resolved_mtu) = (bytemuck::cast(veth), mtu);
        }
        self
    }

    /// Has a local pod reached by the link and the veth of its `earlier` entry.
    #[must_use]
    pub fn reached_as(self, earlier: &Self) -> Self {
        Self { hop: earlier.hop, node: earlier.node, ..self }
    }

    /// The veth and the MTU of a local pod whose packets skip the kernel's stack, even if it is absent.
    #[inline(always)]
    pub fn redirect(&self) -> Option<(&PodVeth, u16)> {
        (self.hop.resolved_mtu != 0 && matches!(self.location, LOCAL | ABSENT_LOCAL))
            .then(|| (bytemuck::cast_ref(&self.node), self.hop.resolved_mtu))
    }

    /// Whether an IP packet of this length is too long to be redirected into this local pod.
    #[inline(always)]
    pub const fn is_too_big_to_redirect(&self, length: u32) -> bool {
        self.hop.is_resolved() && !self.hop.is_ready_for(length)
    }

    #[inline(always)]
    pub fn is_absent(&self) -> bool {
        matches!(self.location(), Location::Absent)
    }

    #[inline(always)]
    pub fn is_local(&self) -> bool {
        matches!(self.location(), Location::Local(_))
    }

    /// Whether a reply's source port alone does not tell which VIP and port the client used. That is so
    /// for every pod.
    #[inline(always)]
    pub const fn needs_reply_record(&self) -> bool {
        self.needs_reply_record != 0
    }

    /// The destination port that DNAT gives a packet to `port` of the frontend. `None` if this backend
    /// does not serve the frontend.
    #[inline(always)]
    pub const fn port_for(&self, frontend: &Frontend, port: Port) -> Option<Port> {
        match self.ports[frontend.port_slot as usize % MAX_PORTS] {
            Port::NONE => None,
            own if !frontend.is_range() => Some(own),
            first
                if frontend.has(FrontendFlags::OWN_PORTS)
                    && port.number().wrapping_sub(first.number()) >= frontend.ports_per_backend() =>
            {
                None
            }
            _ => Some(port),
        }
    }

    /// Whether the port is in its block. The frontend must have [`FrontendFlags::OWN_PORTS`].
    #[inline(always)]
    pub fn owns(&self, frontend: &Frontend, port: Port) -> bool {
        let first = self.ports[frontend.port_slot as usize % MAX_PORTS];
        first != Port::NONE && port.number().wrapping_sub(first.number()) < frontend.ports_per_backend()
    }

    /// Whether it has any port for the frontend.
    #[inline(always)]
    pub fn serves(&self, frontend: &Frontend) -> bool {
        self.ports[frontend.port_slot as usize % MAX_PORTS] != Port::NONE
    }

    /// The first of the ports from which it answers for the frontend, and how many follow.
    pub fn ports_for(&self, frontend: &Frontend) -> Option<(Port, u16)> {
        if !frontend.has(FrontendFlags::OWN_PORTS) {
            return Some((self.port_for(frontend, frontend.port)?, frontend.more_ports));
        }
        let first = self.ports[frontend.port_slot as usize % MAX_PORTS];
        Some((self.port_for(frontend, first)?, frontend.ports_per_backend() - 1))
    }

    /// Whether this is a port from which it answers for the frontend.
    #[inline(always)]
    pub fn answers_from(&self, frontend: &Frontend, port: Port) -> bool {
        self.port_for(frontend, port) == Some(port) && (!frontend.is_range() || frontend.covers(port))
    }
}

/// The host's end of a pod's veth, for `delivery: Redirect`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PodVeth {
    /// The pod's MAC address, and then the host's.
    pub macs: MacPair,
    /// It counts only while `POD_VETHS` has it under the backend's id.
    pub ifindex: u32,
}

impl PodVeth {
    /// The length of `POD_VETHS`.
    pub const MOST: u32 = 1 << 13;

    pub fn new(ifindex: u32, own: Mac, pods: Mac) -> Self {
        Self { macs: bytemuck::cast([pods, own]), ifindex }
    }

    pub fn pods_mac(&self) -> Mac {
        bytemuck::cast::<_, [Mac; 2]>(self.macs)[0]
    }
}

/// The host's interfaces toward a local pod. They are stored in place of a next hop.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TransparentWrapper)]
pub struct PodLink(Hop);

impl PodLink {
    /// Stored in place of the MTU, which delivery through the kernel has no use for.
    const BRIDGE: u16 = 1;
    const SHARED: u16 = 2;

    pub fn direct(ifindex: u32, own: Mac) -> Self {
        Self(Hop::unresolved(ifindex, 0, own))
    }

    pub fn bridge(ifindex: u32, own: Mac) -> Self {
        Self(Hop::unresolved(ifindex, Self::BRIDGE, own))
    }

    /// For a pod that has no veth, and whose packets may leave the host without coming in by this interface.
    pub fn shared(ifindex: u32, own: Mac) -> Self {
        Self(Hop::unresolved(ifindex, Self::SHARED, own))
    }

    /// Whether the pod's hook is sure to have seen its packet, which came in by `ifindex`.
    #[inline(always)]
    pub const fn has_seen(&self, ifindex: u32) -> bool {
        self.0.mtu != Self::SHARED || self.0.ifindex == ifindex
    }

    /// For a pod that is routed through another device than its veth. `own` is the veth's MAC address.
    pub fn split(routed_by: u32, veth: u32, own: Mac) -> Self {
        let mut link = Self::direct(routed_by, own);
        // In place of the neighbour's MAC address.
        link.0.macs[0] = veth;
        link
    }

    /// The interface through which the kernel routes to the pod.
    #[inline(always)]
    pub const fn ifindex(&self) -> u32 {
        self.0.ifindex
    }

    /// The interface by which the pod's packets enter the host.
    #[inline(always)]
    pub const fn inward_ifindex(&self) -> u32 {
        if self.0.macs[0] == 0 { self.0.ifindex } else { self.0.macs[0] }
    }

    /// That interface's MAC address, in the low six bytes.
    #[inline(always)]
    pub const fn own_mac(&self) -> u64 {
        self.0.own_mac()
    }

    /// Whether a packet that came in by `ifindex` can be from the pod. On a bridge, any port can be the pod's.
    #[inline(always)]
    pub const fn may_receive_from(&self, ifindex: u32) -> bool {
        self.0.ifindex == ifindex || self.0.macs[0] == ifindex && ifindex != 0 || self.0.mtu == Self::BRIDGE
    }
}

/// The value in `SENDERS`, under the address and port of a local or outside backend. The entry under its
/// address and port 0 is all zeroes, and serves fragments that show no port. A backend that has one of the
/// host's addresses is listed under the others too.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Sender {
    pub backend: BackendId,
    /// The frontend that its packets leave from, unless a reply record or an association names another.
    pub frontend: FrontendId,
}
