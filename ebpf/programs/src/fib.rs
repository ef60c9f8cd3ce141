//! Route lookups.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_FWD_DISABLED, BPF_FIB_LKUP_RET_NO_NEIGH,
    BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup,
};
use aya_ebpf::helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::{Address, Endpoint, Hop, MacPair, Port, Prefix};

use crate::ethernet::swap_macs;
use crate::ip::{MIN_MTU_V6, PROTOCOL_UDP};
use crate::maps::{self, HostRef};
use crate::verifier::{opaque, to_words};

const NO_LIMIT: u32 = u32::MAX;
const AF_UNSPEC: u8 = 0;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// By family: an interface on which IP forwarding was off, and below it the tick.
#[map]
static FORWARDING_OFF: Array<u64> = Array::with_max_entries(2, 0);

/// The kernel's context for a program's run, which `bpf_fib_lookup` takes.
///
/// # Safety
/// A reference to the type points at that context.
pub unsafe trait ProgramContext {}

#[derive(Clone, Copy, PartialEq)]
pub enum FibResult {
    Resolved,
    /// The interface is known, and the neighbour's MAC address is not.
    NoNeighbour,
    TooBig,
    NoRoute,
}

/// The kernel's `bpf_fib_lookup`, without its unions. The lookup overwrites the question with its answer.
#[repr(C, align(8))]
pub struct FibLookup {
    /// [`AF_UNSPEC`] in an answer that came from the agent's copy of the routes.
    family: u8,
    protocol: u8,
    source_port: Port,
    destination_port: Port,
    /// The packet's length. After [`FibResult::TooBig`], the MTU.
    length: u16,
    ifindex: u32,
    traffic_class: u32,
    source: [u64; 2],
    /// In the answer, the next hop.
    destination: [u64; 2],
    vlan: u32,
    /// This host's, then the next hop's. In words, since the stack takes only aligned stores.
    macs: [u32; 3],
}

const _: () = assert!(size_of::<FibLookup>() == size_of::<bpf_fib_lookup>());

/// The kernel's `bpf_redir_neigh`: an address family, and the next hop's address.
#[repr(transparent)]
pub struct Neighbour([u32; 5]);

impl FibLookup {
    /// For a packet of `length` bytes that came in on `ifindex`.
    #[inline(always)]
    pub fn new(from: Address, port: Port, to: &Endpoint, ifindex: u32, length: u32) -> Self {
        let words =
            |address: Address| if address.is_v4() { [address.v4_word().into(), 0] } else { address.0 };
        Self {
            family: if to.address.is_v4() { AF_INET } else { AF_INET6 },
            protocol: PROTOCOL_UDP,
            source_port: port,
            destination_port: to.port(),
            length: length.min(u16::MAX.into()) as u16,
            ifindex,
            traffic_class: 0,
            source: words(from),
            destination: words(to.address),
            vlan: 0,
            // The compiler would otherwise clear eight bytes at once, at an unaligned offset.
            macs: [opaque(0), 0, 0],
        }
    }

    #[inline(always)]
    pub fn run(&mut self, context: &impl ProgramContext, to: Address) -> FibResult {
        let length = self.length;
        match self.ask_kernel(context) {
            BPF_FIB_LKUP_RET_SUCCESS => FibResult::Resolved,
            BPF_FIB_LKUP_RET_NO_NEIGH => FibResult::NoNeighbour,
            BPF_FIB_LKUP_RET_FRAG_NEEDED => FibResult::TooBig,
            BPF_FIB_LKUP_RET_FWD_DISABLED => self.ask_agents_routes(to, length),
            _ => FibResult::NoRoute,
        }
    }

    #[inline(always)]
    fn ask_kernel(&mut self, context: &impl ProgramContext) -> u32 {
        let context = core::ptr::from_ref(context).cast_mut().cast();
        // SAFETY: `context` is the program's, by its trait, and `Self` has the layout that the helper takes.
        unsafe { helpers::bpf_fib_lookup(context, (&raw mut *self).cast(), size_of::<Self>() as _, 0) as u32 }
    }

