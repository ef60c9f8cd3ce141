//! An announce-only BGP speaker's decisions.
//!
//! [`Targets`] says which sessions to run, and a [`Session`] runs one. It keeps nothing that a router sends.

mod backoff;
mod failure;
mod path;
mod rib;
mod session;
mod status;
mod targets;
#[cfg(test)]
mod tests;
mod wire;

pub use self::failure::ConnectError;
pub use self::path::{Identity, Path};
pub use self::session::{Action, BfdReport, Session};
pub use self::status::{BfdState, SessionState, SessionStatus};
pub use self::targets::{Endpoint, Target, Targets, Unusable};

pub const PORT: u16 = 179;
