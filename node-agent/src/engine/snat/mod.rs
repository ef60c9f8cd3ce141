//! The agent's side of SNAT's mappings: reading them, taking over others', and freeing their ports.

mod mappings;
mod resting;
mod sweep;
mod upkeep;

pub use self::mappings::{adopt, portable};
pub use self::resting::{rest, resting_ports};
pub use self::sweep::{PortSweeper, PortUsage};
pub(super) use self::upkeep::PortUpkeep;
