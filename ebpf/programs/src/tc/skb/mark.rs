//! What one of ulb's hooks tells the next one that sees the packet.

use bytemuck::Pod;

use super::fields::Skb;

/// Where in the frame a label lies: in the source MAC address, which every way out overwrites.
const LABEL: u32 = 8;

/// It lies in the skb's `tc_index`, because other programs own the bits of `mark`.
#[derive(Clone, Copy, PartialEq)]
pub struct Mark(u32);

impl Mark {
    pub const NONE: Self = Self(0);
    /// ulb has sent the packet, so the egress hook leaves it alone.
    pub const SENT: Self = Self(0x75b0);
    /// The packet is on its way to a local backend or to the kernel, so the ingress hook leaves it alone.
    pub const DELIVERED: Self = Self(0x75b1);
    /// An injected fragment, or the rest of a GSO packet, whose datagram's forwarding is tracked.
    pub const DECIDED: Self = Self(0x75b2);
    /// An injected ICMP error, whose label names its backend.
    pub const LABELLED: Self = Self(0x75b3);
    /// This node or one of its pods sent the packet to a VIP, and the egress hook has turned it round.
    pub const TURNED: Self = Self(0x75b4);
    /// The same, for a packet from one backend's own port to another's, which has had its reverse NAT.
    pub const HAIRPIN: Self = Self(0x75b5);

    #[inline(always)]
    pub fn is_turned(self) -> bool {
        self == Self::TURNED || self == Self::HAIRPIN
    }
}

impl Skb {
    #[inline(always)]
    pub fn set_mark(&self, mark: Mark) {
        self.set_tc_index(mark.0);
    }

    /// Clears the mark, unless the value is another program's.
    #[inline(always)]
    pub fn take_mark(&self) -> Mark {
        let mark = Mark(self.tc_index());
        if (Mark::SENT.0..=Mark::HAIRPIN.0).contains(&mark.0) {
            self.set_mark(Mark::NONE);
        }
        mark
    }

    /// Sets a mark, and four bytes that go with it.
    #[inline(always)]
    pub fn set_label<T: Pod>(&self, mark: Mark, label: T) -> bool {
        const { assert!(size_of::<T>() == 4) };
        self.set_mark(mark);
        self.store_unsummed(LABEL, &label)
    }

    #[inline(always)]
    pub fn label<T: Pod>(&self) -> Option<T> {
        let mut label = T::zeroed();
        self.load(LABEL, &mut label).then_some(label)
    }
}
