//! The decisions about snapshots on disk: which associations to save, and which backends to wait for after a restore.

mod awaited;
mod changes;

pub use self::awaited::AwaitedBackends;
pub use self::changes::{Marks, PERIOD_SHIFT, fingerprint, is_bloated};
