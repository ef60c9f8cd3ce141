//! How nodes' association tables come to agree.
//!
//! A node follows a peer's changes as they happen. To get what came before, it sends a [`Digest`] of
//! its table and the peer sends what is missing: a catch-up. The [`Replicator`] merges all that arrives.

mod digest;
mod entry;
mod groups;
mod messages;
mod replicator;
mod table;
mod tombstones;

pub use self::digest::Digest;
pub use self::entry::Entry;
pub use self::groups::ReplicatedGroups;
pub use self::messages::{MAX_BATCH, Request, Response};
pub use self::replicator::{MergeEffects, Replicator, removal_batches};
pub use self::table::{Insertion, ReplicaTable};
