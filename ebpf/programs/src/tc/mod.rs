//! The TC programs: which hook does what.

mod actions;
mod skb;

use aya_ebpf::programs::TcContext;
use ulb_layout::{Backend, Decision, DropReason, Uplink};

use self::skb::Skb;
use crate::client::{self, Refusal};
use crate::hand_off::Envelope;
use crate::maps::{self, Host};
use crate::packet::{ETHER_TYPE_V4, ETHER_TYPE_V6, ETHERNET, End, Packet, V4, V6};
use crate::reply::{self, Fate};
use crate::{frontend, observe, own_flow};

/// On to the next owner's hook, and then the stack.
const NEXT: i32 = -1;
const DROP: i32 = 2;

pub trait Hook {
    /// For all that is not plain UDP.
    const OTHERWISE: i32 = NEXT;

    fn udp<const F: usize>(skb: Skb, host: Host, packet: Packet<F>) -> i32;
}

#[inline(always)]
pub fn run<H: Hook>(context: TcContext) -> i32 {
    let skb = Skb::new(context);
    let action = match skb.ether_type() {
        ETHER_TYPE_V4 => run_family::<H, V4>(skb),
        ETHER_TYPE_V6 => run_family::<H, V6>(skb),
        _ => None,
    };
    action.unwrap_or(H::OTHERWISE)
}

#[inline(always)]
fn run_family<H: Hook, const F: usize>(skb: Skb) -> Option<i32> {
    // SAFETY: this CPU's own, and no other program runs on it meanwhile.
    let copy = unsafe { &mut *maps::HEADERS.get_ptr_mut(0)? };
    if !skb.load(ETHERNET, copy, Packet::<F>::HEADERS) {
        return None;
    }
    // SAFETY: the copy has room for either family's headers.
    let packet = unsafe { Packet::<F>::new(copy.as_mut_ptr()) };
    if !packet.is_plain_udp() {
        return None;
    }
    Some(H::udp(skb, Host::get()?, packet))
}

pub struct UplinkIngress;

impl Hook for UplinkIngress {
    #[inline(always)]
    fn udp<const F: usize>(skb: Skb, host: Host, packet: Packet<F>) -> i32 {
        if !skb.is_for_this_host() {
            return NEXT;
        }
        let has_xdp = host.uplink(skb.ifindex()).is_some_and(|uplink| uplink.mode != Uplink::NO_XDP);
        let seen_by_xdp = has_xdp && !packet.checksum_may_be_unfinished();
        let Some(frontend) = frontend::at(host, packet, End::Destination) else {
            return match reply::fate(host, packet, Backend::OUTSIDE, skb.received()) {
                Fate::LeftAlone if seen_by_xdp => NEXT,
                Fate::LeftAlone => {
                    observe::trace(host, packet, Decision::Untouched, 0, 0);
                    NEXT
                }
                Fate::Dropped => DROP,
                Fate::Rewritten(frontend, backend) => {
                    actions::to_client(skb, host, packet, frontend, backend)
                }
            };
        };
        let backend = if seen_by_xdp {
            // XDP has made the association, and has delivered the packet if the pod is local.
            let takes_clients = frontend.flags & ulb_layout::Frontend::NOT_INGRESS == 0;
            match client::associated(host, packet, &frontend, End::Source) {
                Some(backend) if takes_clients && backend.path != Backend::LOCAL => backend,
                _ => return NEXT,
            }
        } else {
            match client::steer(host, packet, frontend, skb.received()) {
                Ok(backend) => backend,
                Err(Refusal::NotOurs) => return NEXT,
                Err(Refusal::Drop(reason)) => return actions::drop(packet, reason, frontend.id, 0),
            }
        };
        match backend.path {
            Backend::OUTSIDE => actions::to_outside_server(skb, host, packet, frontend, backend),
            Backend::LOCAL => actions::deliver(skb, host, packet, frontend, backend, true),
            _ => actions::hand_off(skb, host, packet, frontend, backend),
        }
    }
}

pub struct PodIngress;

impl Hook for PodIngress {
    #[inline(always)]
    fn udp<const F: usize>(skb: Skb, host: Host, packet: Packet<F>) -> i32 {
        match reply::fate(host, packet, Backend::LOCAL, skb.received()) {
            Fate::LeftAlone => NEXT,
            Fate::Dropped => DROP,
            Fate::Rewritten(frontend, backend) => actions::to_client(skb, host, packet, frontend, backend),
        }
    }
}

pub struct UplinkEgress;

impl Hook for UplinkEgress {
    #[inline(always)]
    fn udp<const F: usize>(skb: Skb, host: Host, packet: Packet<F>) -> i32 {
        match reply::fate(host, packet, Backend::LOCAL, skb.received()) {
            Fate::LeftAlone => {
                own_flow::note(host, packet);
                NEXT
            }
            Fate::Dropped => DROP,
            Fate::Rewritten(frontend, backend) => {
                observe::carried(host, packet, Decision::Replied, frontend.id, backend.id);
                if skb.rewrite(packet, End::Source, frontend.address, frontend.port, 0) {
                    NEXT
                } else {
                    actions::drop(packet, DropReason::KernelError, frontend.id, backend.id)
                }
            }
        }
    }
}

pub struct HandOffIngress;

impl Hook for HandOffIngress {
    /// Anything else that came this way would reach the node past its firewall.
    const OTHERWISE: i32 = DROP;

    #[inline(always)]
    fn udp<const F: usize>(skb: Skb, host: Host, packet: Packet<F>) -> i32 {
        let mut macs = [0; 3];
        let (Some((vni, sender)), true) = (skb.tunnel_origin(), skb.load(0, &mut macs, 12)) else {
            return actions::drop(packet, DropReason::KernelError, 0, 0);
        };
        let node = maps::get(&maps::NODES, &sender).filter(|node| node.ifindex != 0);
        let Some(uplink) = node.and_then(|node| host.uplink(node.ifindex)) else {
            return actions::drop(packet, DropReason::HandOffNotFromNode, 0, 0);
        };
        let Some((frontend, backend)) = Envelope::from_macs(vni, macs).open(host, packet, skb.received())
        else {
            return DROP;
        };
        if actions::deliver(skb, host, packet, frontend, backend, false) == DROP
            || !skb.store_macs(&uplink.mac, 6)
        {
            return DROP;
        }
        // `rp_filter` would drop a client's packet that seems to come from this device.
        skb.arrive_on(uplink.ifindex)
    }
}
