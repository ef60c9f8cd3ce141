//! A packet from one backend's own port to another's. It gets reverse NAT, and is then turned round as the node's own
//! packets to a VIP are. So each backend sees the other at the VIP, as its peers outside do.

use ulb_layout::{Decision, DropReason, Location};

use super::{Failure, Forwarder};
use crate::fib::{FibLookup, FibResult};
use crate::maps::{self, HostRef};
use crate::own_client::own_interface;
use crate::tc::action::TcAction;
use crate::tc::context::SkbContext;
use crate::tc::skb::{Mark, Skb};
use crate::verifier::non_null;

impl Forwarder<'_> {
    #[inline(always)]
    pub(super) fn hairpin(&mut self) -> Result<TcAction, Failure> {
        let uplink =
            self.host.uplink(ulb_interface_toward_vip(self.skb, self.ctx)).ok_or(DropReason::NoRoute)?;
        // Another balancer's filters apply.
        let destination = self.ctx.datagram.destination;
        let is_own = maps::frontend(self.ctx.packet.frontend).is_some_and(|it| it.address == destination);
        self.reverse_nat(Decision::Replied, 0)?;
        Ok(self.skb.redirect_past_xdp(uplink.ifindex, if is_own { Mark::HAIRPIN } else { Mark::TURNED }))
    }
}

/// The interface on which `rp_filter` admits a packet that has the VIP as its source, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_interface_toward_vip(skb: &Skb, ctx: &mut SkbContext) -> u32 {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return 0 };
    let Some(backend) = maps::backend(ctx.packet.backend) else { return 0 };
    let (port, vip) = (ctx.packet.flow.source.port(), &ctx.packet.flow.destination);
    if let Some(interface) = own_interface(&vip.address).filter(|it| host.uplink(*it).is_some()) {
        return interface;
    }
    if host.uplink(ctx.ingress).is_some() {
        return ctx.ingress;
    }
    let Location::Local(Some(link)) = backend.reply_location() else { return 0 };
    let mut route = FibLookup::new(backend.address, port, vip, link.ifindex(), ctx.headers_length());
    match route.run(skb, vip.address) {
        FibResult::Resolved | FibResult::NoNeighbour => route.ifindex(),
        FibResult::TooBig | FibResult::NoRoute => 0,
    }
}
