use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::ops::Deref;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::{Answer, Host, ports, wait_for};

/// A datagram that has had no answer for this long is lost. A busy machine can hold a server up for seconds.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a probe waits for an answer before it is sent again.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// One answer proves little: some packets take the kernel's path, which sees a change before the agent does.
const PROBES_IN_A_ROW: usize = 3;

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
        Self::on_socket(ports::bind((ports::wildcard_for(server), 0).into())?, server)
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

    /// Sends one datagram, and fails if it gets no answer.
    pub fn ask(&self) -> Result<Answer> {
        let answer = self.try_ask(ANSWER_TIMEOUT)?;
        let server = self.socket.peer_addr()?;
        answer.with_context(|| format!("a datagram from {} to {server} got no answer", self.address))
    }

    /// Sends one datagram, and returns the server's name. Fails unless the server saw the client's address.
    pub fn server(&self) -> Result<String> {
        let Answer { server, seen_as, .. } = self.ask()?;
        ensure!(seen_as == self.address, "{server} saw {} as {seen_as}", self.address);
        Ok(server)
    }

    /// Resends until the path works. This hides loss, so it is for waiting and never for asserting.
    pub fn wait_until_answered(&self) -> Result<()> {
        wait_for(&format!("answers to the probe {}", self.address), || {
            (0..PROBES_IN_A_ROW).try_for_each(|_| self.try_ask(PROBE_TIMEOUT)?.context("none came").map(drop))
        })
    }

    /// Sends one datagram, and returns its answer if that comes in time.
    pub fn try_ask(&self, timeout: Duration) -> Result<Option<Answer>> {
        let number = self.send_next()?.to_string();
        let end = Instant::now() + timeout;
        while let Some(datagram) = self.receive(end.saturating_duration_since(Instant::now()))? {
            // Anything else is a late answer to an earlier datagram.
            if let Some(answer) = Answer::parse(&datagram).ok().filter(|answer| answer.text == number) {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// The next datagram, if one comes in time. ICMP errors count as silence.
    pub fn receive(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let end = Instant::now() + timeout;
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

    /// Calls [`Client::server`] on each client in turn.
    pub fn servers(&self) -> Result<Vec<String>> {
        self.iter().map(Client::server).collect()
    }

    /// Like [`Self::servers`], but all send before any reads.
    pub fn servers_at_once(&self) -> Result<Vec<String>> {
        self.iter().try_for_each(|client| client.send_next().map(drop))?;
        let answer = |client: &Client| client.receive(ANSWER_TIMEOUT)?.context("a client got no answer");
        self.iter().map(|client| Ok(Answer::parse(&answer(client)?)?.server)).collect()
    }

    /// Like [`Self::servers`], but the clients send in a random order. Round robin then can't give them
    /// the same servers again, so a lost association shows.
    pub fn servers_in_random_order(&self) -> Result<Vec<String>> {
        let (mut order, hasher) = (Vec::from_iter(0..self.len()), RandomState::new());
        order.sort_by_key(|index| hasher.hash_one(index));
        let mut servers = vec![String::new(); self.len()];
        for index in order {
            servers[index] = self[index].server()?;
        }
        Ok(servers)
    }

    /// Sends once from each client, last to first. Round robin would give them other servers when they
    /// later send in order, so a lost association shows.
    pub fn associate_in_reverse(&self) -> Result<()> {
        self.iter().rev().try_for_each(|client| client.server().map(drop))
    }

    /// Calls [`Client::wait_until_answered`] on each client.
    pub fn wait_until_answered(&self) -> Result<()> {
        self.iter().try_for_each(Client::wait_until_answered)
    }

    /// Sends once from each client, and counts those that hear anything within a second. Tests use it
    /// to show that none does.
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
