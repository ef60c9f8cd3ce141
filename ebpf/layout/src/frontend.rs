//! A frontend: one VIP and port, or range of ports, of a backend group.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::table::Key;
use crate::{Address, Endpoint, FrontendId, GroupId, Port};

/// An entry of zeroes is free.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    pub address: Address,
    pub port: Port,
    pub group: GroupId,
    /// Applied to a client's port in its association's key: 0 ties all of an address's ports together.
    /// Under [`FrontendFlags::OWN_PORTS`], which has no associations, it holds [`Self::ports_per_backend`] instead.
    pub client_port_mask: u16,
    pub flags: FrontendFlags,
    pub vni: u32,
    /// How many ports follow `port` in its range. DNAT leaves the port of a range unchanged.
    pub more_ports: u16,
    /// The index of this frontend's port in [`crate::Backend::ports`].
    pub port_slot: u8,
    /// See [`Key::end_of_period`].
    pub period_shift: u8,
}

const _: () = assert!(size_of::<Frontend>() == 32);

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FrontendFlags(u16);

bitflags! {
    impl FrontendFlags: u16 {
        /// This host only delivers hand-offs: clients' own packets pass untouched.
        const NOT_INGRESS = 1;
        /// Clients must be in the group's source ranges.
        const RESTRICTED = 1 << 1;
        /// The VIP is the host's own address, so answers to the host's own flows arrive here too.
        const HOST_ADDRESS = 1 << 2;
        /// A backend may make an association with a client in the group's [`crate::Prefix::targets_scope`].
        const SERVER_INITIATED = 1 << 3;
        /// Each packet gets its own pick, and no association is kept.
        const PER_PACKET = 1 << 4;
        /// The group has a connection id format.
        const CONNECTION_ID = 1 << 5;
        /// Pods' replies leave from the node where the VIP's packets arrive, and not by DSR.
        const VIA_INGRESS = 1 << 6;
        /// The frontend serves another balancer's address in its stead, and has that balancer's VNI. Only the agent
        /// reads this.
        const TAKEN_OVER = 1 << 7;
        /// Each datagram to a backend starts with a [`crate::proxy_protocol`] header.
        const PROXY_PROTOCOL = 1 << 8;
        /// Outside servers see each client as a port of one of the group's SNAT addresses.
        const SNAT = 1 << 9;
        /// The frontend is no VIP but such an address, with all its [`crate::snat::PORTS`]. Its packets are replies.
        const SNAT_ADDRESS = 1 << 10;
        /// The group has a [`crate::client_rate`].
        const CLIENT_RATE = 1 << 11;
        /// The group's connection ids name no server, and are learned from its clients' packets.
        const LEARNS_IDS = 1 << 12;
        /// The range is in blocks, and each belongs to the backend that has its number as the server id.
        const OWN_PORTS = 1 << 14;
        /// With [`Self::OWN_PORTS`]: the ingress node notes every peer that writes to a port. That tells a peer from an
        /// answer to the host's own flow, from an outside server, and from a source that poses as another of
        /// the group's VIPs. It also lets an outside server answer.
        const RECORDS_PEERS = 1 << 15;
    }
}

impl Frontend {
    /// Whether any of `flags` is set.
    #[inline(always)]
    pub const fn has(&self, flags: FrontendFlags) -> bool {
        self.flags.intersects(flags)
    }

    #[inline(always)]
    pub const fn is_range(&self) -> bool {
        self.more_ports != 0
    }

    #[inline(always)]
    pub const fn covers(&self, port: Port) -> bool {
        port.number().wrapping_sub(self.port.number()) <= self.more_ports
    }

    /// Makes it a range with [`FrontendFlags::OWN_PORTS`].
    #[must_use]
    pub const fn with_ports_per_backend(self, ports: u16) -> Self {
        Self { client_port_mask: ports, flags: self.flags.union(FrontendFlags::OWN_PORTS), ..self }
    }

    /// The size of a block, under [`FrontendFlags::OWN_PORTS`].
    #[inline(always)]
    pub const fn ports_per_backend(&self) -> u16 {
        self.client_port_mask
    }

    /// The number of the block that has this port of the range, which is its owner's server id.
    #[inline(always)]
    pub const fn block_of(&self, port: Port) -> Option<u16> {
        port.number().wrapping_sub(self.port.number()).checked_div(self.ports_per_backend())
    }

    /// The source port that reverse NAT gives a packet from a backend's `port`.
    #[inline(always)]
    pub const fn port_for(&self, port: Port) -> Port {
        if self.is_range() { port } else { self.port }
    }

    #[inline(always)]
    pub const fn association_key<const W: usize>(&self, client: Address, port: Port) -> Key<W> {
        Key::association(self.group, client, self.client_port(port))
    }

    /// A client's port as its association has it: 0 where affinity is by address.
    #[inline(always)]
    pub const fn client_port(&self, port: Port) -> Port {
        Port(port.0 & self.client_port_mask)
    }
}

/// The key in `OWN_FLOWS`: a flow that the host itself opened from a frontend's address and port. The
/// value is the tick of its last packet out.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct OwnFlow {
    pub remote: Address,
    pub remote_port: Port,
    pub own_port: Port,
    pub frontend: FrontendId,
    pub reserved: u16,
}

impl OwnFlow {
    /// In ticks. Longer than conntrack keeps a UDP flow by default.
    pub const LIFETIME: u32 = 180;

    #[inline(always)]
    pub const fn new(frontend: FrontendId, own_port: Port, remote: &Endpoint) -> Self {
        Self { remote: remote.address, remote_port: remote.port(), own_port, frontend, reserved: 0 }
    }

    /// Whether answers are still expected in a flow whose last packet left at this tick.
    #[inline(always)]
    pub const fn is_open(sent_at: u32, now: u32) -> bool {
        now.wrapping_sub(sent_at) <= Self::LIFETIME
    }
}
