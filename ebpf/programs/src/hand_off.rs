//! Signing and checking hand-offs, for both hooks.

use ulb_layout::hand_off::{self, Claim, MAC_MASK};
use ulb_layout::{Backend, BackendId, DropReason, Frontend};

use crate::maps::{self, Entry, Host};
use crate::packet::{End, Packet};
use crate::{frontend, observe};

/// What a hand-off says besides the client's packet.
pub struct Envelope {
    pub vni: u32,
    pub backend_name: u64,
    /// The tag is its low 48 bits.
    pub digest: u64,
}

impl Envelope {
    #[inline(always)]
    pub fn sign<const F: usize>(
        host: Host,
        packet: Packet<F>,
        frontend: &Frontend,
        backend: &Backend,
    ) -> Self {
        let (vni, backend_name) = (frontend.vni, hand_off::backend_name(backend.identity));
        Self { vni, backend_name, digest: digest(packet, vni, backend_name, &host.hand_off.keys[0]) }
    }

    #[inline(always)]
    pub fn from_macs(vni: u32, [first, middle, last]: [u32; 3]) -> Self {
        Self {
            vni,
            backend_name: u64::from(first) | u64::from(middle as u16) << 32,
            digest: u64::from(middle >> 16) | u64::from(last) << 16,
        }
    }

    /// The first twelve bytes of the inner frame.
    #[inline(always)]
    pub fn macs(&self) -> [u32; 3] {
        let (name, tag) = (self.backend_name, self.digest);
        [name as u32, (name >> 32) as u32 | (tag as u32) << 16, (tag >> 16) as u32]
    }

    /// Where to deliver the packet, of which `received` bytes came. `None` once it is counted as dropped.
    #[inline(always)]
    pub fn open<const F: usize>(
        &self,
        host: Host,
        packet: Packet<F>,
        received: u32,
    ) -> Option<(Entry<Frontend>, Entry<Backend>)> {
        let frontend = frontend::at(host, packet, End::Destination);
        let refuse = |reason| {
            observe::dropped(packet, reason, frontend.map_or(0, |frontend| frontend.id), 0);
            None
        };
        let backend = match self.check(host, packet, received) {
            Ok(id) => frontend.and_then(|frontend| maps::live_backend(id, &frontend)),
            Err(reason) => return refuse(reason),
        };
        frontend.zip(backend).or_else(|| refuse(DropReason::HandOffUnknownTarget))
    }

    #[inline(never)]
    fn check<const F: usize>(
        &self,
        host: Host,
        packet: Packet<F>,
        received: u32,
    ) -> Result<BackendId, DropReason> {
        let signed_by = |key| digest(packet, self.vni, self.backend_name, key) & MAC_MASK == self.digest;
        if self.backend_name as u8 != hand_off::VERSION {
            Err(DropReason::HandOffUnknownTarget)
        } else if !signed_by(&host.hand_off.keys[0]) && !signed_by(&host.hand_off.keys[1]) {
            Err(DropReason::HandOffBadTag)
        } else if !packet.fits(received) {
            Err(DropReason::Malformed)
        } else {
            let target = hand_off::target(self.vni, self.backend_name);
            maps::get(&maps::TARGETS, &target).copied().ok_or(DropReason::HandOffUnknownTarget)
        }
    }
}

#[inline(never)]
fn digest<const F: usize>(packet: Packet<F>, vni: u32, backend_name: u64, key: &[u64; 2]) -> u64 {
    let claim = Claim {
        client: packet.address(End::Source),
        vip: packet.address(End::Destination),
        client_port: packet.port(End::Source),
        vip_port: packet.port(End::Destination),
        vni,
        backend_name,
    };
    claim.digest(*key)
}
