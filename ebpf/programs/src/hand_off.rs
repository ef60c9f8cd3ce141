//! The tunnel header of a hand-off: signing it, and checking it. XDP and TC both use this.

use ulb_decide::{PacketContext, PacketFlags};
use ulb_layout::hand_off::{self, MAC_MASK, Purpose, SignedFields};
use ulb_layout::{Address, Backend, DropReason, Endpoint, Flow, Frontend, FrontendFlags, GroupId, MacPair};

use crate::home::{self, Arrival};
use crate::maps::{self, Entry, HostRef};
use crate::verifier::{non_null, opaque};
use crate::{frontend, observe};

/// What a hand-off says besides its packet, in the VNI and the inner MAC addresses.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct TunnelHeader {
    pub backend_name: u64,
    /// The tag is its low 48 bits.
    digest: u64,
    pub vni: u32,
    reserved: u32,
}

/// During a rotation, hand-offs that either key has signed are accepted.
#[repr(u8)]
#[derive(Clone, Copy)]
enum HandOffKey {
    Current,
    Other,
}

impl TunnelHeader {
    #[inline(always)]
    pub fn signed(purpose: Purpose, frontend: &Frontend, backend: &Backend, flow: &mut Flow) -> Self {
        let mut header =
            Self { vni: frontend.vni, backend_name: purpose.naming(backend.identity), ..Self::default() };
        header.digest = ulb_digest(&mut header, flow, HandOffKey::Current);
        header
    }

    #[inline(always)]
    pub fn parse(vni: u32, [first, middle, last]: MacPair) -> Self {
        Self {
            backend_name: u64::from(first) | u64::from(middle as u16) << 32,
            digest: u64::from(middle >> 16) | u64::from(last) << 16,
            vni,
            reserved: 0,
        }
    }

    /// The first twelve bytes of the inner frame.
    #[inline(always)]
    pub fn macs(&self) -> MacPair {
        let (name, tag) = (self.backend_name, self.digest);
        [name as u32, (name >> 32) as u32 | (tag as u32) << 16, (tag >> 16) as u32]
    }

    /// Sixteen bits that depend on the flow, and that the tag does not show.
    #[inline(always)]
    pub fn flow_hash(&self) -> u16 {
        (self.digest >> 48) as u16
    }

    /// `None` for a format or a purpose of a later release.
    #[inline(always)]
    pub fn purpose(&self) -> Option<Purpose> {
        Purpose::of(self.backend_name)
    }

    /// Whether a node signed the header for this packet, and the packet is well formed. If not, it counts
    /// a drop.
    #[inline(always)]
    pub fn verify(&mut self, packet: &mut PacketContext) -> bool {
        let tag = self.digest;
        let mut is_signed_by = |key| ulb_digest(self, &mut packet.flow, key) & MAC_MASK == tag;
        let reason = if !is_signed_by(HandOffKey::Current) && !is_signed_by(HandOffKey::Other) {
            DropReason::HandOffBadTag
        } else if packet.is(PacketFlags::MALFORMED) {
            DropReason::Malformed
        } else {
            return true;
        };
        observe::drop(packet, reason);
        false
    }

    /// The VIP's end of the inner flow.
    #[inline(always)]
    pub fn vip<'a>(&self, flow: &'a Flow) -> &'a Endpoint {
        let is_from_client = matches!(self.purpose(), Some(Purpose::Deliver | Purpose::FromClient));
        if is_from_client { &flow.destination } else { &flow.source }
    }

    #[inline(always)]
    pub fn frontend(&self, host: HostRef, flow: &Flow) -> Option<Entry<Frontend>> {
        let vip = *self.vip(flow);
        frontend::lookup(host, vip.address, vip.port())
    }

    #[inline(always)]
    pub fn backend(&self) -> Option<Entry<Backend>> {
        backend_at(hand_off::target(self.vni, self.backend_name)).filter(|backend| backend.group != 0)
    }

    #[inline(always)]
    fn backend_in(&self, group: GroupId) -> Option<Entry<Backend>> {
        let target = hand_off::target(self.vni, self.backend_name);
        let at = |target| backend_at(target).filter(|backend| backend.group == group);
        at(target).or_else(|| at(hand_off::second_target(target, group)))
    }
}

