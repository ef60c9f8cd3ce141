//! When a port that its client no longer has is free again.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ulb_layout::snat::{Holder, PortKey};

/// In ticks: how long a freed port rests, as RFC 6888 asks.
pub const REST: u32 = 120;

/// A port that no client has, and none may get yet. A node that joins has seen no association end, so it is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RestingPort {
    pub server: IpAddr,
    pub mapped: SocketAddr,
    /// A tick.
    pub since: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// The client's association and its mapping both lead to the port.
    InUse,
    Unused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Keep,
    /// End the mapping, and start the rest.
    Rest,
    Free,
}

/// A port is claimed a moment before it is in use, so it starts to rest only if two sweeps in a row find it unused.
#[derive(Default)]
pub struct Releaser {
    unused_before: BTreeSet<PortKey>,
    unused: BTreeSet<PortKey>,
}

impl Releaser {
    pub fn decide(&mut self, port: &PortKey, holder: &Holder, state: PortState, now: u32) -> Release {
        match (holder.freed_at, state) {
            (0, PortState::InUse) => Release::Keep,
            (0, PortState::Unused) if self.unused_before.contains(port) => Release::Rest,
            (0, PortState::Unused) => {
                self.unused.insert(*port);
                Release::Keep
            }
            (freed_at, _) if now.saturating_sub(freed_at) > REST => Release::Free,
            _ => Release::Keep,
        }
    }

    pub fn end_sweep(&mut self) {
        self.unused_before = std::mem::take(&mut self.unused);
    }
}
