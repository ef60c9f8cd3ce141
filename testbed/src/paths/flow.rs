//! A client and its backend. The test plays both, through sockets and through raw frames.

use std::cell::Cell;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};

use super::netns::{Netns, Tap};
use super::packet::{Packet, UDP};
use super::{Endpoint, PORTS, Path, proxy_protocol};

thread_local! {
    /// No process runs between a send and its arrival, so this is generous.
    static TIMEOUT: Cell<Duration> = const { Cell::new(Duration::from_secs(3)) };
}

pub fn timeout() -> Duration {
    TIMEOUT.get()
}

/// Saves time in a test that has already failed, and only goes on to list its other failures.
pub fn shorten_timeout() {
    TIMEOUT.set(Duration::from_millis(200));
}

/// Bytes with no short period, so that a misplaced fragment shows.
pub fn payload(size: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> =
        LazyLock::new(|| (0..1_u32 << 17).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect());
    &BYTES[size % 251..][..size]
}

pub fn new_client_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(10000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Flow<'a> {
    pub path: &'a Path<'a>,
    pub client: Peer<'a>,
    pub backend: Peer<'a>,
}

pub struct Peer<'a> {
    pub netns: Netns<'a>,
    pub address: SocketAddr,
    /// The address that its socket is connected to.
    pub other: SocketAddr,
    /// What the balancer puts before each payload on its way here.
    header: Vec<u8>,
    /// How much longer the balancer makes its datagrams.
    pub growth: usize,
    socket: Option<UdpSocket>,
    tap: Tap,
    /// The Ethernet header that its kernel last used for `other`. A node's relayed replies show none.
    link: Cell<[u8; 14]>,
}

/// A socket option that both address families have.
#[derive(Clone, Copy)]
pub enum IpOption {
    TrafficClass,
    Ttl,
    /// IPv4 options, or IPv6 destination options.
    HeaderOptions,
}

impl<'a> Flow<'a> {
    pub fn open(path: &'a Path<'a>) -> Result<Self> {
        Ok(Self { path, client: Peer::open(path.client)?, backend: Peer::open(path.backend)? })
    }

    /// Makes the client one that the balancer has never seen. Under SNAT it then sends once, to learn its port.
    pub fn switch_to_new_client(&mut self) -> Result<()> {
        let client = (self.client.address.ip(), new_client_port()).into();
        let (port, backend_port) = PORTS[0];
        self.client.bind(client, (self.path.vips[0], port).into())?;
        if self.path.proxy_protocol {
            self.backend.header = proxy_protocol::header(client, self.client.other);
            self.client.growth = self.backend.header.len();
        }
        let backend = (self.backend.address.ip(), backend_port).into();
        if !self.path.snat {
            return self.backend.bind(backend, client);
        }
        let socket = self.backend.listen(backend)?;
        self.client.socket().send(b"first")?;
        let (_, mapped) = socket.recv_from(&mut [0]).context("a new client's first datagram is lost")?;
        ensure!(mapped.ip() != client.ip(), "the backend sees the client's own address");
        self.backend.connect(socket, mapped)
    }

    /// Calls `check` with the client as the sender, and then with the backend.
    pub fn in_both_directions(&self, mut check: impl FnMut(&Peer, &Peer) -> Result<()>) -> Result<()> {
        check(&self.client, &self.backend).context("to the backend")?;
        check(&self.backend, &self.client).context("to the client")
    }

    /// One small datagram each way.
    pub fn round_trip(&self) -> Result<()> {
        self.in_both_directions(|from, to| {
            from.deliver(to, b"hello")?;
            from.take_captured().map(drop)
        })
    }

    /// Three round trips, to see whether a path has begun to work. One proves little: some packets take the
    /// kernel's path, which sees a neighbour change before the agent does.
    pub fn probe(&self) -> Result<()> {
        (0..3).try_for_each(|_| self.round_trip())
    }
}

impl<'a> Peer<'a> {
    pub fn open(Endpoint { netns, address }: Endpoint<'a>) -> Result<Self> {
        let ether_type: u16 = if address.is_ipv4() { 0x0800 } else { 0x86dd };
        let (address, mut link) = ((address, 0).into(), [0; 14]);
        link[12..].copy_from_slice(&ether_type.to_be_bytes());
        let (header, tap) = (Vec::new(), Tap::open(netns)?);
        Ok(Self { netns, address, other: address, header, growth: 0, socket: None, tap, link: link.into() })
    }

    pub fn bind(&mut self, address: SocketAddr, other: SocketAddr) -> Result<()> {
        let socket = self.listen(address)?;
        self.connect(socket, other)
    }

    fn listen(&mut self, address: SocketAddr) -> Result<UdpSocket> {
        self.close()?;
        let socket = self.netns.udp_socket(address)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
        socket.set_read_timeout(Some(timeout()))?;
        self.address = address;
        Ok(socket)
    }

    fn connect(&mut self, socket: UdpSocket, other: SocketAddr) -> Result<()> {
        socket.connect(other)?;
        (self.other, self.socket) = (other, Some(socket));
        self.take_captured().map(drop)
    }

