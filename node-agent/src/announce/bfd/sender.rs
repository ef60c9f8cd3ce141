//! A session's own socket, which gives its packets one source port.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::ops::RangeInclusive;

use nix::net::if_::if_indextoname;
use nix::sys::socket::{setsockopt, sockopt};
use ulb_core::announce::bfd::ControlPacket;

use super::{BfdPath, TTL};

/// RFC 5881, section 4. The kernel's ephemeral ports start lower.
const SOURCE_PORTS: RangeInclusive<u16> = 49152..=65535;
/// DSCP CS6, for network control.
const TRAFFIC_CLASS: i32 = 0xc0;

pub struct Sender {
    /// Not connected, so that ICMP errors fail no later packet.
    socket: UdpSocket,
    to: SocketAddr,
}

impl Sender {
    pub fn open(path: &BfdPath, random: u64) -> io::Result<Self> {
        let ports = SOURCE_PORTS.cycle().skip(random as usize % SOURCE_PORTS.len()).take(SOURCE_PORTS.len());
        let socket = ports
            .map(|port| UdpSocket::bind(path.socket_address(path.local, port)))
            .find(|bound| !bound.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
            .unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))?;
        socket.set_nonblocking(true)?;
        if path.local.is_ipv4() {
            setsockopt(&socket, sockopt::Ipv4Ttl, &TTL.into())?;
            setsockopt(&socket, sockopt::Ipv4Tos, &TRAFFIC_CLASS)?;
        } else {
            setsockopt(&socket, sockopt::Ipv6Ttl, &TTL.into())?;
            setsockopt(&socket, sockopt::Ipv6TClass, &TRAFFIC_CLASS)?;
        }
        // The host's own queues go by the priority, which the traffic class does not raise.
        setsockopt(&socket, sockopt::Priority, &6)?;
        if let Some(index) = path.interface {
            let name = if_indextoname(index)?.to_string_lossy().into_owned();
            setsockopt(&socket, sockopt::BindToDevice, &name.into())?;
        }
        Ok(Self { socket, to: path.socket_address(path.peer, path.port()) })
    }

    pub fn send(&self, packet: &ControlPacket) -> io::Result<()> {
        self.socket.send_to(&packet.encode(), self.to).map(drop)
    }
}
