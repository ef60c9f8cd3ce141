//! The steps that SNAT adds to forwarding. Each comes after the MTU check, so that fragments and ICMP errors are made
//! of the sender's own packet.

use ulb_layout::{DropReason, Port};

use super::Forwarder;
use crate::ip::{End, V4};
use crate::tc::context::SkbContext;
use crate::tc::nat;
use crate::tc::skb::Skb;
use crate::verifier::non_null;

impl Forwarder<'_> {
    #[inline(always)]
    fn has_snat(&self) -> bool {
        self.ctx.forwarding.translated.port() != Port::NONE
    }

    /// A reply that follows an earlier decision, as a fragment does, still has the mapped address in its flow.
    #[inline(always)]
    pub(super) fn address_flow_to_client(&mut self) {
        if self.has_snat() {
            self.ctx.packet.flow.destination = self.ctx.forwarding.translated;
        }
    }

    #[inline(always)]
    pub(super) fn snat(&mut self) -> Result<(), DropReason> {
        (!self.has_snat() || ulb_snat(self.skb, self.ctx)).then_some(()).ok_or(DropReason::KernelError)
    }

    #[inline(always)]
    pub(super) fn reverse_snat(&mut self) -> Result<(), DropReason> {
        (!self.has_snat() || ulb_reverse_snat(self.skb, self.ctx))
            .then_some(())
            .ok_or(DropReason::KernelError)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_snat(skb: &Skb, ctx: &mut SkbContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let mapped = ctx.forwarding.translated;
    (!ctx.headers.is_fragment() || shift_fragment_id(skb, ctx, mapped.port().number()))
        && nat::rewrite(skb, ctx, End::Source, mapped, 0)
}

/// Clients that count their ids alike now share a source address, and the server would mix up their fragments.
#[inline(always)]
fn shift_fragment_id(skb: &Skb, ctx: &SkbContext, by: u16) -> bool {
    if ctx.headers.v4 {
        // The rewrite stores the header.
        ctx.headers.ip::<V4>().advance_id(by as i16);
        return true;
    }
    // The fragment header ends with the id. A sender counts in its low half.
    skb.store(ctx.headers.data - 4, &(ctx.headers.id ^ (u32::from(by) << 16).to_be()))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ulb_reverse_snat(skb: &Skb, ctx: &mut SkbContext) -> bool {
    non_null(ctx).is_some_and(|ctx| nat::rewrite(skb, ctx, End::Destination, ctx.forwarding.translated, 0))
}
