use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::{Deref, Range};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::{Answer, Host, wait_for};

/// How long a client waits for an answer before it asks again.
const PATIENCE: Duration = Duration::from_millis(500);

/// A connected socket that sends numbered datagrams to an echo backend. Being connected, it hears
/// only answers that come from the address and port that it sent to.
pub struct Client {
    socket: UdpSocket,
    address: SocketAddr,
    sent: Cell<u64>,
}

impl Client {
    pub fn connect(host: &Host, server: SocketAddr) -> Result<Self> {
        host.enter(|| Self::connect_here(server))
    }

    /// A client with a chosen source address or port.
    pub fn connect_from(host: &Host, source: SocketAddr, server: SocketAddr) -> Result<Self> {
        Self::on_socket(host.udp_socket(source)?, server)
    }

    /// A client in the network namespace of the calling thread.
    pub fn connect_here(server: SocketAddr) -> Result<Self> {
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        Self::on_socket(bind_to_unused_port(any)?, server)
    }

    pub fn on_socket(socket: UdpSocket, server: SocketAddr) -> Result<Self> {
        socket.connect(server).with_context(|| format!("connect to {server}"))?;
        Ok(Self { address: socket.local_addr()?, socket, sent: Cell::new(0) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    /// Asks until an answer comes.
    pub fn ask(&self) -> Result<Answer> {
        wait_for(&format!("an answer to {}", self.address), || self.ask_once(PATIENCE)?.context("none came"))
    }

    /// Sends one datagram, and returns its answer if that comes in time.
    pub fn ask_once(&self, patience: Duration) -> Result<Option<Answer>> {
        let number = self.send_next()?.to_string();
        let end = Instant::now() + patience;
        while let Some(datagram) = self.receive(end.saturating_duration_since(Instant::now()))? {
            // Anything else is a late answer to an earlier datagram.
            if let Some(answer) = Answer::parse(&datagram).ok().filter(|answer| answer.text == number) {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// The next datagram, if one comes in time. ICMP errors count as silence.
    pub fn receive(&self, patience: Duration) -> Result<Option<Vec<u8>>> {
        let end = Instant::now() + patience;
        let mut buffer = vec![0; 65536];
        loop {
            let left = end.saturating_duration_since(Instant::now());
            self.socket.set_nonblocking(left.is_zero())?;
            self.socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            match self.socket.recv(&mut buffer) {
                Ok(length) => return Ok(Some(buffer[..length].to_vec())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted || is_icmp(&error) => {}
                Err(error) => return Err(error).context(format!("receive on {}", self.address)),
            }
        }
    }

    /// Sends the next number, counting from 1, and returns it.
    pub(crate) fn send_next(&self) -> Result<u64> {
        let number = self.sent.get() + 1;
        self.sent.set(number);
        // An ICMP error about an earlier datagram would fail this send.
        self.socket.take_error()?;
        match self.socket.send(number.to_string().as_bytes()) {
            Err(error) if !is_icmp(&error) => Err(error).context(format!("send from {}", self.address)),
            _ => Ok(number),
        }
    }
}

/// The kernel picks ports at random, so a new client would now and then inherit an old one's association.
fn bind_to_unused_port(address: IpAddr) -> Result<UdpSocket> {
    const PORTS: Range<u16> = 32768..61000;
    static TURN: LazyLock<AtomicUsize> = LazyLock::new(|| (std::process::id() as usize * 997).into());
    for _ in PORTS {
        let port = PORTS.start + (TURN.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16;
        match UdpSocket::bind((address, port)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return Ok(bound?),
        }
    }
    bail!("all of the ports {PORTS:?} are in use")
}

fn is_icmp(error: &std::io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
}

/// Many clients, each with its own port.
#[derive(Default)]
pub struct Clients(Vec<Client>);

impl Clients {
    pub fn connect(host: &Host, server: SocketAddr, count: usize) -> Result<Self> {
        host.enter(|| (0..count).map(|_| Client::connect_here(server)).collect())
    }

    /// Asks from each client in turn, and returns who answered it. Fails if a server saw any other
    /// address than the client's own.
    pub fn servers(&self) -> Result<Vec<String>> {
        let server_of = |client: &Client| {
            let Answer { server, seen_as, .. } = client.ask()?;
            ensure!(seen_as == client.address, "{server} saw {} as {seen_as}", client.address);
            Ok(server)
        };
        self.iter().map(server_of).collect()
    }

    /// Sends once from each client, and counts those that hear anything within a second. It is for
    /// showing that none does.
    pub fn answered(&self) -> Result<usize> {
        for client in self.iter() {
            while client.receive(Duration::ZERO)?.is_some() {}
            client.send_next()?;
        }
        std::thread::sleep(Duration::from_secs(1));
        self.iter().map(|client| Ok(usize::from(client.receive(Duration::ZERO)?.is_some()))).sum()
    }

    /// How many clients each server has.
    pub fn shares(servers: &[String]) -> BTreeMap<&str, usize> {
        let mut shares = BTreeMap::new();
        for server in servers {
            *shares.entry(server.as_str()).or_default() += 1;
        }
        shares
    }
}

impl Deref for Clients {
    type Target = [Client];

    fn deref(&self) -> &[Client] {
        &self.0
    }
}

impl FromIterator<Client> for Clients {
    fn from_iter<I: IntoIterator<Item = Client>>(clients: I) -> Self {
        Self(clients.into_iter().collect())
    }
}

impl IntoIterator for Clients {
    type Item = Client;
    type IntoIter = std::vec::IntoIter<Client>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
