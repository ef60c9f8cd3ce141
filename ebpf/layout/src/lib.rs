//! Map layouts and wire formats that the kernel programs and the agent share.
//!
//! Maps are pinned and outlive the agent, so any change to what these bytes mean needs a new
//! [`VERSION`] and a migration.

#![no_std]

mod address;
mod config;
pub mod connection_id;
pub mod hand_off;
mod homes;
mod host;
mod observe;
mod record;
#[cfg(not(target_arch = "bpf"))]
pub mod scan;
pub mod table;

pub use address::{Address, Endpoint, Port};
pub use config::*;
pub use homes::{Arrivals, Homes, MAX_HOMES, Vip};
pub use host::{HINTS, HandOffSettings, Host, POOL_SLOTS, Trace, UPLINK_SLOTS, Uplink, hint_slot};
pub use observe::{BackendCounters, Decision, DropReason, PoolCounters, Swept, TraceEvent};
pub use record::Record;

/// Maps are pinned in a folder named for this.
pub const VERSION: u32 = 1;

/// The largest capacity of an association table. An array map holds under 4 GiB.
pub const MAX_ASSOCIATIONS: u32 = 1 << 25;

const _: () = assert!(cfg!(target_endian = "little"), "ulb's word tricks assume a little-endian host");
