//! A router that sends just the bytes that a test gives it.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use ulb_testbed::{DEADLINE, Host, wait_for};

use super::scene::ROUTER_ASN;

pub const OPEN: u8 = 1;
pub const UPDATE: u8 = 2;
pub const NOTIFICATION: u8 = 3;
pub const KEEPALIVE: u8 = 4;
const ROUTE_REFRESH: u8 = 5;
const HEADER: usize = 19;

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0xff; 16][..], &((HEADER + body.len()) as u16).to_be_bytes(), &[kind], body].concat()
}

/// For IPv4 and IPv6. A hold time of 0 spares both sides the keepalives.
pub fn open(version: u8, hold_seconds: u8) -> Vec<u8> {
    let [_, _, high, low] = ROUTER_ASN.to_be_bytes();
    let parameters = [14, 2, 12, 1, 4, 0, 1, 0, 1, 1, 4, 0, 2, 0, 1];
    message(OPEN, &[&[version, high, low, 0, hold_seconds, 10, 0, 0, 100][..], &parameters].concat())
}

pub fn handshake() -> Vec<u8> {
    [open(4, 0), message(KEEPALIVE, &[])].concat()
}

pub fn ipv4_refresh() -> Vec<u8> {
    message(ROUTE_REFRESH, &[0, 1, 0, 1])
}

pub struct Mock(TcpListener);

impl Mock {
    /// Its receive buffer is as small as can be, so that the agent soon notices when it does not read.
    pub fn listen(host: &Host, address: IpAddr) -> Result<Self> {
        let listener = host.enter(|| Ok(TcpListener::bind((address, 179))?))?;
        setsockopt(&listener, sockopt::RcvBuf, &0)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// Takes the next connection, and its OPEN.
    pub fn accept(&self) -> Result<Connection> {
        let (stream, _) = wait_for("the agent to connect", || Ok(self.0.accept()?))?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        let mut connection = Connection(stream);
        connection.read_until(OPEN)?;
        Ok(connection)
    }
}

pub struct Connection(TcpStream);

impl Connection {
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all(bytes)?)
    }

    /// The body of the next message of this kind.
    pub fn read_until(&mut self, kind: u8) -> Result<Vec<u8>> {
        loop {
            let mut header = [0; HEADER];
            self.0.read_exact(&mut header)?;
            ensure!(header[..16] == [0xff; 16], "{header:?} is no header");
            let mut body = vec![0; usize::from(u16::from_be_bytes([header[16], header[17]])) - HEADER];
            self.0.read_exact(&mut body)?;
            if header[18] == kind {
                return Ok(body);
            }
            ensure!(header[18] != NOTIFICATION, "the agent ended the session with {body:?}");
        }
    }

    /// Reads up to an UPDATE with the host route to `address`, which must be of IPv4.
    pub fn read_route(&mut self, address: IpAddr) -> Result<()> {
        let IpAddr::V4(address) = address else { anyhow::bail!("{address} is not of IPv4") };
        let route = [&[32][..], &address.octets()].concat();
        while !self.read_until(UPDATE)?.windows(route.len()).any(|bytes| bytes == route) {}
        Ok(())
    }
}
