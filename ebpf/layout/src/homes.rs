//! Which node may make a client's association.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::table::Key;
use crate::{Address, mix};

pub const MAX_HOMES: usize = 16;

/// The value in `HOMES`, under a group. A group with none has this node as its only home.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct HomeSet {
    /// Where to hand off to. Zeroes stand for this node.
    pub nodes: [Address; MAX_HOMES],
    /// A digest of each node's name. 0 past the last.
    pub seeds: [u32; MAX_HOMES],
    pub flags: HomeFlags,
    pub reserved: u32,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct HomeFlags(u32);

bitflags! {
    impl HomeFlags: u32 {
        /// This node has a replica of every association, so it need not ask whether there is one.
        const HAS_COPIES = 1;
        /// There is one home, and it announces the group's addresses.
        const ANNOUNCING = 1 << 1;
    }
}

impl HomeSet {
    /// The index of the client's home, by a rendezvous hash: when a home comes or goes, only its own
    /// clients change homes.
    #[inline(always)]
    pub fn place_of(&self, client: &Key<3>) -> usize {
        let client = client.client_hash();
        let score = |place: usize| mix(client ^ u64::from(self.seeds[place])) << 4 | place as u64;
        (0..MAX_HOMES).take_while(|place| self.seeds[*place] != 0).map(score).fold(0, u64::max) as usize
            % MAX_HOMES
    }
}

/// The value in `VIPS`, under each address for which this host takes clients.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Vip {
    /// The interface on whose link it lies. If there is none, or that is no uplink, every uplink announces it.
    pub ifindex: u32,
    pub flags: VipFlags,
    /// The tick at which another host last announced it. This host is silent during that tick,
    /// which without an agent never ends.
    pub yielded_at: u32,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct VipFlags(u32);

bitflags! {
    impl VipFlags: u32 {
        /// This host answers ARP, NDP and ping for the address.
        const ANNOUNCED = 1;
        /// If this host forwarded a packet for the address, the packet would come back.
        const WOULD_LOOP = 1 << 1;
        /// For the next agent: the cluster has the address, so this node may announce it without a probe.
        const ADMITTED = 1 << 2;
        /// This host announces a route for the address, or stands ready to. It answers ping, but not ARP or NDP.
        const ROUTED = 1 << 3;
    }
}

impl Vip {
    #[inline(always)]
    pub const fn is_announced(&self) -> bool {
        self.flags.contains(VipFlags::ANNOUNCED)
    }
}

/// The value in `ARRIVALS`, by frontend: how its clients' packets last came, for `ViaIngress`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Arrivals {
    /// The node that last handed a packet off to this node, and the tick at which it did.
    pub node: Address,
    pub handed_at: u32,
    /// The tick at which a packet last came straight from the network.
    pub seen_at: u32,
    /// The tick at which a packet was last passed on to this node as its home. Only an ingress node does that.
    pub passed_on_at: u32,
    pub reserved: u32,
}