    /// With IP forwarding off the kernel gives no answer, so the agent keeps a copy of its routes.
    #[inline(always)]
    fn ask_agents_routes(&mut self, to: Address, length: u16) -> FibResult {
        let Some(hop) = agents_route(to) else { return FibResult::NoRoute };
        self.family = AF_UNSPEC;
        self.ifindex = hop.ifindex();
        self.macs = swap_macs(*hop.macs());
        self.length = hop.mtu();
        if length > hop.mtu() {
            FibResult::TooBig
        } else if hop.is_resolved() {
            FibResult::Resolved
        } else {
            FibResult::NoNeighbour
        }
    }

    /// The interface to send on.
    #[inline(always)]
    pub fn ifindex(&self) -> u32 {
        self.ifindex
    }

    /// Valid after [`FibResult::TooBig`].
    #[inline(always)]
    pub fn mtu(&self) -> u32 {
        self.length.into()
    }

    /// Valid after [`FibResult::Resolved`].
    #[inline(always)]
    pub fn macs(&self) -> MacPair {
        swap_macs(self.macs)
    }

    /// The next hop, if the kernel named it.
    #[inline(always)]
    pub fn neighbour(&self) -> Option<Neighbour> {
        let [a, b, c, d] = to_words(self.destination);
        (self.family != AF_UNSPEC).then_some(Neighbour([self.family.into(), a, b, c, d]))
    }
}

/// Where a packet leaves, if the kernel need not help.
#[derive(Clone, Copy)]
pub struct Exit {
    pub ifindex: u32,
    pub macs: MacPair,
}

/// A packet that came in on `ifindex`, with the addresses that it will leave with.
pub struct Departure {
    pub from: Endpoint,
    pub to: Endpoint,
    pub ifindex: u32,
    pub length: u32,
}

impl Departure {
    /// Once the kernel has said that forwarding is off, it is not asked again in this tick.
    #[inline(always)]
    pub fn exit(&self, context: &impl ProgramContext, host: HostRef) -> Option<Exit> {
        let Self { from, to, ifindex, length } = self;
        let last_off = maps::word(&FORWARDING_OFF, to.address.is_v4().into())?;
        let here_and_now = u64::from(*ifindex) << 32 | u64::from(host.tick());
        if last_off.load() == here_and_now {
            let hop = octet_route(to.address).or_else(|| agents_route(to.address))?;
            return hop.is_ready_for(*length).then(|| Exit { ifindex: hop.ifindex(), macs: *hop.macs() });
        }
        let mut lookup = FibLookup::new(from.address, from.port(), to, *ifindex, *length);
        if lookup.run(context, to.address) != FibResult::Resolved {
            return None;
        }
        if lookup.family == AF_UNSPEC && last_off.load() as u32 != host.tick() {
            last_off.store(here_and_now);
        }
        Some(Exit { ifindex: lookup.ifindex, macs: lookup.macs() })
    }
}

#[inline(always)]
fn octet_route(to: Address) -> Option<&'static Hop> {
    if to.is_v4() {
        maps::OCTET_ROUTES.get(to.first_v4_octet().into()).filter(|hop| hop.has_route())
    } else {
        None
    }
}

#[inline(always)]
fn agents_route(to: Address) -> Option<&'static Hop> {
    let prefix = Prefix::host(Prefix::route_scope(to.is_v4()), to);
    maps::longest_match(&maps::ROUTES, &prefix).filter(|hop| hop.has_route())
}

/// The path MTU toward a node's IPv6 address if it is less than `length`, and else [`NO_LIMIT`]. The agent
/// can't supply it, because the kernel sends no notice of the path MTUs that it learns.
#[inline(never)]
pub fn path_mtu(
    context: &impl ProgramContext,
    host: HostRef,
    node: &Address,
    ifindex: u32,
    length: u32,
) -> u32 {
    if length <= MIN_MTU_V6 {
        return NO_LIMIT;
    }
    // The compiler would otherwise clear both ports at once, at an unaligned offset.
    let port = Port(opaque(0) as u16);
    let to = Endpoint::new(*node, Port::NONE);
    let mut lookup = FibLookup::new(host.hand_off().address_v6, port, &to, ifindex, length);
    // On a multipath route, the kernel stores the path MTU with the next hop that a packet with no protocol
    // and no ports would take.
    lookup.protocol = 0;
    if lookup.ask_kernel(context) == BPF_FIB_LKUP_RET_FRAG_NEEDED {
        MIN_MTU_V6.max(lookup.mtu())
    } else {
        NO_LIMIT
    }
}
