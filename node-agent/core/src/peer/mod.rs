//! What the election and replication share: the protocol between agents, and its names for things.
//!
//! A connection starts with a [`Hello`], and then carries the messages of one [`Channel`]. Agents of
//! two releases talk during an upgrade, so a change to any message needs a new [`Protocol`].

pub mod codec;
mod hello;
mod ids;
mod outline;
mod protocol;

use std::time::Duration;

pub use self::hello::{Channel, Hello};
pub(crate) use self::ids::hash_name;
pub use self::ids::{BalancerHash, Copied, CopySource};
pub use self::outline::Outline;
pub use self::protocol::Protocol;

/// In bytes.
pub const MAX_MESSAGE_LENGTH: usize = 1 << 20;
/// The time between heartbeats to another candidate, and between attempts to connect to one.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// The time between heartbeats to all other nodes, of which there may be hundreds.
pub const SLOW_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