    /// Closes the socket. A child that another test has just forked can hold it open for a moment, so it is
    /// first connected to an unused port, where it takes none of the peer's packets.
    pub fn close(&mut self) -> Result<()> {
        const DISCARD: u16 = 9;
        self.socket.take().map_or(Ok(()), |socket| Ok(socket.connect((self.other.ip(), DISCARD))?))
    }

    pub fn socket(&self) -> &UdpSocket {
        self.socket.as_ref().expect("the check has closed this socket")
    }

    pub fn is_ipv4(&self) -> bool {
        self.address.is_ipv4()
    }

    /// The largest payload that fits `mtu` beyond the balancer.
    pub fn max_payload(&self, mtu: usize) -> usize {
        mtu - self.growth - if self.is_ipv4() { 28 } else { 48 }
    }

    #[allow(unsafe_code, reason = "nix can't set IPv4 options or IPv6 destination options")]
    pub fn set_ip_option(&self, option: IpOption, value: &[u8]) -> Result<()> {
        let [ipv4, ipv6] = match option {
            IpOption::TrafficClass => [libc::IP_TOS, libc::IPV6_TCLASS],
            IpOption::Ttl => [libc::IP_TTL, libc::IPV6_UNICAST_HOPS],
            IpOption::HeaderOptions => [libc::IP_OPTIONS, libc::IPV6_DSTOPTS],
        };
        let (level, name) =
            if self.is_ipv4() { (libc::IPPROTO_IP, ipv4) } else { (libc::IPPROTO_IPV6, ipv6) };
        let (socket, length) = (self.socket().as_raw_fd(), value.len().try_into()?);
        // SAFETY: the kernel reads `length` bytes of `value`, and none of these options holds a pointer.
        Errno::result(unsafe { libc::setsockopt(socket, level, name, value.as_ptr().cast(), length) })?;
        Ok(())
    }

    /// The packet that its socket would send.
    pub fn packet(&self, payload: &[u8]) -> Packet {
        Packet::udp(self.address, self.other, payload)
    }

    /// Puts any bytes behind an Ethernet header.
    pub fn send_raw(&self, packet: &[u8]) -> Result<()> {
        self.tap.send(&[&self.link.get(), packet].concat())
    }

    /// Like [`Self::send_raw`], with a VLAN tag that has the priority 5 and the id 0.
    pub fn send_with_priority(&self, packet: &[u8]) -> Result<()> {
        let link = self.link.get();
        self.tap.send(&[&link[..12], &[0x81, 0, 5 << 5, 0], &link[12..], packet].concat())
    }

    /// Sends once, and returns the datagram as it arrived.
    pub fn deliver(&self, to: &Peer, payload: &[u8]) -> Result<Packet> {
        self.socket().send(payload)?;
        to.expect(payload).with_context(|| format!("{} bytes", payload.len()))
    }

    pub fn receive(&self) -> std::io::Result<Vec<u8>> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            match self.socket().recv(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result.map(|length| buffer[..length].to_vec()),
            }
        }
    }

    pub fn has_datagram(&self) -> bool {
        recv(self.socket().as_raw_fd(), &mut [], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT).is_ok()
    }

    pub fn expect(&self, payload: &[u8]) -> Result<Packet> {
        Ok(Packet::join(&self.expect_all(&[payload])?).remove(0))
    }

    /// Checks that exactly these datagrams reach the socket, with right headers. Returns their packets.
    pub fn expect_all(&self, payloads: &[&[u8]]) -> Result<Vec<Packet>> {
        let payloads: Vec<_> = payloads.iter().map(|payload| [&self.header, *payload].concat()).collect();
        let received: std::io::Result<Vec<_>> = payloads.iter().map(|_| self.receive()).collect();
        let arrivals = self.take_captured()?;
        let packets: Vec<_> = arrivals.iter().filter(|packet| packet.protocol == UDP).cloned().collect();
        let judge = || {
            let (received, datagrams) =
                (received.context("the socket heard too little")?, Packet::join(&packets));
            let ends = Some((self.other, self.address));
            ensure!(datagrams.iter().all(|it| it.endpoints() == ends), "not all came from {}", self.other);
            let mut lists = [
                payloads.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                received.iter().map(Vec::as_slice).collect(),
                datagrams.iter().map(Packet::payload).collect::<Result<_>>()?,
            ];
            lists.iter_mut().for_each(|list| list.sort());
            let sizes = || lists.each_ref().map(|list| Vec::from_iter(list.iter().map(|it| it.len())));
            ensure!(lists.iter().all(|list| *list == lists[0]), "sent, received, on the wire: {:?}", sizes());
            Ok(())
        };
        judge().with_context(|| format!("{} saw {:?}", self.address, &arrivals[..arrivals.len().min(6)]))?;
        Ok(packets)
    }

    /// The packets for its address since the last call.
    pub fn take_captured(&self) -> Result<Vec<Packet>> {
        let mut arrivals = Vec::new();
        for (link, packet) in self.tap.take_packets()? {
            if packet.destination == self.address.ip() {
                arrivals.push(packet);
            } else if packet.destination == self.other.ip() {
                self.link.set(link);
            }
        }
        Ok(arrivals)
    }
}
