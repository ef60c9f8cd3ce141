//! The verbs that `ulb-agent` and `kubectl ulb` share.
//!
//! A [`Verb`] is both a command line and a [`wire::Request`]. Each agent answers with
//! [`wire::Record`]s, and a [`Printer`] merges and prints those of all nodes.

#![forbid(unsafe_code)]

pub mod answers;
pub mod archive;
pub mod check;
mod filter;
mod held_id;
mod hex;
mod name;
mod print;
#[cfg(test)]
mod public_names;
mod sender;
pub mod snapshot;
mod text;
mod verb;
pub mod wire;

pub use filter::{Clients, Filter};
pub use held_id::HeldId;
pub use hex::Hex;
pub use name::{BalancerName, Kind};
pub use print::{BalancerList, Format, Listed, Printer};
pub use sender::Sender;
pub use verb::{Associations, Explain, Forget, Import, Rebalance, Status, Trace, Verb};

/// Turns a broken pipe into success, because a reader such as `head` may stop early.
pub fn ignoring_closed_output(result: anyhow::Result<()>) -> anyhow::Result<()> {
    let is_closed = |error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe;
    result.or_else(|error| if error.downcast_ref().is_some_and(is_closed) { Ok(()) } else { Err(error) })
}
