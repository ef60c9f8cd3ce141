//! IP packets as bytes. It shares no code with the data plane, and can build what no socket would send.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use anyhow::{Context, Result, ensure};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const DESTINATION_OPTIONS: u8 = 60;
const FRAGMENT: u8 = 44;

#[derive(Clone)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// DSCP and ECN.
    pub class: u8,
    pub ttl: u8,
    /// IPv6 extension headers, each a kind and what follows its first two bytes. For IPv4, the options.
    pub extensions: Vec<(u8, Vec<u8>)>,
    pub fragment: Option<Fragment>,
    pub protocol: u8,
    pub body: Vec<u8>,
}

/// A fragment's position in its datagram.
#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
}

impl Packet {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8, body: Vec<u8>) -> Self {
        Self {
            source,
            destination,
            class: 0,
            ttl: 64,
            extensions: Vec::new(),
            fragment: None,
            protocol,
            body,
        }
    }

    pub fn udp(source: SocketAddr, destination: SocketAddr, payload: &[u8]) -> Self {
        let header = [source.port(), destination.port(), payload.len() as u16 + 8, 0].map(u16::to_be_bytes);
        let mut packet =
            Self::new(source.ip(), destination.ip(), UDP, [header.as_flattened(), payload].concat());
        let checksum = checksum(packet.pseudo_header(packet.body.len()) + sum(&packet.body));
        set_word(&mut packet.body, 6, if checksum == 0 { 0xffff } else { checksum });
        packet
    }

    /// The sum of what a checksum covers besides the `length` bytes of the body.
    pub fn pseudo_header(&self, length: usize) -> u64 {
        sum(&octets(self.source)) + sum(&octets(self.destination)) + u64::from(self.protocol) + length as u64
    }

    /// The addresses, with the first two words of the body as ports.
    pub fn endpoints(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some(((self.source, word(&self.body, 0)?).into(), (self.destination, word(&self.body, 2)?).into()))
    }

    /// The payload of a whole UDP datagram, if its checksum is right or, in IPv4, absent.
    pub fn payload(&self) -> Result<&[u8]> {
        let udp = word(&self.body, 4).and_then(|length| self.body.get(..length.into()));
        let udp = udp.filter(|udp| udp.len() >= 8).context("the UDP length is wrong")?;
        let is_right = match word(udp, 6) {
            Some(0) => self.source.is_ipv4(),
            _ => checksum(self.pseudo_header(udp.len()) + sum(udp)) == 0,
        };
        ensure!(is_right, "the UDP checksum {:02x?} is wrong", &udp[6..8]);
        Ok(&udp[8..])
    }

    /// Splits it into fragments with `size` bytes of the body each, in order.
    pub fn split(&self, id: u32, size: usize) -> Vec<Self> {
        let starts = (0..self.body.len()).step_by(size);
        starts.map(|start| self.fragment_of(id, start..self.body.len().min(start + size))).collect()
    }

    /// Splits it into two fragments, of which the first has `size` bytes of the body.
    pub fn split_once(&self, id: u32, size: usize) -> [Self; 2] {
        [0..size, size..self.body.len()].map(|part| self.fragment_of(id, part))
    }

    fn fragment_of(&self, id: u32, part: Range<usize>) -> Self {
        Self {
            fragment: Some(Fragment { id, offset: part.start, more: part.end < self.body.len() }),
            body: self.body[part].to_vec(),
            extensions: self.extensions.clone(),
            ..*self
        }
    }

    /// The packets that came whole, and those whose fragments all came.
    pub fn join(packets: &[Self]) -> Vec<Self> {
        let (mut whole, mut sets) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for packet in packets {
            match packet.fragment {
                None => whole.push(packet.clone()),
                Some(fragment) => {
                    sets.entry((packet.source, fragment.id))
                        .or_default()
                        .insert(fragment.offset, (packet, fragment.more));
                }
            }
        }
        whole.extend(sets.values().filter_map(|set| {
            let mut joined = Self { fragment: None, body: Vec::new(), ..set.get(&0)?.0.clone() };
            for (offset, (packet, _)) in set {
                (*offset == joined.body.len()).then(|| joined.body.extend_from_slice(&packet.body))?;
            }
            (!set.values().last()?.1).then_some(joined)
        }));
        whole
    }

    /// The packet as it is sent. In IPv4, DF is clear.
    pub fn bytes(&self) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        let Fragment { id, offset, more } =
            self.fragment.unwrap_or(Fragment { id: 1, offset: 0, more: false });
        if self.source.is_ipv4() {
            let mut header =
                [&[0, self.class, 0, 0, 0, 0, 0, 0, self.ttl, self.protocol, 0, 0], &*addresses].concat();
            header.extend(self.extensions.iter().flat_map(|(_, options)| options));
            let length = header.len();
            header[0] = 0x40 | (length / 4) as u8;
            set_word(&mut header, 2, (length + self.body.len()) as u16);
            set_word(&mut header, 4, id as u16);
            set_word(&mut header, 6, u16::from(more) << 13 | (offset / 8) as u16);
            set_ipv4_checksum(&mut header);
            return [&header[..], &self.body].concat();
        }
        let position = [&(offset as u16 | u16::from(more)).to_be_bytes()[..], &id.to_be_bytes()].concat();
        let fragment_header = self.fragment.map(|_| (FRAGMENT, position));
        let (mut next, mut rest) = (self.protocol, self.body.clone());
        for (kind, content) in self.extensions.iter().chain(&fragment_header).rev() {
            (next, rest) = (*kind, [&[next, (content.len() / 8) as u8], &content[..], &rest].concat());
        }
        let first = (6 << 28 | u32::from(self.class) << 20).to_be_bytes();
        [&first[..], &(rest.len() as u16).to_be_bytes(), &[next, self.ttl], &addresses, &rest].concat()
    }

    /// The body may be cut short, as in an ICMP error. `None` if the IP header is, or has a wrong checksum.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let within = |length: usize| &bytes[..length.min(bytes.len())];
        if bytes.first()? >> 4 == 4 {
            let (header, body) =
                within(word(bytes, 2)?.into()).split_at_checked(usize::from(bytes[0] & 0xf) * 4)?;
            let options = header.get(20..).filter(|_| checksum(sum(header)) == 0)?;
            let address = |at: usize| Some(IpAddr::from(*header[at..].first_chunk::<4>()?));
            let (id, position) = (word(header, 4)?.into(), word(header, 6)? & 0x3fff);
            let fragment =
                Fragment { id, offset: usize::from(position & 0x1fff) * 8, more: position >> 13 != 0 };
            return Some(Self {
                class: header[1],
                ttl: header[8],
                extensions: Vec::from_iter((!options.is_empty()).then(|| (0, options.to_vec()))),
                fragment: (position != 0).then_some(fragment),
                ..Self::new(address(12)?, address(16)?, header[9], body.to_vec())
            });
        }
        let (header, mut rest) = within(40 + usize::from(word(bytes, 4)?)).split_at_checked(40)?;
        let address = |at: usize| Some(IpAddr::from(*header[at..].first_chunk::<16>()?));
        let mut packet = Self::new(address(8)?, address(24)?, header[6], Vec::new());
        (packet.class, packet.ttl) = ((word(header, 0)? >> 4) as u8, header[7]);
        while packet.fragment.is_none()
            && matches!(packet.protocol, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS | FRAGMENT)
        {
            let extension;
            (extension, rest) = rest.split_at_checked(8 + usize::from(*rest.get(1)?) * 8)?;
            if packet.protocol == FRAGMENT {
                let (position, id) = (word(extension, 2)?, u32::from_be_bytes(*extension.last_chunk()?));
                packet.fragment =
                    Some(Fragment { id, offset: usize::from(position & !7), more: position & 1 != 0 });
            } else {
                packet.extensions.push((packet.protocol, extension[2..].to_vec()));
            }
            packet.protocol = extension[0];
        }
        Some(Self { body: rest.to_vec(), ..packet })
    }
}

