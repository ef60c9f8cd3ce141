use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::sys::socket::{recv, setsockopt, socket, sockopt};

use crate::Host;

const UDP: u8 = 17;

/// Records the UDP datagrams on all of a host's interfaces, in both directions.
///
/// A veth trusts its peer's checksums, so an answer proves nothing about them. To judge them, turn
/// checksum offload off on the *other* end of the host's cable, and look at what arrives.
pub struct Capture(OwnedFd);

/// An unfragmented UDP datagram, as it was on the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The TTL or hop limit.
    pub ttl: u8,
    /// Whether the UDP checksum is present and right, and so is IPv4's.
    pub checksums_right: bool,
    pub payload: Vec<u8>,
}

impl Capture {
    pub fn start(host: &Host) -> Result<Self> {
        host.enter(Self::start_here)
    }

    pub(crate) fn start_here() -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Packet, SockType::Datagram, flags, SockProtocol::EthAll)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
        Ok(Self(socket))
    }

    /// The datagrams since the last call.
    pub fn take(&self) -> Result<Vec<Datagram>> {
        let (mut buffer, mut datagrams) = (vec![0; 65536], Vec::new());
        loop {
            match recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Ok(length) => datagrams.extend(Datagram::parse(&buffer[..length])),
                Err(Errno::EAGAIN) => return Ok(datagrams),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Datagram {
    fn parse(packet: &[u8]) -> Option<Self> {
        let (header_length, addresses, ttl, header_right) = match packet.first()? >> 4 {
            4 if *packet.get(9)? == UDP && word(packet, 6)? & 0x3fff == 0 => {
                let length = usize::from(packet[0] & 0xf) * 4;
                (length, packet.get(12..20)?, packet[8], sums_to_zero(packet.get(..length)?))
            }
            6 if *packet.get(6)? == UDP => (40, packet.get(8..40)?, packet[7], true),
            _ => return None,
        };
        let udp = packet.get(header_length..)?;
        let udp = udp.get(..word(udp, 4)?.into())?;
        let (source, destination) = addresses.split_at(addresses.len() / 2);
        let covered = [addresses, &[0, UDP], udp.get(4..6)?, udp].concat();
        Some(Self {
            source: SocketAddr::new(address(source)?, word(udp, 0)?),
            destination: SocketAddr::new(address(destination)?, word(udp, 2)?),
            ttl,
            checksums_right: header_right && word(udp, 6)? != 0 && sums_to_zero(&covered),
            payload: udp.get(8..)?.to_vec(),
        })
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

/// In ones' complement arithmetic, which is arithmetic modulo 0xffff.
fn sums_to_zero(bytes: &[u8]) -> bool {
    let words = bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0)));
    words.sum::<u64>() % 0xffff == 0
}
