//! From desired state to the writes that bring the maps there. Start at [`Planner::plan`].

mod aliases;
mod changes;
mod claims;
mod conflicts;
mod derived;
mod draft;
mod groups;
mod host;
mod host_planner;
mod ids;
mod indexes;
mod kept;
mod needs;
mod octet_routes;
mod output;
mod own_ports;
mod placer;
mod planner;
mod pod_link;
pub mod redirect;
mod shares;
mod take_over;
mod touched;
mod transfer;
mod vips;

pub use self::conflicts::Refusal;
pub use self::groups::Capacity;
pub use self::host::{HandOffDevice, hand_off_address};
pub use self::ids::Retired;
pub use self::output::{Placed, PlacedBackend, PlacedBalancers, PlacedGroup, Plan};
pub use self::planner::Planner;
pub use self::transfer::Transfer;
pub use crate::family::Family;
