//! Collections with which a change costs what it touches.

mod diff;
mod shared_map;
mod tally;

pub use self::diff::{Difference, diff};
pub use self::shared_map::SharedMap;
pub use self::tally::{Sign, Tally};
