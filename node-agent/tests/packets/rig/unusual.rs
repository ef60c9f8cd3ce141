//! Fragments and ICMP errors, as IP packets. `etherparse` makes their headers.

use std::net::IpAddr;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{
    Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header,
};

use super::Datagram;

impl Datagram {
    /// The first has up to the UDP header, and the second the payload. In IPv6, options come after the
    /// fragment header.
    pub fn fragments(&self) -> [Vec<u8>; 2] {
        self.fragments_split_at(0)
    }

    /// The first also has this much of the payload, which is a multiple of 8.
    pub fn fragments_split_at(&self, length: usize) -> [Vec<u8>; 2] {
        let packet = self.packet();
        [false, true].map(|is_last| {
            let part = |data: &[u8]| {
                let (first, last) = data.split_at(data.len() - self.payload.len() + length);
                let offset = (if is_last { first.len() as u16 / 8 } else { 0 }).try_into().unwrap();
                (offset, if is_last { last } else { first }.to_vec())
            };
            if self.from.is_ipv4() {
                let (mut ip, data) = Ipv4Header::from_slice(&packet).unwrap();
                let (offset, part) = part(data);
                (ip.fragment_offset, ip.more_fragments, ip.dont_fragment) = (offset, !is_last, false);
                ip.set_payload_len(part.len()).unwrap();
                ip.header_checksum = ip.calc_header_checksum();
                return [&ip.to_bytes()[..], &part].concat();
            }
            let (mut ip, data) = Ipv6Header::from_slice(&packet).unwrap();
            let (offset, part) = part(data);
            let header = Ipv6FragmentHeader::new(ip.next_header, offset, !is_last, self.id.into());
            ip.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
            ip.set_payload_length(Ipv6FragmentHeader::LEN + part.len()).unwrap();
            [&ip.to_bytes()[..], &header.to_bytes(), &part].concat()
        })
    }

    /// The "port unreachable" that `reporter` sends about it.
    pub fn port_unreachable(&self, reporter: IpAddr, ttl: u8) -> Vec<u8> {
        let kinds =
            (DestUnreachableHeader::Port, Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Port));
        self.error(reporter, ttl, kinds, self.packet())
    }

    /// The "too big" that `reporter` sends about it, which quotes its first `quoted` bytes.
    pub fn too_big(&self, reporter: IpAddr, ttl: u8, mtu: usize, quoted: usize) -> Vec<u8> {
        let v4 = DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: mtu as u16 };
        self.error(
            reporter,
            ttl,
            (v4, Icmpv6Type::PacketTooBig { mtu: mtu as u32 }),
            self.packet()[..quoted].to_vec(),
        )
    }

    fn error(
        &self,
        reporter: IpAddr,
        ttl: u8,
        (v4, v6): (DestUnreachableHeader, Icmpv6Type),
        quote: Vec<u8>,
    ) -> Vec<u8> {
        let length = 8 + quote.len() as u16;
        let headers = match (reporter, self.from.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip =
                    Ipv4Header::new(length, ttl, IpNumber::ICMP, from.octets(), to.octets()).unwrap();
                ip.header_checksum = ip.calc_header_checksum();
                let kind = Icmpv4Type::DestinationUnreachable(v4);
                [&ip.to_bytes()[..], &Icmpv4Header::with_checksum(kind, &quote).to_bytes()].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    payload_length: length,
                    next_header: IpNumber::IPV6_ICMP,
                    hop_limit: ttl,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                let icmp = Icmpv6Header::with_checksum(v6, ip.source, ip.destination, &quote).unwrap();
                [&ip.to_bytes()[..], &icmp.to_bytes()].concat()
            }
            _ => panic!("{reporter} is of another family than {self:?}"),
        };
        [headers, quote].concat()
    }
}
