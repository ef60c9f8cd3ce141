//! Sends 64-byte UDP frames from many clients, through a packet socket.

use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, bind, send, socket};
use ulb_testbed::Interface;

const LENGTH: usize = 64;
/// Masquerading has few ports to give to clients on privileged ones.
const FIRST_PORT: u16 = 40_000;
/// A batch is as many packets as a network card's driver handles in one poll.
pub const BATCH: u32 = 64;
const TURN: Duration = Duration::from_millis(100);

type Frame = [u8; LENGTH];

enum Frames {
    /// See [`frame_of`].
    Template(Frame),
    Listed(Vec<Frame>),
}

/// A source, and a destination.
pub type Flow = (SocketAddrV4, SocketAddrV4);

pub struct Generator {
    socket: OwnedFd,
    frames: Frames,
    pub(super) clients: Range<u32>,
    draws: AtomicU64,
}

impl Generator {
    /// `from` and `to` are the ends of a veth.
    pub fn new(from: &Interface, to: &Interface, target: SocketAddrV4, clients: u32) -> Result<Self> {
        let first = SocketAddrV4::new([100, 64, 0, 0].into(), 0);
        Self::sending(from, Frames::Template(frame(mac(from)?, mac(to)?, (first, target))), clients)
    }

    /// Each flow counts as a client.
    pub fn of_flows(from: &Interface, to: &Interface, flows: &[Flow]) -> Result<Self> {
        let (own, other) = (mac(from)?, mac(to)?);
        let frames = flows.iter().map(|flow| frame(own, other, *flow)).collect();
        Self::sending(from, Frames::Listed(frames), flows.len().try_into()?)
    }

    /// As [`Self::of_flows`], from an interface of this thread's network to the neighbour with that MAC address.
    pub fn of_flows_here(interface: &str, neighbour: &str, flows: &[Flow]) -> Result<Self> {
        let ((socket, own), other) = (open_here(interface)?, parse_mac(neighbour)?);
        let frames = Frames::Listed(flows.iter().map(|flow| frame(own, other, *flow)).collect());
        Ok(Self { socket, frames, clients: 0..flows.len().try_into()?, draws: 0.into() })
    }

    fn sending(from: &Interface, frames: Frames, clients: u32) -> Result<Self> {
        let (socket, _) = from.host().enter(|| open_here(from.name()))?;
        Ok(Self { socket, frames, clients: 0..clients, draws: 0.into() })
    }

    /// Leaves the other clients to another generator.
    pub fn only(self, clients: Range<u32>) -> Self {
        Self { clients, ..self }
    }

    /// Sends one packet from each client, at up to `rate` a second. Returns the rate that it reached.
    pub fn meet_each(&self, rate: u32) -> Result<f64> {
        let start = Instant::now();
        for first in self.clients.clone().step_by(BATCH as usize) {
            let end = self.clients.end.min(first + BATCH);
            self.send_batch(first..end)?;
            let sent = end - self.clients.start;
            std::thread::sleep((Duration::from_secs(sent.into()) / rate).saturating_sub(start.elapsed()));
        }
        Ok(self.clients.len() as f64 / start.elapsed().as_secs_f64())
    }

    /// Sends one packet from each of these clients, as fast as the core forwards them.
    pub fn send_from(&self, clients: Range<u32>) -> Result<()> {
        let batch = |first| self.send_batch(first..clients.end.min(first + BATCH));
        clients.clone().step_by(BATCH as usize).try_for_each(batch)
    }

    /// Sends from random clients for one turn of a comparison. Returns how many packets that was.
    pub fn flood(&self) -> Result<u64> {
        let (start, mut sent) = (Instant::now(), 0);
        while sent == 0 || start.elapsed() < TURN {
            self.send_batch(self.random_clients().take(BATCH as usize))?;
            sent += u64::from(BATCH);
        }
        // A process that the last batch woke is behind this thread in the queue.
        std::thread::yield_now();
        Ok(sent)
    }

    pub(super) fn random_clients(&self) -> impl Iterator<Item = u32> {
        let random = || ulb_layout::mix(self.draws.fetch_add(1, Ordering::Relaxed));
        std::iter::repeat_with(move || self.clients.start + (random() % self.clients.len() as u64) as u32)
    }

    /// Sends a packet from each client, and then lets the core's other threads forward them.
    pub fn send_batch(&self, mut clients: impl Iterator<Item = u32>) -> Result<()> {
        clients.try_for_each(|client| self.send(client))?;
        std::thread::yield_now();
        Ok(())
    }

    pub(super) fn send(&self, client: u32) -> nix::Result<()> {
        let frame = match &self.frames {
            Frames::Template(template) => frame_of(client, *template),
            Frames::Listed(frames) => frames[client as usize],
        };
        send(self.socket.as_raw_fd(), &frame, MsgFlags::empty()).map(drop)
    }
}

/// A packet socket on the interface, and the interface's MAC address.
fn open_here(interface: &str) -> Result<(OwnedFd, [u8; 6])> {
    let mut ours = getifaddrs()?.filter(|entry| entry.interface_name == interface);
    let link = ours.find_map(|entry| entry.address?.as_link_addr().copied()).context("no interface")?;
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
    bind(socket.as_raw_fd(), &link)?;
    Ok((socket, link.addr().context("the interface has no MAC address")?))
}

/// Clients are 100.64.0.0/16, on a few ports. Each word that is filled in gets its complement
/// elsewhere, so that both checksums stay right. In the payload, those make up the client's receiver index.
fn frame_of(client: u32, mut frame: Frame) -> Frame {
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

fn frame(from: [u8; 6], to: [u8; 6], (source, target): Flow) -> Frame {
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

pub(super) fn mac(interface: &Interface) -> Result<[u8; 6]> {
    parse_mac(&interface.mac()?)
}

fn parse_mac(text: &str) -> Result<[u8; 6]> {
    let bytes = text.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect::<Result<Vec<_>, _>>()?;
    bytes.try_into().map_err(|_| anyhow!("{text} is no MAC address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_client_has_its_own_source_and_right_checksums() {
        let template = frame([2; 6], [4; 6], ("100.64.0.0:0".parse().unwrap(), crate::standalone::VIP));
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
