//! Sending the packet, or a clone of it, to an interface or into the tunnel.

use aya_ebpf::bindings::{BPF_F_INGRESS, BPF_F_TUNINFO_IPV6, BPF_F_ZERO_CSUM_TX};
use aya_ebpf::helpers;
use ulb_layout::{Address, LOOPBACK};

use super::fields::Skb;
use super::mark::Mark;
use crate::ethernet::ETHER_TYPE_ARP;
use crate::fib::Neighbour;
use crate::ip::DEFAULT_TTL;
use crate::tc::action::TcAction;
use crate::verifier::{from_words, to_words};

/// A locally administered address, 06:00:00:00:00:00.
const NOT_THIS_HOSTS_MAC: u64 = 0x06;

/// The kernel's `bpf_tunnel_key`, without its unions.
#[repr(C)]
#[derive(Default)]
struct TunnelKey {
    vni: u32,
    remote: [u32; 4],
    traffic_class: u8,
    ttl: u8,
    flags: u16,
    label: u32,
    local: [u32; 4],
}

const KEY_SIZE: u32 = size_of::<TunnelKey>() as u32;
const _: () = assert!(size_of::<TunnelKey>() == size_of::<aya_ebpf::bindings::bpf_tunnel_key>());

impl Skb {
    /// Sends the frame as it is.
    #[inline(always)]
    pub fn redirect(&self, ifindex: u32) -> TcAction {
        self.set_mark(Mark::SENT);
        // SAFETY: the helper takes any interface index.
        TcAction::of_redirect(unsafe { helpers::bpf_redirect(ifindex, 0) })
    }

    /// Sends to `neighbour`, or else to the next hop in the kernel's routes. The kernel fills in the MAC
    /// addresses, and holds the packet while it resolves the neighbour.
    #[inline(always)]
    pub fn redirect_to_neighbour(&self, ifindex: u32, neighbour: Option<Neighbour>) -> TcAction {
        self.set_mark(Mark::SENT);
        // SAFETY: a `Neighbour` has the layout of `bpf_redir_neigh`.
        TcAction::of_redirect(unsafe {
            match neighbour {
                Some(mut it) => {
                    helpers::bpf_redirect_neigh(ifindex, (&raw mut it).cast(), size_of_val(&it) as _, 0)
                }
                None => helpers::bpf_redirect_neigh(ifindex, core::ptr::null_mut(), 0, 0),
            }
        })
    }

    /// Has the packet come in at the other end of that veth, in the same pass. Only an ingress hook can do this.
    #[inline(always)]
    pub fn redirect_to_peer(&self, ifindex: u32) -> TcAction {
        // SAFETY: the helper takes any interface index.
        TcAction::of_redirect(unsafe { helpers::bpf_redirect_peer(ifindex, 0) })
    }

    /// Injects the packet as if it had come in on that interface.
    #[inline(always)]
    pub fn redirect_to_ingress(&self, ifindex: u32) -> TcAction {
        // SAFETY: the helper takes any interface index.
        TcAction::of_redirect(unsafe { helpers::bpf_redirect(ifindex, BPF_F_INGRESS.into()) })
    }

    /// Injects the packet at an uplink, for the ingress hook alone. Generic XDP sees it there too, but can't see
    /// the mark. So it gets a MAC address that is not this host's, which XDP leaves alone.
    #[inline(always)]
    pub fn redirect_past_xdp(&self, uplink: u32, mark: Mark) -> TcAction {
        self.set_mark(mark);
        let is_readdressed = self.set_destination_mac(NOT_THIS_HOSTS_MAC);
        self.redirect_to_ingress(uplink).or_drop(is_readdressed)
    }

    /// Hands the packet to the host's stack, by the one interface on which that accepts the host's own source
    /// addresses.
    #[inline(always)]
    pub fn redirect_to_host(&self) -> TcAction {
        let is_readdressed = self.set_destination_mac(0);
        self.redirect_to_ingress(LOOPBACK).or_drop(is_readdressed)
    }

    /// `None` if there is no such interface.
    #[inline(always)]
    pub fn mtu_of(&self, ifindex: u32) -> Option<u32> {
        let mut mtu = 0;
        // SAFETY: the helper takes any interface index, and writes one word.
        unsafe { helpers::bpf_check_mtu(self.as_ptr().cast(), ifindex, &raw mut mtu, 0, 0) };
        (mtu != 0).then_some(mtu)
    }

    /// The clone waits in a queue until this program has ended.
    #[inline(always)]
    pub fn clone_to_ingress(&self, ifindex: u32) {
        // SAFETY: the helper takes any interface index.
        unsafe { helpers::bpf_clone_redirect(self.as_ptr(), ifindex, BPF_F_INGRESS.into()) };
    }

    /// Sends a clone of an ARP frame, and of no other. The egress hook runs on the clone within this call. The
    /// mark keeps it from overwriting this CPU's context.
    #[inline(always)]
    pub fn clone_arp_to_egress(&self, ifindex: u32) {
        if self.ether_type() == ETHER_TYPE_ARP {
            self.set_mark(Mark::SENT);
            // SAFETY: the helper takes any interface index.
            unsafe { helpers::bpf_clone_redirect(self.as_ptr(), ifindex, 0) };
            self.set_mark(Mark::NONE);
        }
    }

    /// Tells the VXLAN device how to encapsulate the frame.
    #[inline(always)]
    pub fn set_tunnel_key(&self, vni: u32, local: Address, remote: Address, dscp: u8) -> bool {
        let words = |address: Address| {
            // The helper takes IPv4 addresses in the host's byte order.
            to_words(if remote.is_v4() { [u32::from_be(address.v4_word()).into(), 0] } else { address.0 })
        };
        let mut key = TunnelKey {
            vni,
            remote: words(remote),
            local: words(local),
            traffic_class: dscp,
            ttl: DEFAULT_TTL,
            flags: 0,
            label: 0,
        };
        let flags = BPF_F_ZERO_CSUM_TX | if remote.is_v4() { 0 } else { BPF_F_TUNINFO_IPV6 };
        // SAFETY: `TunnelKey` has the layout that the helper takes.
        unsafe {
            helpers::bpf_skb_set_tunnel_key(self.as_ptr(), (&raw mut key).cast(), KEY_SIZE, flags.into()) == 0
        }
    }

    /// The VNI and the outer source address of a frame that the VXLAN device has decapsulated.
    #[inline(always)]
    pub fn tunnel_key(&self) -> Option<(u32, Address)> {
        let mut key = TunnelKey::default();
        let mut get = |flags: u32| {
            // SAFETY: `TunnelKey` has the layout that the helper takes.
            unsafe {
                helpers::bpf_skb_get_tunnel_key(self.as_ptr(), (&raw mut key).cast(), KEY_SIZE, flags.into())
                    == 0
            }
        };
        if get(0) {
            Some((key.vni, Address::from_v4_word(key.remote[0].to_be())))
        } else if get(BPF_F_TUNINFO_IPV6) {
            Some((key.vni, Address(from_words(&key.remote))))
        } else {
            None
        }
    }
}
