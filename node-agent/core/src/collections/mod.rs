//! Collections with which a change costs what it touches.

mod diff;
mod id_set;
mod shared_map;
mod tally;

pub use self::diff::{Difference, diff};
pub use self::id_set::IdSet;
pub use self::shared_map::SharedMap;
pub use self::tally::{Sign, Tally};
