//! How packets leave the host, as the agent has worked out from the kernel's routes and neighbours.

use bytemuck::{Pod, Zeroable};

pub type Mac = [u8; 6];

/// The first twelve bytes of an Ethernet frame: the destination's address, then the source's. They are
/// kept in words, because the BPF stack takes only aligned access.
pub type MacPair = [u32; 3];

/// A next hop. It is the value in `ROUTES` and `OCTET_ROUTES`, and a part of [`crate::Backend`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Hop {
    pub(crate) macs: MacPair,
    /// 0 if there is no route.
    pub(crate) ifindex: u32,
    pub(crate) mtu: u16,
    /// The MTU again, or 0 while the neighbour is unresolved, so that XDP tests both by one comparison.
    pub(crate) resolved_mtu: u16,
}

impl Hop {
    pub const NO_ROUTE: Self = Self { macs: [0; 3], ifindex: 0, mtu: 0, resolved_mtu: 0 };

    pub fn resolved(ifindex: u32, mtu: u16, own: Mac, neighbour: Mac) -> Self {
        Self { macs: bytemuck::cast([neighbour, own]), ifindex, mtu, resolved_mtu: mtu }
    }

    /// A route whose neighbour's MAC address is not known yet.
    pub fn unresolved(ifindex: u32, mtu: u16, own: Mac) -> Self {
        Self { resolved_mtu: 0, ..Self::resolved(ifindex, mtu, own, Mac::default()) }
    }

    #[inline(always)]
    pub const fn has_route(&self) -> bool {
        self.ifindex != 0
    }

    #[inline(always)]
    pub const fn is_resolved(&self) -> bool {
        self.resolved_mtu != 0
    }

    /// Whether an IP packet of this length can be sent without the kernel's help.
    #[inline(always)]
    pub const fn is_ready_for(&self, length: u32) -> bool {
        length <= self.resolved_mtu as u32
    }

    #[inline(always)]
    pub const fn ifindex(&self) -> u32 {
        self.ifindex
    }

    #[inline(always)]
    pub const fn mtu(&self) -> u16 {
        self.mtu
    }

    /// This host's MAC address on the interface, in the low six bytes.
    #[inline(always)]
    pub const fn own_mac(&self) -> u64 {
        (self.macs[1] >> 16) as u64 | (self.macs[2] as u64) << 16
    }

    /// The neighbour's half is right only once the hop is resolved.
    #[inline(always)]
    pub const fn macs(&self) -> &MacPair {
        &self.macs
    }
}

/// The value in `NODES`, under each address of each node: the route to that address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct NodeRoute {
    pub ifindex: u32,
    pub mtu: u32,
}

impl NodeRoute {
    /// For a node that no route leads to.
    pub const NONE: Self = Self { ifindex: 0, mtu: 0 };

    /// For an address that this host has on that interface, which is stored in place of the MTU.
    pub const fn own(interface: u32) -> Self {
        Self { ifindex: 0, mtu: interface }
    }

    /// The interface that has the address, if it is this host's.
    #[inline(always)]
    pub const fn own_interface(&self) -> Option<u32> {
        if self.ifindex == 0 && self.mtu != 0 { Some(self.mtu) } else { None }
    }

    #[inline(always)]
    pub const fn exists(&self) -> bool {
        self.ifindex != 0
    }
}
