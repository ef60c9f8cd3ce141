//! NAT on a packet's headers, with incremental checksum updates (RFC 1624).

use ulb_layout::{Address, Endpoint, Port};

use super::checksum::{fold, minus};
use super::header::{End, IpHeader, V4};

impl<const F: usize> IpHeader<'_, F> {
    /// Changes one end's address and port, and takes `hops` off the TTL. The UDP checksum must be complete,
    /// and not a partial one that awaits offloading.
    #[inline(always)]
    pub fn rewrite(self, end: End, address: Address, port: Port, hops: u8) {
        let lost = self.rewrite_address(end, address, hops);
        self.update_udp_checksum(lost + self.replace_port(end, port));
    }

    /// As [`Self::rewrite`] of each end, with one update of each checksum.
    #[inline(always)]
    pub fn rewrite_both(self, source: &Endpoint, destination: &Endpoint, hops: u8) {
        let lost = self.replace_address(End::Source, source.address)
            + self.replace_address(End::Destination, destination.address);
        self.update_ttl_and_checksum(lost, hops);
        let lost = lost + self.replace_port(End::Source, source.port());
        self.update_udp_checksum(lost + self.replace_port(End::Destination, destination.port()));
    }

    /// Returns by how much the sum fell, and leaves the checksums to the caller.
    #[inline(always)]
    fn replace_port(self, end: End, port: Port) -> u64 {
        let lost = u64::from(self.port(end).0) + u64::from(!port.0);
        self.write(Self::port_offset(end), port.0);
        lost
    }

    #[inline(always)]
    pub(super) fn update_udp_checksum(self, lost: u64) {
        let checksum = self.read::<u16>(Self::UDP_CHECKSUM);
        // Zero means "no checksum", and `fold` spells a computed zero as 0xFFFF.
        if checksum != 0 {
            self.write(Self::UDP_CHECKSUM, fold(u64::from(checksum) + lost));
        }
    }

    /// The IP header's part of [`Self::rewrite`]. Returns by how much the sum of the addresses fell.
    #[inline(always)]
    pub fn rewrite_address(self, end: End, address: Address, hops: u8) -> u64 {
        let lost = self.replace_address(end, address);
        self.update_ttl_and_checksum(lost, hops);
        lost
    }

    /// As [`Self::replace_port`].
    #[inline(always)]
    fn replace_address(self, end: End, address: Address) -> u64 {
        let lost = Self::sum_of(self.address(end)) + minus(Self::sum_of(address));
        let offset = Self::address_offset(end);
        if F == V4 {
            self.write(offset, address.v4_word());
        } else {
            self.write(offset, address.0[0]);
            self.write(offset + 8, address.0[1]);
        }
        lost
    }

    /// Makes the IP header that of an answer, with this TTL.
    #[inline(always)]
    pub fn swap_addresses(self, ttl: u8) {
        let (source, destination) = (self.address(End::Source), self.address(End::Destination));
        self.rewrite_address(End::Source, destination, 0);
        self.rewrite_address(End::Destination, source, self.ttl());
        self.write(Self::TTL, ttl);
        self.update_ttl_and_checksum(minus(ttl.into()), 0);
    }

    #[inline(always)]
    pub fn decrement_ttl(self, hops: u8) {
        self.update_ttl_and_checksum(0, hops);
    }

    #[inline(always)]
    pub(super) fn update_ttl_and_checksum(self, lost: u64, hops: u8) {
        self.write(Self::TTL, self.ttl().wrapping_sub(hops));
        if F == V4 {
            // Adding one before the fold and taking it off after spells a computed zero as 0.
            let checksum = fold(u64::from(self.read::<u16>(10)) + lost + u64::from(hops) + 1);
            self.write(10, checksum.wrapping_sub(1));
        }
    }
}
