//! Bidirectional Forwarding Detection (RFC 5880) in asynchronous mode, without echo or authentication.

mod packet;
mod session;
#[cfg(test)]
mod tests;
mod timers;

pub use self::packet::{ControlPacket, Diagnostic, Discard};
pub use self::session::{NotUp, Session};
pub use super::bgp::BfdState;

/// RFC 5881.
pub const SINGLE_HOP_PORT: u16 = 3784;
/// RFC 5883.
pub const MULTIHOP_PORT: u16 = 4784;
