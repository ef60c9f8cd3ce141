//! The way from a VIP to a client.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_FWD_DISABLED, BPF_FIB_LKUP_RET_NO_NEIGH,
    BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup,
};
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers;
use ulb_layout::{Address, Frontend, Port, Prefix};

use crate::maps;
use crate::opaque::{opaque, split};
use crate::packet::{End, PROTOCOL_UDP, Packet, V4};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Ready,
    /// The interface is known, and the neighbour's MAC address is not.
    Unresolved,
    TooBig,
    None,
}

/// The kernel's `bpf_fib_lookup`, without its unions: a question, and then its answer.
#[repr(C, align(8))]
pub struct Route {
    family: u8,
    protocol: u8,
    source_port: Port,
    destination_port: Port,
    length: u16,
    pub ifindex: u32,
    traffic_class: u32,
    source: [u64; 2],
    /// In the answer, the neighbour.
    destination: [u64; 2],
    vlan: u32,
    /// Ours, then the neighbour's. In words, since the stack takes only aligned stores.
    macs: [u32; 3],
}

const _: () = assert!(size_of::<Route>() == size_of::<bpf_fib_lookup>());

impl Route {
    /// For a backend's packet of `length` bytes that came in on `ifindex`.
    #[inline(always)]
    pub fn to_client<const F: usize>(packet: Packet<F>, from: &Frontend, ifindex: u32, length: u32) -> Self {
        let words = |address: Address| if F == V4 { [address.v4_word().into(), 0] } else { address.0 };
        Self {
            family: if F == V4 { AF_INET } else { AF_INET6 },
            protocol: PROTOCOL_UDP,
            source_port: from.port,
            destination_port: packet.port(End::Destination),
            length: length as u16,
            ifindex,
            traffic_class: 0,
            source: words(from.address),
            destination: words(packet.address(End::Destination)),
            vlan: 0,
            macs: [0; 3],
        }
    }

    /// `context` is the running program's.
    #[inline(always)]
    pub fn resolve<const F: usize>(&mut self, context: *mut c_void, packet: Packet<F>) -> Way {
        let length = self.length;
        // SAFETY: `Route` has the layout that the helper takes.
        let result =
            unsafe { helpers::bpf_fib_lookup(context, (&raw mut *self).cast(), size_of::<Self>() as _, 0) };
        match result as u32 {
            BPF_FIB_LKUP_RET_SUCCESS => Way::Ready,
            BPF_FIB_LKUP_RET_NO_NEIGH => Way::Unresolved,
            BPF_FIB_LKUP_RET_FRAG_NEEDED => Way::TooBig,
            BPF_FIB_LKUP_RET_FWD_DISABLED => self.resolve_by_agent(packet, length),
            _ => Way::None,
        }
    }

    #[inline(always)]
    fn resolve_by_agent<const F: usize>(&mut self, packet: Packet<F>, length: u16) -> Way {
        let client = Prefix::host(Prefix::route_scope(F == V4), packet.address(End::Destination));
        let Some(hop) = maps::longest_match(&maps::ROUTES, &client).filter(|hop| hop.ifindex != 0) else {
            return Way::None;
        };
        self.family = 0;
        self.ifindex = hop.ifindex;
        self.macs = swapped(hop.macs);
        if length > hop.mtu {
            Way::TooBig
        } else if hop.xdp_limit == 0 {
            Way::Unresolved
        } else {
            Way::Ready
        }
    }

    /// As [`ulb_layout::Hop::macs`].
    #[inline(always)]
    pub fn macs(&self) -> [u32; 3] {
        swapped(self.macs)
    }

    /// As the kernel's `bpf_redir_neigh`, if the kernel named the neighbour.
    #[inline(always)]
    pub fn neighbour(&self) -> Option<[u32; 5]> {
        let [a, b, c, d] = split(self.destination);
        (self.family != 0).then_some([self.family.into(), a, b, c, d])
    }
}

/// Two MAC addresses in the other order.
#[inline(always)]
pub fn swapped([first, middle, last]: [u32; 3]) -> [u32; 3] {
    // Left to itself, the compiler would join the halves by unaligned loads.
    let join = |high_of: u32, low_of: u32| opaque(high_of) >> 16 | opaque(low_of) << 16;
    [join(middle, last), join(last, first), join(first, middle)]
}
