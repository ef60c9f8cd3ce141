//! The decisions about snapshots on disk: which associations to save, and which backends to wait for after a restore.

mod awaited;
mod changes;

pub use self::awaited::{AWAIT_BACKENDS, AwaitedBackends};
pub use self::changes::{Marks, fingerprint, is_bloated};
