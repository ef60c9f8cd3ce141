//! Changing a packet's lengths, with incremental checksum updates.

use ulb_layout::proxy_protocol;

use super::checksum::{fold, minus};
use super::header::{IpHeader, V4};

impl<const F: usize> IpHeader<'_, F> {
    /// The length of the PROXY header.
    pub const PROXY: usize = proxy_protocol::length(F == V4) as usize;

    /// Changes the IP packet's length.
    #[inline(always)]
    pub fn grow(self, bytes: i16) {
        self.add_to_ip_field(if F == V4 { 2 } else { 4 }, bytes);
    }

    /// Changes the datagram's length, and not its checksum. Returns by how much the length's sum fell.
    #[inline(always)]
    pub fn grow_udp(self, bytes: i16) -> u64 {
        self.add_to_field(Self::LENGTH + 4, bytes)
    }

    /// Makes both headers fit a payload that has gained a PROXY header with this sum. The UDP checksum must be
    /// complete.
    #[inline(always)]
    pub fn include_proxy_header(self, sum: u64) {
        self.change_payload(Self::PROXY as i16, minus(sum));
    }

    /// The reverse of [`Self::include_proxy_header`].
    #[inline(always)]
    pub fn exclude_proxy_header(self, sum: u64) {
        self.change_payload(-(Self::PROXY as i16), sum);
    }

    #[inline(always)]
    fn change_payload(self, bytes: i16, lost: u64) {
        self.grow(bytes);
        // The pseudo-header has the length too.
        self.update_udp_checksum(lost + 2 * self.grow_udp(bytes));
    }

    /// For IPv4, whose offset counts units of 8 bytes.
    #[inline(always)]
    pub fn advance_fragment_offset(self, bytes: i16) {
        self.add_to_ip_field(6, bytes / 8);
    }

    /// For IPv4.
    #[inline(always)]
    pub fn advance_id(self, by: i16) {
        self.add_to_ip_field(4, by);
    }

    #[inline(always)]
    fn add_to_ip_field(self, offset: usize, amount: i16) {
        self.update_ttl_and_checksum(self.add_to_field(offset, amount), 0);
    }

    /// Returns by how much the field's sum fell.
    #[inline(always)]
    fn add_to_field(self, offset: usize, amount: i16) -> u64 {
        let old = self.read::<u16>(offset);
        let new = u16::from_be(old).wrapping_add_signed(amount).to_be();
        self.write(offset, new);
        fold(u64::from(old) + u64::from(!new)).into()
    }
}
