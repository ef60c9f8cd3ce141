//! Who has just sent to this node, and to which backend ulb delivered it.
//!
//! A reply record is found only by the address and port from which a backend should answer. This index
//! finds it by the client alone, for a reply that comes from elsewhere. It is a cache: senders share slots.

use ulb_layout::table::Key;
use ulb_layout::{Delivery, Endpoint, OwnFlow, Port, RecentSlot};

use crate::maps::{self, HostRef};

/// In ticks: how long a copy of an association may take to come. A home's agent may be down for half of that.
const LONGEST_REPLICATION: u32 = 64;

/// A sender's slot. Other CPUs write to it, so no reference to it is made.
#[derive(Clone, Copy)]
pub struct Recent {
    slot: *mut RecentSlot,
    hash: u64,
}

macro_rules! field {
    ($recent:expr, $field:ident) => {
        // SAFETY: a field of a map's value, in which any bytes are valid.
        unsafe { (&raw const (*$recent.slot).$field).read_volatile() }
    };
    ($recent:expr, $field:ident = $value:expr) => {{
        let value = $value;
        // A store would take the cache line from other CPUs.
        if field!($recent, $field) != value {
            // SAFETY: as above.
            unsafe { (&raw mut (*$recent.slot).$field).write_volatile(value) }
        }
    }};
}

impl Recent {
    #[inline(always)]
    pub fn of(host: HostRef, sender: &Endpoint) -> Option<Self> {
        Self::with_port(host, sender, sender.port())
    }

    /// The slot of the sender's address with another port. Under affinity by address, that is port 0.
    #[inline(always)]
    pub fn with_port(host: HostRef, sender: &Endpoint, port: Port) -> Option<Self> {
        let hash = Key::<3>::association(0, sender.address, port).hash(host.secret());
        Some(Self { slot: maps::RECENT_SENDERS.get_ptr_mut(RecentSlot::index(hash))?, hash })
    }

    /// Starts to fetch the slot, so that its cache miss overlaps other work.
    #[inline(always)]
    pub fn prefetch(self) {
        field!(self, check);
    }

    #[inline(always)]
    pub fn note_delivery(self, delivery: Delivery) {
        field!(self, delivery = delivery);
        field!(self, check = self.hash ^ delivery.0);
    }

    /// The delivery of this sender's last packet, if that was within the last few seconds.
    #[inline(always)]
    pub fn delivery(self, host: HostRef) -> Option<Delivery> {
        let delivery = field!(self, delivery);
        (field!(self, check) == self.hash ^ delivery.0 && host.is_just_now(delivery.tick()))
            .then_some(delivery)
    }

    /// Whether the sender may have an association of which this node has no copy yet. It errs only toward
    /// yes, since it counts a delivery for any sender of the slot.
    #[inline(always)]
    pub fn may_await_copy(self, host: HostRef) -> bool {
        let tick = field!(self, delivery).tick();
        tick != 0 && (host.is_just_now(tick) || host.tick().wrapping_sub(tick) <= LONGEST_REPLICATION)
    }

    /// Notes a packet that was for no balancer.
    #[inline(always)]
    pub fn note_other_traffic(self, host: HostRef) {
        field!(self, other_sender = self.hash as u32);
        field!(self, other_at = host.tick());
    }

    /// Whether something other than a backend may owe the sender an answer. A sender that has just lost its
    /// slot to another still counts.
    #[inline(always)]
    pub fn may_have_other_traffic(self, host: HostRef) -> bool {
        let tick = field!(self, other_at);
        tick != 0 && host.is_just_now(tick)
            || field!(self, other_sender) == self.hash as u32 && OwnFlow::is_open(tick, host.tick())
    }
}
