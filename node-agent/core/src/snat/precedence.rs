//! Which of two mappings stands. Every node must decide alike, in whichever order it hears of them.
//!
//! The later one wins: its home knew the earlier one to be over, and the server has seen it last. An imported mapping
//! never displaces another.

use ulb_layout::snat::{Holder, Mapping};

/// Whether a client that has `held` should have `offered` instead.
pub fn replaces(offered: &Mapping, held: &Mapping) -> bool {
    offered.made_at != 0 && (offered.made_at, offered.mapped()) > (held.made_at, held.mapped())
}

/// Whether a port that has `held` should have `offered` instead.
pub fn takes_port(offered: &Holder, held: &Holder) -> bool {
    let rank = |holder: &Holder| (holder.made_at, holder.client.client());
    offered.client == held.client || offered.made_at != 0 && rank(offered) > rank(held)
}
