//! The echo backend. It answers `TEXT` with `NAME CLIENT TEXT`, where `CLIENT` is the address and
//! port that it saw. A datagram that starts with [`VERBATIM`] comes back unchanged, so that the
//! answer to a full-size datagram is full-size too.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt};

use crate::Host;

pub const VERBATIM: u8 = b'=';

/// What an echo backend said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub server: String,
    /// The client's address, as the server saw it.
    pub seen_as: SocketAddr,
    pub text: String,
}

impl Answer {
    pub fn parse(datagram: &[u8]) -> Result<Self> {
        let whole = String::from_utf8_lossy(datagram);
        let fields = || {
            let (server, rest) = whole.split_once(' ')?;
            let (seen_as, text) = rest.split_once(' ')?;
            Some(Self { server: server.to_owned(), seen_as: seen_as.parse().ok()?, text: text.to_owned() })
        };
        fields().with_context(|| format!("{whole:?} is not an echo backend's answer"))
    }
}

/// An echo backend on a thread of this process. Dropping it closes its port.
pub struct EchoServer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    socket: UdpSocket,
    received: AtomicU64,
    stopped: AtomicBool,
}

/// For a burst that comes while the socket's thread waits for a CPU. Going past the limit takes a capability.
pub(crate) fn make_room(socket: &UdpSocket) -> Result<()> {
    let room = 8 << 20;
    Ok(setsockopt(socket, sockopt::RcvBufForce, &room)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &room))?)
}

impl EchoServer {
    /// Serves `port` on all of a host's addresses, in both families.
    pub fn start(host: &Host, name: &str, port: u16) -> Result<Self> {
        Self::on_socket(host.udp_socket((Ipv6Addr::UNSPECIFIED, port).into())?, name)
    }

    pub fn on_socket(socket: UdpSocket, name: &str) -> Result<Self> {
        make_room(&socket)?;
        let shared = Arc::new(Shared { socket, received: 0.into(), stopped: false.into() });
        let (name, served) = (name.to_owned(), shared.clone());
        Ok(Self { shared, thread: Some(std::thread::spawn(move || served.serve(&name))) })
    }

    /// How many datagrams have arrived.
    pub fn received(&self) -> u64 {
        self.shared.received.load(Ordering::SeqCst)
    }

    /// The server's socket, for speaking first.
    pub fn socket(&self) -> &UdpSocket {
        &self.shared.socket
    }
}

impl Shared {
    fn serve(&self, name: &str) {
        let mut buffer = vec![0; 65536];
        while !self.stopped.load(Ordering::SeqCst) {
            let Ok((length, client)) = self.socket.recv_from(&mut buffer) else { continue };
            self.received.fetch_add(1, Ordering::SeqCst);
            // The client notices a lost answer.
            let _ = self.socket.send_to(&answer(name, client, &buffer[..length]), client);
        }
    }
}

impl Drop for EchoServer {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        // On an unconnected socket this reports an error, but it does wake the reader.
        let _ = shutdown(self.shared.socket.as_raw_fd(), Shutdown::Read);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn answer(name: &str, client: SocketAddr, request: &[u8]) -> Vec<u8> {
    if request.first() == Some(&VERBATIM) {
        return request.to_vec();
    }
    let client = SocketAddr::new(client.ip().to_canonical(), client.port());
    [format!("{name} {client} ").as_bytes(), request].concat()
}
