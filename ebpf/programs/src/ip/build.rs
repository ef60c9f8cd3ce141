//! Writing new headers: for a tunnel, an ICMP message, a fragment, or a segment of a GSO packet.

use core::cell::Cell;

use ulb_layout::{Address, Endpoint};

use super::checksum::fold;
use super::header::{IpHeader, PROTOCOL_FRAGMENT, PROTOCOL_UDP, UDP, V4};

/// The TTL of the packets that ulb makes.
pub const DEFAULT_TTL: u8 = 64;

impl<'a, const F: usize> IpHeader<'a, F> {
    /// The length of a fragment's headers. IPv6's fragment header takes the place of the transport header.
    pub const OF_FRAGMENT: usize = if F == V4 { Self::LENGTH } else { Self::LENGTH + 8 };

    /// Writes IP and UDP headers, with no UDP checksum.
    #[inline(always)]
    pub fn build_udp(self, source: Endpoint, destination: Endpoint, payload: u32, class: u8, id: u16) {
        let length = (payload + UDP as u32) as u16;
        self.build([source.address, destination.address], length, [PROTOCOL_UDP, DEFAULT_TTL, class], id);
        self.write(Self::LENGTH, u32::from(source.port().0) | u32::from(destination.port().0) << 16);
        self.write(Self::LENGTH + 4, u32::from(length.to_be()));
    }

    /// Copies IP and UDP headers that don't overlap these.
    #[inline(always)]
    pub fn copy_from(self, other: Self) {
        (0..Self::WITH_UDP / 4).for_each(|word| self.write(4 * word, other.read::<u32>(4 * word)));
    }

    /// Writes an IP header with DF clear, for `length` bytes behind it.
    #[inline(always)]
    pub fn build(
        self,
        [source, destination]: [Address; 2],
        length: u16,
        [protocol, ttl, class]: [u8; 3],
        id: u16,
    ) {
        if F == V4 {
            let words = [
                0x45 | u32::from(class) << 8 | u32::from((length + Self::LENGTH as u16).to_be()) << 16,
                u32::from(id),
                u32::from(ttl) | u32::from(protocol) << 8,
                source.v4_word(),
                destination.v4_word(),
            ];
            let [first, id, ttl, from, to] = words.map(u64::from);
            self.write(0, first | id << 32);
            self.write(8, ttl as u32 | u32::from(!fold(first + id + ttl + from + to)) << 16);
            self.write(12, from | to << 32);
        } else {
            self.write(0, (6 << 28 | u32::from(class) << 20).to_be());
            self.write(4, u32::from(length.to_be()) | u32::from(protocol) << 16 | u32::from(ttl) << 24);
            self.write(8, source.0[0]);
            self.write(16, source.0[1]);
            self.write(24, destination.0[0]);
            self.write(32, destination.0[1]);
        }
    }

    /// Makes these the headers of a fragment with `length` bytes of data and no options, and returns them.
    /// `place` is its offset, plus 1 if more fragments follow. An IPv4 header keeps its id and protocol.
    #[inline(always)]
    pub fn build_fragment(self, length: u16, place: u16, id: u32, protocol: u8) -> &'a [Cell<u8>] {
        self.set_total_length(Self::OF_FRAGMENT as u16 + length);
        if F == V4 {
            self.write(0, 0x45_u8);
            self.write(6, (place >> 3 | (place & 1) << 13).to_be());
            self.write(10, 0_u16);
            self.write(10, !fold(self.header_sum()));
        } else {
            self.write(6, PROTOCOL_FRAGMENT);
            self.write(Self::LENGTH, u32::from(protocol) | u32::from(place.to_be()) << 16);
            self.write(Self::LENGTH + 4, id);
        }
        &self.bytes()[..Self::OF_FRAGMENT]
    }

    /// Gives the UDP header this length and a partial checksum, and returns its two words.
    #[inline(always)]
    pub fn build_segment(self, length: u16) -> [u32; 2] {
        self.write(Self::LENGTH + 4, length.to_be());
        self.write(Self::UDP_CHECKSUM, fold(self.pseudo_header_sum()));
        [self.read(Self::LENGTH), self.read(Self::LENGTH + 4)]
    }

    /// It does not update IPv4's checksum.
    #[inline(always)]
    pub fn set_total_length(self, length: u16) {
        if F == V4 {
            self.write(2, length.to_be());
        } else {
            self.write(4, (length - Self::LENGTH as u16).to_be());
        }
    }
}
