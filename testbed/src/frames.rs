//! 64-byte UDP frames from many clients, for a packet socket.

use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, bind, socket};

use crate::Interface;

pub const LENGTH: usize = 64;
/// Masquerading has few ports to give to clients on privileged ones.
pub const FIRST_PORT: u16 = 40_000;

pub type Frame = [u8; LENGTH];
/// A source, and a destination.
pub type Flow = (SocketAddrV4, SocketAddrV4);

/// A packet socket on the interface, and the interface's MAC address.
pub fn open_here(interface: &str, receives: Option<SockProtocol>) -> Result<(OwnedFd, [u8; 6])> {
    let mut ours = getifaddrs()?.filter(|entry| entry.interface_name == interface);
    let link = ours.find_map(|entry| entry.address?.as_link_addr().copied()).context("no interface")?;
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, receives)?;
    bind(socket.as_raw_fd(), &link)?;
    Ok((socket, link.addr().context("the interface has no MAC address")?))
}

/// Clients are 100.64.0.0/16, on a few ports. Each word that is filled in gets its complement
/// elsewhere, so that both checksums stay right. In the payload, those make up the client's receiver index.
pub fn frame_of(client: u32, mut frame: Frame) -> Frame {
    const IP_ID: usize = 18;
    const SOURCE_HOST: usize = 28;
    const SOURCE_PORT: usize = 34;
    const INDEX: usize = 46;
    let (host, port) = (client as u16, FIRST_PORT + (client >> 16) as u16);
    for (at, word) in
        [(SOURCE_HOST, host), (IP_ID, !host), (INDEX, !host), (SOURCE_PORT, port), (INDEX + 2, !port)]
    {
        [frame[at], frame[at + 1]] = word.to_be_bytes();
    }
    frame
}

pub fn frame(from: [u8; 6], to: [u8; 6], (source, target): Flow) -> Frame {
    const UDP: u8 = 17;
    /// The payload starts as WireGuard's data does.
    const START: &[u8] = &[4, 0, 0, 0];
    let (ip_length, udp_length) = (LENGTH as u8 - 14, LENGTH as u8 - 34);
    let addresses = [source.ip().octets(), target.ip().octets()].concat();
    let ip = |sum: [u8; 2]| [&[0x45, 0, 0, ip_length, 0, 0, 0, 0, 64, UDP][..], &sum, &addresses].concat();
    let udp = |sum| [source.port().to_be_bytes(), target.port().to_be_bytes(), [0, udp_length], sum].concat();
    let udp_sum = checksum(&[&addresses[..], &[0, UDP, 0, udp_length], &udp([0; 2]), START].concat());
    let headers = [&to[..], &from, &[8, 0], &ip(checksum(&ip([0; 2]))), &udp(udp_sum), START].concat();
    let mut frame = [0; LENGTH];
    frame[..headers.len()].copy_from_slice(&headers);
    frame
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    (!((sum % 0xffff) as u16)).to_be_bytes()
}

pub fn mac(interface: &Interface) -> Result<[u8; 6]> {
    parse_mac(&interface.mac()?)
}

pub fn parse_mac(text: &str) -> Result<[u8; 6]> {
    let bytes = text.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect::<Result<Vec<_>, _>>()?;
    bytes.try_into().map_err(|_| anyhow!("{text} is no MAC address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_client_has_its_own_source_and_right_checksums() {
        let template =
            frame([2; 6], [4; 6], ("100.64.0.0:0".parse().unwrap(), "10.0.0.1:5683".parse().unwrap()));
        let frames = [0, 1, 0xffff, 0x1_0000, 0xf_ffff].map(|client| frame_of(client, template));
        let sources: std::collections::BTreeSet<_> =
            frames.iter().map(|it| (&it[26..30], &it[34..36])).collect();
        assert_eq!(sources.len(), frames.len());
        for frame in &frames {
            assert_eq!(checksum(&frame[14..34]), [0xff; 2]);
            assert_eq!(checksum(&[&[0, 17, 0, 30], &frame[26..]].concat()), [0xff; 2]);
        }
    }
}