impl std::fmt::Debug for Packet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { source, destination, protocol, fragment, body, .. } = self;
        write!(f, "{source} > {destination}, protocol {protocol}, {} bytes", body.len())?;
        fragment.iter().try_for_each(|fragment| write!(f, " at {}", fragment.offset))?;
        write!(f, " {:02x?}", &body[..body.len().min(8)])
    }
}

/// Gives an IPv4 header its checksum.
pub fn set_ipv4_checksum(packet: &mut [u8]) {
    set_word(packet, 10, 0);
    let length = (usize::from(packet[0] & 0xf) * 4).min(packet.len());
    set_word(packet, 10, checksum(sum(&packet[..length])));
}

pub fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// A number that equals the sum of the 16-bit words, modulo 0xffff.
pub fn sum(bytes: &[u8]) -> u64 {
    // Adding 16 bytes at a time saves an unoptimised build most of its time.
    let (wide, rest) = bytes.as_chunks::<16>();
    let mut last = [0; 16];
    last[..rest.len()].copy_from_slice(rest);
    wide.iter().chain([&last]).map(|words| (u128::from_be_bytes(*words) % 0xffff) as u64).sum()
}

/// What brings `sum` to zero in ones' complement arithmetic, which is arithmetic modulo 0xffff.
pub fn checksum(sum: u64) -> u16 {
    ((0xffff - sum % 0xffff) % 0xffff) as u16
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
