//! SNAT's part in a decision on a TC hook.

use ulb_decide::Verdict;
use ulb_layout::{FrontendFlags, Location};

use super::context::SkbContext;
use super::decide::{operation, ulb_choose_reply_path};
use super::forwarding::Operation;
use crate::verifier::{Done, non_null};
use crate::{maps, snat};

/// Adds the client's mapping to a forwarding that needs one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_add_mapping(ctx: &mut SkbContext) -> Done {
    let Some(ctx) = non_null(ctx) else { return Done::Done };
    if ctx.forwarding.operation == Operation::ToBackend
        && maps::frontend(ctx.packet.frontend).is_some_and(|it| it.has(FrontendFlags::SNAT))
        && maps::backend(ctx.packet.backend).is_some_and(|it| matches!(it.location(), Location::Outside(_)))
    {
        let verdict = snat::map_client(&mut ctx.packet);
        ctx.set_operation(operation(verdict, Operation::ToBackend, Operation::ClientToHome));
        if verdict == Verdict::Forward {
            ctx.forwarding.translated = ctx.packet.mapped;
        }
    }
    Done::Done
}

/// Decides on a packet whose frontend is a SNAT address.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_decide_for_snat_address(ctx: &mut SkbContext) -> Done {
    let Some(ctx) = non_null(ctx) else { return Done::Done };
    match snat::decide_on_reply(&mut ctx.packet) {
        // It travels unchanged, as a client's packet does, and comes to this function on the other node.
        Verdict::AskHome => ctx.set_operation(Operation::ClientToHome),
        verdict => {
            ulb_choose_reply_path(ctx, verdict, false);
            if verdict == Verdict::Forward {
                ctx.forwarding.translated = ctx.packet.flow.destination;
            }
        }
    }
    Done::Done
}
