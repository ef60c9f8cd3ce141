//! The agent's decisions about SNAT: which ports a node hands out, which of two mappings stands, and when a port is
//! free again. [`ulb_layout::snat`] has the maps.

mod precedence;
mod release;
mod shares;

pub use self::precedence::{replaces, takes_port};
pub use self::release::{PortState, REST, Release, Releaser, RestingPort};
pub use self::shares::{CommonPorts, PortShare, pool};
