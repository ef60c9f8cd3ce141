//! What happens to a client's packet. XDP, TC and `explain` all run this code.
//!
//! 1. [`steer`] filters the packet, and looks for its association.
//! 2. [`place_new_client`] picks a backend for a packet that has none. For a backend's own port,
//!    [`steer_by_port`] does instead.
//! 3. [`path_to`] says how the packet gets to that backend, and [`dnat_port`] to which port.
//!
//! Nothing here reads a map or changes a packet. The caller does that, behind the trait [`Datapath`].

#![no_std]
#![forbid(unsafe_code)]

mod context;
mod datapath;
mod own_ports;
mod path;
mod steer;

pub use context::{PacketContext, PacketFlags, Verdict};
pub use datapath::{Datapath, Reason};
pub use own_ports::{PortOwners, owner_is_enough, steer_by_port};
pub use path::{Path, dnat_port, path_to, route_to_node};
pub use steer::{association_is_enough, place_new_client, refreshed, steer};
