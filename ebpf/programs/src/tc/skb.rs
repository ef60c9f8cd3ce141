//! The socket buffer that TC is given. It changes only through the kernel's helpers, which know
//! about offloaded checksums and GSO trains.

use aya_ebpf::bindings::{
    __sk_buff, BPF_F_INGRESS, BPF_F_INVALIDATE_HASH, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR,
    BPF_F_RECOMPUTE_CSUM, BPF_F_TUNINFO_IPV6, BPF_F_ZERO_CSUM_TX,
};
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers;
use aya_ebpf::programs::TcContext;
use ulb_layout::{Address, Port};

use crate::checksum::fold;
use crate::opaque::{join, split};
use crate::packet::{ETHERNET, End, Packet};

const PACKET_HOST: u32 = 0;

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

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

impl Skb {
    #[inline(always)]
    pub fn new(context: TcContext) -> Self {
        Self(context.skb.skb)
    }

    #[inline(always)]
    pub fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn fields(self) -> &'static __sk_buff {
        // SAFETY: the kernel's context for this run.
        unsafe { &*self.0 }
    }

    /// 0 for a frame with a VLAN tag, which belongs to another interface.
    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        if self.fields().vlan_present == 0 { self.fields().protocol as u16 } else { 0 }
    }

    #[inline(always)]
    pub fn is_for_this_host(self) -> bool {
        self.fields().pkt_type == PACKET_HOST
    }

    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        self.fields().ifindex
    }

    /// The bytes behind the Ethernet header.
    #[inline(always)]
    pub fn received(self) -> u32 {
        self.fields().len - ETHERNET as u32
    }

    /// Of the packet, or of each packet that a GSO train will become.
    #[inline(always)]
    pub fn wire_length<const F: usize>(self, packet: Packet<F>) -> u32 {
        match self.fields().gso_size {
            0 => packet.length(),
            segment => segment + Packet::<F>::HEADERS as u32,
        }
    }

    #[inline(always)]
    pub fn load<T>(self, offset: usize, into: &mut T, length: usize) -> bool {
        // SAFETY: the verifier checks that `into` has the room. Only integers are loaded.
        unsafe {
            helpers::bpf_skb_load_bytes(self.context(), offset as u32, (&raw mut *into).cast(), length as u32)
                == 0
        }
    }

    #[inline(always)]
    fn store(self, offset: usize, from: *const u8, length: usize, flags: u32) -> bool {
        // SAFETY: the verifier checks `from`, and the helper the offset.
        unsafe {
            helpers::bpf_skb_store_bytes(self.0, offset as u32, from.cast(), length as u32, flags.into()) == 0
        }
    }

    #[inline(always)]
    pub fn store_macs<T>(self, macs: &T, length: usize) -> bool {
        self.store(0, (&raw const *macs).cast(), length, 0)
    }

    /// Writes back the IP header of the copy.
    #[inline(always)]
    pub fn store_ip<const F: usize>(self, packet: Packet<F>) -> bool {
        self.store(ETHERNET, packet.as_ptr(), Packet::<F>::IP, BPF_F_RECOMPUTE_CSUM)
    }

    /// As [`Packet::rewrite`].
    #[inline(always)]
    pub fn rewrite<const F: usize>(
        self,
        packet: Packet<F>,
        end: End,
        address: Address,
        port: Port,
        hops: u8,
    ) -> bool {
        let gained = !fold(packet.rewrite_ip(end, address, hops));
        let mend = |from: u16, to: u16, flags: u32| {
            let offset = (ETHERNET + Packet::<F>::UDP_CHECKSUM) as u32;
            let flags = u64::from(flags | BPF_F_MARK_MANGLED_0);
            // SAFETY: the helper checks the offset.
            unsafe { helpers::bpf_l4_csum_replace(self.0, offset, from.into(), to.into(), flags) == 0 }
        };
        let port_offset = ETHERNET + Packet::<F>::port_offset(end);
        self.store_ip(packet)
            && mend(0, gained, BPF_F_PSEUDO_HDR)
            && mend(packet.port(end).0, port.0, size_of::<Port>() as u32)
            && self.store(port_offset, (&raw const port).cast(), size_of::<Port>(), BPF_F_INVALIDATE_HASH)
    }

    /// Sends by `ifindex`, to `neighbour` or else to whom the kernel's routes say. The kernel
    /// resolves the MAC address, and holds the packet meanwhile.
    #[inline(always)]
    pub fn send_by(self, ifindex: u32, neighbour: Option<[u32; 5]>) -> i32 {
        // SAFETY: the array has the layout of `bpf_redir_neigh`.
        unsafe {
            match neighbour {
                Some(mut neighbour) => helpers::bpf_redirect_neigh(
                    ifindex,
                    (&raw mut neighbour).cast(),
                    size_of_val(&neighbour) as _,
                    0,
                ),
                None => helpers::bpf_redirect_neigh(ifindex, core::ptr::null_mut(), 0, 0),
            }
        }
        .try_into()
        .unwrap_or(super::DROP)
    }

    #[inline(always)]
    pub fn arrive_on(self, ifindex: u32) -> i32 {
        // SAFETY: the helper takes any interface index.
        unsafe { helpers::bpf_redirect(ifindex, BPF_F_INGRESS.into()) as i32 }
    }

    /// Has the VXLAN device `ifindex` wrap and send the frame.
    #[inline(always)]
    pub fn tunnel(self, ifindex: u32, vni: u32, local: Address, remote: Address, dscp: u8) -> Option<i32> {
        let words = |address: Address| {
            // The helper takes IPv4 addresses in the host's byte order.
            split(if remote.is_v4() { [u32::from_be(address.v4_word()).into(), 0] } else { address.0 })
        };
        let mut key = TunnelKey {
            vni,
            remote: words(remote),
            local: words(local),
            traffic_class: dscp,
            ttl: 64,
            flags: 0,
            label: 0,
        };
        let flags = BPF_F_ZERO_CSUM_TX | if remote.is_v4() { 0 } else { BPF_F_TUNINFO_IPV6 };
        // SAFETY: `TunnelKey` has the layout that the helper takes.
        unsafe {
            let size = size_of::<TunnelKey>() as u32;
            (helpers::bpf_skb_set_tunnel_key(self.0, (&raw mut key).cast(), size, flags.into()) == 0)
                .then(|| helpers::bpf_redirect(ifindex, 0) as i32)
        }
    }

    /// The VNI and the outer source address of a frame that the VXLAN device unwrapped.
    #[inline(always)]
    pub fn tunnel_origin(self) -> Option<(u32, Address)> {
        let mut key = TunnelKey::default();
        let mut get = |flags: u32| {
            let size = size_of::<TunnelKey>() as u32;
            // SAFETY: `TunnelKey` has the layout that the helper takes.
            unsafe { helpers::bpf_skb_get_tunnel_key(self.0, (&raw mut key).cast(), size, flags.into()) == 0 }
        };
        if get(0) {
            Some((key.vni, Address::from_v4_word(key.remote[0].to_be())))
        } else if get(BPF_F_TUNINFO_IPV6) {
            Some((key.vni, Address(join(&key.remote))))
        } else {
            None
        }
    }
}
