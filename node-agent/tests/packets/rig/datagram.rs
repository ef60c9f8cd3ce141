//! Described packets. `etherparse` makes and checks their bytes, so no checksum code is ulb's.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, UdpHeader};

use super::scene::{UPLINK, link_mac};

pub const ETHERNET: usize = 14;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub ttl: u8,
    /// DSCP and ECN.
    pub class: u8,
    /// IPv4's identification, or IPv6's flow label.
    pub id: u16,
    /// Always false in IPv6.
    pub dont_fragment: bool,
    /// If not, the UDP checksum is zero.
    pub checksummed: bool,
    pub payload: Vec<u8>,
}

impl Datagram {
    pub fn new(from: SocketAddr, to: SocketAddr) -> Self {
        let (dont_fragment, payload) = (from.is_ipv4(), b"hello".to_vec());
        Self { from, to, ttl: 64, class: 0, id: 0x1234, dont_fragment, checksummed: true, payload }
    }

    pub fn with_source(&self, from: SocketAddr) -> Self {
        Self { from, ..self.clone() }
    }

    pub fn with_destination(&self, to: SocketAddr) -> Self {
        Self { to, ..self.clone() }
    }

    pub fn after_a_hop(&self) -> Self {
        Self { ttl: self.ttl - 1, ..self.clone() }
    }

    /// As it arrives on the uplink.
    pub fn frame(&self) -> Vec<u8> {
        self.frame_on(UPLINK)
    }

    pub fn frame_on(&self, ifindex: u32) -> Vec<u8> {
        let ether_type: u16 = if self.from.is_ipv4() { 0x0800 } else { 0x86dd };
        [&link_mac(ifindex)[..], &[2, 9, 9, 9, 9, 9], &ether_type.to_be_bytes(), &self.packet()].concat()
    }

    pub fn udp_checksum(&self) -> u16 {
        let checksum = match (self.from.ip(), self.to.ip()) {
            _ if !self.checksummed => Ok(0),
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                self.bare_udp().calc_checksum_ipv4_raw(from.octets(), to.octets(), &self.payload)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                self.bare_udp().calc_checksum_ipv6_raw(from.octets(), to.octets(), &self.payload)
            }
            _ => panic!("{self:?} mixes families"),
        };
        checksum.unwrap()
    }

    /// Two bytes of payload that give the datagram this UDP checksum.
    pub fn payload_for_checksum(&self, wanted: u16) -> Vec<u8> {
        let blank = Self { payload: vec![0, 0], ..self.clone() }.udp_checksum();
        let word = (u32::from(blank) + 0xffff - u32::from(wanted)) % 0xffff;
        let tuned = Self { payload: (word as u16).to_be_bytes().to_vec(), ..self.clone() };
        assert_eq!(tuned.udp_checksum(), wanted);
        tuned.payload
    }

    fn bare_udp(&self) -> UdpHeader {
        let length = (UdpHeader::LEN + self.payload.len()) as u16;
        UdpHeader { source_port: self.from.port(), destination_port: self.to.port(), length, checksum: 0 }
    }

    fn packet(&self) -> Vec<u8> {
        let udp = UdpHeader { checksum: self.udp_checksum(), ..self.bare_udp() };
        let ip = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip =
                    Ipv4Header::new(udp.length, self.ttl, IpNumber::UDP, from.octets(), to.octets()).unwrap();
                (ip.dscp, ip.ecn) =
                    ((self.class >> 2).try_into().unwrap(), (self.class & 3).try_into().unwrap());
                (ip.identification, ip.dont_fragment) = (self.id, self.dont_fragment);
                ip.header_checksum = ip.calc_header_checksum();
                ip.to_bytes().to_vec()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    traffic_class: self.class,
                    flow_label: u32::from(self.id).try_into().unwrap(),
                    payload_length: udp.length,
                    next_header: IpNumber::UDP,
                    hop_limit: self.ttl,
                    source: from.octets(),
                    destination: to.octets(),
                };
                ip.to_bytes().to_vec()
            }
            _ => panic!("{self:?} mixes families"),
        };
        [&ip[..], &udp.to_bytes(), &self.payload].concat()
    }

    /// Panics unless every byte of the packet, lengths and checksums too, is as a sender would write it.
    #[track_caller]
    pub fn parse(frame: &[u8]) -> Self {
        let packet = &frame[ETHERNET..];
        let (from, to, ttl, class, id, dont_fragment, rest): (IpAddr, IpAddr, _, _, _, _, _) = match frame
            [12..14]
        {
            [0x08, 0x00] => {
                let (ip, rest) = Ipv4Header::from_slice(packet).unwrap();
                let class = ip.dscp.value() << 2 | ip.ecn.value();
                (
                    ip.source.into(),
                    ip.destination.into(),
                    ip.time_to_live,
                    class,
                    ip.identification,
                    ip.dont_fragment,
                    rest,
                )
            }
            [0x86, 0xdd] => {
                let (ip, rest) = Ipv6Header::from_slice(packet).unwrap();
                let label = ip.flow_label.value() as u16;
                (ip.source.into(), ip.destination.into(), ip.hop_limit, ip.traffic_class, label, false, rest)
            }
            _ => panic!("not IP: {frame:02x?}"),
        };
        let (udp, rest) = UdpHeader::from_slice(rest).unwrap();
        let datagram = Self {
            from: (from, udp.source_port).into(),
            to: (to, udp.destination_port).into(),
            ttl,
            class,
            id,
            dont_fragment,
            checksummed: udp.checksum != 0,
            payload: rest[..usize::from(udp.length) - UdpHeader::LEN].to_vec(),
        };
        let right = datagram.packet();
        assert_eq!(packet[..right.len()], right, "a length or a checksum is wrong in {datagram:?}");
        datagram
    }
}
