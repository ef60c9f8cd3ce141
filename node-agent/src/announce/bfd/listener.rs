//! The sockets on BFD's ports. Sessions with the same local address share one, and the last of them closes it.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use ulb_core::announce::bfd::{ControlPacket, Discard};

use super::{BfdPath, TTL};

/// How many datagrams are read in one go, so that a flood delays no timer. A socket holds fewer.
const BATCH: usize = 1024;

/// Why a datagram from a session's peer was not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("their TTL is not 255. If the router is not on this node's link, set ebgpMultihop")]
    Ttl,
    #[error("{0}. Configure plain BFD on the router")]
    Invalid(Discard),
}

pub type Arrival = Result<ControlPacket, Refusal>;

#[derive(Clone, Default)]
pub struct Listeners(Arc<Mutex<HashMap<SocketAddr, Weak<Listener>>>>);

impl Listeners {
    pub fn subscribe(&self, path: &BfdPath, discriminator: NonZeroU32) -> io::Result<Inbox> {
        let address = path.socket_address(path.local, path.port());
        let mut listeners = self.0.lock().expect("no holder panics");
        listeners.retain(|_, listener| listener.strong_count() > 0);
        let listener = match listeners.get(&address).and_then(Weak::upgrade) {
            Some(listener) => listener,
            None => Arc::new(Listener::bind(address)?),
        };
        listeners.insert(address, Arc::downgrade(&listener));

        let (inbox, arrivals) = mpsc::channel(BATCH);
        let mut sessions = listener.sessions.lock().expect("no holder panics");
        sessions.retain(|session| !session.inbox.is_closed());
        sessions.push(Subscriber { path: *path, discriminator, inbox });
        drop(sessions);
        Ok(Inbox { listener, arrivals })
    }
}

/// One session's packets.
pub struct Inbox {
    listener: Arc<Listener>,
    arrivals: mpsc::Receiver<Arrival>,
}

impl Inbox {
    pub async fn next(&mut self) -> Arrival {
        loop {
            tokio::select! {
                Some(arrival) = self.arrivals.recv() => return arrival,
                _ = self.listener.socket.async_io(Interest::READABLE, || self.listener.dispatch()) => {
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    /// All that has come by now. It asks the kernel, because after a stall the runtime may not know yet.
    pub fn waiting(&mut self) -> impl Iterator<Item = Arrival> {
        let _ = self.listener.dispatch();
        std::iter::from_fn(|| self.arrivals.try_recv().ok())
    }
}

struct Subscriber {
    path: BfdPath,
    discriminator: NonZeroU32,
    inbox: mpsc::Sender<Arrival>,
}

struct Listener {
    socket: UdpSocket,
    sessions: Mutex<Vec<Subscriber>>,
}

impl Listener {
    /// Without `SO_REUSEADDR`: with it, ulb would silently take a routing daemon's packets.
    fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        match address {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvTtl, &true)?,
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)?,
        }
        Ok(Self { socket: UdpSocket::from_std(socket)?, sessions: Mutex::default() })
    }

    /// Moves datagrams from the socket to the sessions' inboxes. It ends with `WouldBlock`, unless more wait.
    fn dispatch(&self) -> io::Result<()> {
        let sessions = self.sessions.lock().expect("no holder panics");
        for _ in 0..BATCH {
            let datagram = receive(&self.socket)?;
            for session in sessions.iter().filter(|session| datagram.is_for(session)) {
                let arrival = match datagram.packet {
                    _ if !session.path.is_multihop && datagram.ttl != Some(TTL.into()) => Err(Refusal::Ttl),
                    packet => packet.map_err(Refusal::Invalid),
                };
                // To a session, a full inbox is like a lossy link.
                let _ = session.inbox.try_send(arrival);
            }
        }
        Ok(())
    }
}

struct Datagram {
    source: Option<IpAddr>,
    ttl: Option<i32>,
    packet: Result<ControlPacket, Discard>,
}

impl Datagram {
    /// RFC 5880, section 6.3: a peer that knows the discriminator may send from any address.
    fn is_for(&self, session: &Subscriber) -> bool {
        match self.packet.ok().and_then(|packet| NonZeroU32::new(packet.your_discriminator)) {
            Some(discriminator) => discriminator == session.discriminator,
            None => self.source == Some(session.path.peer),
        }
    }
}

fn receive(socket: &UdpSocket) -> nix::Result<Datagram> {
    // A packet's length is one byte.
    let (mut bytes, mut control) = ([0; 256], nix::cmsg_space!(i32));
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let message =
        recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
    let ttl = message.cmsgs().into_iter().flatten().find_map(|control| match control {
        ControlMessageOwned::Ipv4Ttl(ttl) | ControlMessageOwned::Ipv6HopLimit(ttl) => Some(ttl),
        _ => None,
    });
    let source = message.address.and_then(|address| {
        let ipv4 = address.as_sockaddr_in().map(|address| address.ip().into());
        ipv4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    let length = message.bytes;
    Ok(Datagram { source, ttl, packet: ControlPacket::decode(&bytes[..length]) })
}
