//! Map layouts and wire formats that the kernel programs and the agent share.
//!
//! Maps are pinned and outlive the agent, so any change to what these bytes mean needs a new
//! [`VERSION`] and a migration.
//!
//! A map can hold any bytes, so no field is an `enum`. A field with a few values is either a newtype with
//! a constant for each, or private behind a method that returns an `enum`.

#![deny(unsafe_code)]
#![no_std]

mod address;
mod backend;
pub mod client_rate;
pub mod connection_id;
mod frontend;
mod group;
pub mod hand_off;
mod hash;
pub mod held;
mod homes;
mod host;
mod ids;
pub mod learned_ids;
pub mod loads;
mod next_hop;
mod observe;
mod prefix;
pub mod proxy_protocol;
mod recent;
#[cfg(not(target_arch = "bpf"))]
pub mod scan;
mod shards;
pub mod snat;
pub mod spill;
pub mod table;
mod update;

pub use address::{Address, Endpoint, Flow, Port};
pub use backend::{Backend, Location, MAX_PORTS, PodLink, PodVeth, Sender};
pub use frontend::{Frontend, FrontendFlags, OwnFlow};
pub use group::{BackendGroup, PICKS_PER_PAGE, Page, PageKey, Scheduler};
pub use hash::mix;
pub use homes::{Arrivals, HomeFlags, HomeSet, MAX_HOMES, Vip, VipFlags};
pub use host::{
    AGENTS_PRIORITY, Features, GROUP_SLOTS, HINTS, HandOffSettings, Host, LOOPBACK, Trace, UPLINK_SLOTS,
    Uplink, UplinkMode, hint_slot, owner_hint_slot,
};
pub use ids::{BackendId, FrontendId, GroupId};
pub use next_hop::{Hop, Mac, MacPair, NodeRoute};
pub use observe::{
    BackendCounters, ClosedPort, Decision, DropReason, GroupCounters, Swept, TraceEvent, TraceMask,
};
pub use prefix::{PortOwner, PortPrefix, Prefix};
pub use recent::{Delivery, PortStamp, RECENT_SLOTS, RecentSlot, UntranslatedReply};
pub use shards::{BackendShard, SHARDS};
pub use update::{TableUpdate, UpdateFlags};

/// Maps are pinned in a folder named for this.
pub const VERSION: u32 = 1;

/// The largest capacity of an association table. An array map holds under 4 GiB.
pub const MAX_ASSOCIATIONS: u32 = 1 << 25;

const _: () = assert!(cfg!(target_endian = "little"), "ulb's word tricks assume a little-endian host");
