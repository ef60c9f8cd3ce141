//! Which node may make a client's association.

use bytemuck::{Pod, Zeroable};

use crate::Address;
use crate::table::{Key, mix};

pub const MAX_HOMES: usize = 16;

/// The value in `HOMES`, under a pool. A pool with none has this node as its only home.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Homes {
    /// Where to hand off to. Zeroes stand for this node.
    pub nodes: [Address; MAX_HOMES],
    /// A digest of each node's name. 0 past the last.
    pub seeds: [u32; MAX_HOMES],
    pub flags: u32,
    pub reserved: u32,
}

impl Homes {
    /// This node has a copy of every association, so it need not ask whether there is one.
    pub const HAS_COPIES: u32 = 1;
    /// The one home announces the pool's addresses.
    pub const ANNOUNCING: u32 = 2;

    /// By a rendezvous hash: when a home comes or goes, only its own clients change homes.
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
    pub flags: u32,
    /// The tick at which another host last announced it. This host is silent during that tick,
    /// which without an agent never ends.
    pub yielded_at: u32,
}

impl Vip {
    /// This host answers ARP, NDP and ping for it.
    pub const ANNOUNCED: u32 = 1;
    /// A packet for it that this host sent on would come back.
    pub const WOULD_LOOP: u32 = 2;
}

/// The value in `ARRIVALS`, by frontend: how its clients' packets last came, for `ViaIngress`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Arrivals {
    /// The node that last handed one off to this one, and when.
    pub node: Address,
    pub handed_at: u32,
    /// When one last came straight from the network.
    pub seen_at: u32,
    /// When one was last passed on, which only an ingress node does.
    pub passed_on_at: u32,
    pub reserved: u32,
}
