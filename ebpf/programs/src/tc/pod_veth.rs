//! `delivery: Redirect`: putting a client's packet into its pod's network namespace, past routing and netfilter.

use aya_ebpf::macros::map;
use aya_ebpf::maps::DevMapHash;
use ulb_layout::{Decision, DropReason, PodVeth};

use super::action::TcAction;
use super::context::{Kind, SkbContext};
use super::headers::with_ip_header;
use super::skb::Skb;
use crate::maps::{self, HostRef};
use crate::observe;
use crate::verifier::non_null;

/// By backend id. The kernel removes an entry when its device goes, so even with no agent running, a new pod that
/// gets the same interface index or address gets none of the old one's packets.
#[map]
static POD_VETHS: DevMapHash = DevMapHash::pinned(PodVeth::MOST, 0);

/// Sends a packet that has had its DNAT to the context's backend. It must fit the MTU, and have a hop left.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_enter_pod(skb: &Skb, ctx: &mut SkbContext) -> TcAction {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return TcAction::Drop };
    let id = ctx.packet.backend;
    let Some((veth, _)) = maps::backend(id)
        .and_then(|backend| backend.get().redirect())
        .filter(|(veth, _)| POD_VETHS.get_ifindex(id.into()) == Some(veth.ifindex))
    else {
        observe::drop(&mut ctx.packet, DropReason::BackendAbsent);
        return TcAction::Drop;
    };
    if !skb.set_macs(veth.macs) || !skb.is_for_this_host() && !skb.take_as_for_this_host() {
        observe::drop(&mut ctx.packet, DropReason::KernelError);
        return TcAction::Drop;
    }
    if ctx.kind == Kind::Udp {
        observe::trace_packet(host, Decision::Redirected, &mut ctx.packet);
    }
    // Only the veth's own transmit path finishes the work of an offload that the pod's link has turned off.
    if ctx.is_offloaded { skb.redirect(veth.ifindex) } else { skb.redirect_to_peer(veth.ifindex) }
}

/// As [`ulb_enter_pod`], for a packet that XDP has delivered. That leaves the TTL alone.
#[inline(always)]
pub fn enter_after_xdp(skb: &Skb, ctx: &mut SkbContext) -> TcAction {
    skb.remove_vlan_tag();
    ctx.is_offloaded = skb.gso_size() != 0;
    let is_stored = with_ip_header!(ctx.headers, |ip| {
        ip.decrement_ttl(1);
        skb.store_header(ctx.headers.start, ip.ip_bytes())
    });
    if is_stored { ulb_enter_pod(skb, ctx) } else { TcAction::Drop }
}
