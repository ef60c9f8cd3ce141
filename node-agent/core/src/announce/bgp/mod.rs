//! An announce-only BGP speaker's decisions.

mod status;

pub use self::status::{BfdState, SessionState, SessionStatus};