#[inline(always)]
fn backend_at(target: u64) -> Option<Entry<Backend>> {
    maps::backend(*maps::get(&maps::HAND_OFF_BACKENDS, &target)?)
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
pub enum Acceptance {
    /// The context has the frontend, and the backend unless the hand-off is a client's packet for its home, or
    /// a reply to be sent.
    Accepted,
    /// The hand-off is genuine, but this node must pick the backend itself.
    PickAgain,
    /// The hand-off is genuine, but this node lacks its frontend or its backend, at least for now.
    UnknownTarget,
    /// The same, for the backend's port.
    UnknownPort,
    /// The drop has been counted.
    Dropped,
}

/// Checks a hand-off that came from `node`, and fills in the context's frontend and backend.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_accept_hand_off(
    header: &mut TunnelHeader,
    packet: &mut PacketContext,
    node: &mut Address,
) -> Acceptance {
    let (Some(header), Some(packet), Some(node), Some(host)) =
        (non_null(header), non_null(packet), non_null(node), HostRef::get())
    else {
        return Acceptance::Dropped;
    };
    let frontend = header.frontend(host, &packet.flow).filter(|frontend| frontend.vni == header.vni);
    packet.frontend = frontend.map_or(0, |frontend| frontend.id);
    let Some(purpose) = header.purpose() else {
        observe::drop(packet, DropReason::HandOffUnknownTarget);
        return Acceptance::Dropped;
    };
    if !header.verify(packet) {
        return Acceptance::Dropped;
    }
    let Some(frontend) = frontend else { return Acceptance::UnknownTarget };
    match purpose {
        // A client in the cluster does not show where the network sends the others.
        _ if !frontend.has(FrontendFlags::VIA_INGRESS) || maps::is_in_cluster(packet.flow.source.address) => {
        }
        Purpose::FromClient => home::note_arrival(host, frontend, Arrival::PassedOn(*node)),
        Purpose::Deliver => home::note_arrival(host, frontend, Arrival::HandedOff(*node)),
        Purpose::FromBackend | Purpose::Returned | Purpose::Reply => {}
    }
    if !purpose.needs_backend() {
        return Acceptance::Accepted;
    }
    match header
        .backend_in(frontend.group)
        .filter(|backend| purpose != Purpose::Deliver || backend.is_local())
    {
        Some(backend) => {
            packet.backend = backend.id;
            if backend.serves(&frontend) { Acceptance::Accepted } else { Acceptance::UnknownPort }
        }
        // Nodes hear of a new pod at different moments, and without affinity any backend will do.
        None if purpose == Purpose::Deliver && can_pick_again(&frontend) => Acceptance::PickAgain,
        None => Acceptance::UnknownTarget,
    }
}

#[inline(always)]
fn can_pick_again(frontend: &Frontend) -> bool {
    frontend.has(FrontendFlags::PER_PACKET)
        && maps::GROUPS.get(frontend.group.into()).is_some_and(|group| group.picks != 0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_digest(header: &mut TunnelHeader, flow: &mut Flow, key: HandOffKey) -> u64 {
    let (Some(header), Some(flow), Some(host)) = (non_null(header), non_null(flow), HostRef::get()) else {
        return 0;
    };
    let fields = SignedFields {
        client: flow.source.address,
        vip: flow.destination.address,
        client_port: flow.source.port(),
        vip_port: flow.destination.port(),
        vni: header.vni,
        backend_name: header.backend_name,
    };
    // The verifier does not know an enum's range.
    fields.digest(host.hand_off().keys[opaque(key as u32) as usize % 2])
}
