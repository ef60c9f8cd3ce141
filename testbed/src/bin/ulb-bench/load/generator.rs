//! Sends 64-byte UDP frames from many clients, through a packet socket.

use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::{MsgFlags, send};
use ulb_testbed::Interface;
pub use ulb_testbed::frames::Flow;
pub(super) use ulb_testbed::frames::mac;
use ulb_testbed::frames::{Frame, frame, frame_of, open_here, parse_mac};

/// A batch is as many packets as a network card's driver handles in one poll.
pub const BATCH: u32 = 64;
const TURN: Duration = Duration::from_millis(100);

enum Frames {
    /// See [`frame_of`].
    Template(Frame),
    Listed(Vec<Frame>),
}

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
        let ((socket, own), other) = (open_here(interface, None)?, parse_mac(neighbour)?);
        let frames = Frames::Listed(flows.iter().map(|flow| frame(own, other, *flow)).collect());
        Ok(Self { socket, frames, clients: 0..flows.len().try_into()?, draws: 0.into() })
    }

    fn sending(from: &Interface, frames: Frames, clients: u32) -> Result<Self> {
        let (socket, _) = from.host().enter(|| open_here(from.name(), None))?;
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
