//! SNAT: the address and port from which a server sees a client.
//!
//! A mapping counts only while the client's association names its server, so whatever ends the association ends the
//! mapping too. A port's [`Holder`] is written before the mapping and removed after it, which keeps the port unique.

pub mod cache;

use bytemuck::{Pod, Zeroable};

use crate::table::Key;
use crate::{Address, Endpoint, FrontendId, GroupId, MAX_HOMES, Port};

pub const MAX_ADDRESSES: usize = 128;
/// The ports of each SNAT address. Some servers distrust those below.
pub const PORTS: PortSpan = PortSpan { first: 1024, count: u16::MAX - 1023 };

/// The key in `SNAT_MAPPINGS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct MappingKey {
    /// The key of the client's association.
    pub client: Key<3>,
    pub server: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Mapping {
    pub address: Address,
    pub port: Port,
    /// The frontend that stands for `address`. Once that is gone, the mapping is void.
    pub frontend: FrontendId,
    /// The tick at which a home made it, or 0 if it was imported.
    pub made_at: u32,
}

impl Mapping {
    #[inline(always)]
    pub const fn mapped(&self) -> Endpoint {
        Endpoint::new(self.address, self.port)
    }
}

/// The key in `SNAT_HOLDERS`. Each server has all the ports to itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct PortKey {
    pub server: Address,
    pub mapped: Endpoint,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Holder {
    /// The key of the client's association.
    pub client: Key<3>,
    /// As in the mapping.
    pub made_at: u32,
    /// The tick since which the port rests, or 0 while the client has it.
    pub freed_at: u32,
}

impl Holder {
    /// For a port whose last client is unknown.
    pub const fn resting_since(tick: u32) -> Self {
        Self { client: Key([0; 3]), made_at: 0, freed_at: tick }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct PortSpan {
    pub first: u16,
    pub count: u16,
}

impl PortSpan {
    pub const fn contains(self, port: Port) -> bool {
        port.number().wrapping_sub(self.first) < self.count
    }
}

/// The key of the trie `SNAT_POOLS`. Unlike a hash map, a trie takes no memory while it is empty.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct PoolKey {
    bits: u32,
    group: u32,
}

impl PoolKey {
    #[inline(always)]
    pub const fn new(group: GroupId) -> Self {
        Self { bits: u32::BITS, group: group as u32 }
    }

    pub const fn group(self) -> GroupId {
        self.group as GroupId
    }
}

/// A group's SNAT addresses, and who hands out which of their ports.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SnatPool {
    pub frontends: [FrontendId; MAX_ADDRESSES],
    /// How many of `frontends` there are.
    pub addresses: u32,
    /// The ports that this node hands out, the preferred ones first.
    pub spans: [PortSpan; 2],
    /// How many ports each of `asked` stands for. The last also stands for the rest.
    pub ports_per_node: u32,
    /// The node that gets a server's packet if this one does not know its port. Zeroes stand for none.
    pub asked: [Address; MAX_HOMES],
}

impl SnatPool {
    /// The port's index in `asked`.
    #[inline(always)]
    pub fn place_of(&self, port: Port) -> u32 {
        let place = u32::from(port.number().wrapping_sub(PORTS.first)).checked_div(self.ports_per_node);
        place.unwrap_or(0).min(MAX_HOMES as u32 - 1)
    }
}
