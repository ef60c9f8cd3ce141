//! The agent's side of SNAT's mappings: reading them, taking over others', and freeing their ports.

mod mappings;
mod sweep;
mod upkeep;

pub use self::mappings::{adopt, portable};
pub use self::sweep::{PortSweeper, PortUsage};
pub(super) use self::upkeep::PortUpkeep;
