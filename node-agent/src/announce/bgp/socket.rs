//! A session's TCP connection.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use ulb_core::announce::bgp::{ConnectError, Target};
use ulb_core::desired::Password;

/// DSCP CS6, for network control.
const TRAFFIC_CLASS: u32 = 48 << 2;
/// How long a router gets to read the last bytes and close its end.
const CLOSE_WAIT: Duration = Duration::from_secs(1);

pub async fn connect(target: Target) -> Result<TcpStream, ConnectError> {
    let address = target.endpoint.socket_address();
    let socket = open(&target).map_err(|error| ConnectError::Other(error.to_string()))?;
    if let Some(password) = &target.peer.password {
        sign(&socket, address, password).map_err(ConnectError::Other)?;
    }
    socket.connect(address).await.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => ConnectError::Refused,
        ErrorKind::ConnectionReset => ConnectError::Reset,
        // A blackhole route gives the second.
        ErrorKind::NetworkUnreachable | ErrorKind::InvalidInput => ConnectError::NoRoute,
        ErrorKind::HostUnreachable => ConnectError::Unreachable,
        ErrorKind::TimedOut => ConnectError::Silence,
        _ => ConnectError::Other(error.to_string()),
    })
}

fn open(target: &Target) -> io::Result<TcpSocket> {
    let is_ipv4 = target.endpoint.address.is_ipv4();
    let socket = if is_ipv4 { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    let options = SockRef::from(&socket);
    if is_ipv4 {
        options.set_ttl_v4(target.ttl().into())?;
        options.set_tos_v4(TRAFFIC_CLASS)?;
    } else {
        options.set_unicast_hops_v6(target.ttl().into())?;
        options.set_tclass_v6(TRAFFIC_CLASS)?;
    }
    options.set_tcp_nodelay(true)?;
    // The socket is then writable only once all that it took has left: see `try_write`.
    options.set_tcp_notsent_lowat(1)?;
    // A router may ask for a hold time of 0. Nothing else would then show that it has gone.
    let idle = target.peer.hold_time.max(Duration::from_secs(1));
    options.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(idle).with_retries(3))?;
    Ok(socket)
}

/// The kernel's `struct tcp_md5sig`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Md5Key {
    family: u16,
    /// The rest of a `sockaddr_storage`.
    address: [u8; 126],
    flags_and_prefix: [u8; 2],
    length: u16,
    ifindex: i32,
    key: [u8; libc::TCP_MD5SIG_MAXKEYLEN],
}

/// RFC 2385.
#[allow(unsafe_code, reason = "neither nix nor socket2 has this option")]
fn sign(socket: &TcpSocket, peer: SocketAddr, Password(password): &Password) -> Result<(), String> {
    let mut option = Md5Key::zeroed();
    // An empty key would turn signing off.
    let key = option.key.get_mut(..password.len()).filter(|key| !key.is_empty());
    key.ok_or("the password must have 1 to 80 bytes")?.copy_from_slice(password);
    option.length = password.len() as u16;
    // Before the address lies the port, and in IPv6 the flow label too.
    match peer {
        SocketAddr::V4(peer) => option.address[2..6].copy_from_slice(&peer.ip().octets()),
        SocketAddr::V6(peer) => option.address[6..22].copy_from_slice(&peer.ip().octets()),
    }
    option.family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u16;
    let (value, length) = ((&raw const option).cast(), size_of_val(&option) as libc::socklen_t);
    // SAFETY: `value` points to `length` bytes, which the kernel copies.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_MD5SIG, value, length) };
    Errno::result(result).map(drop).map_err(|error| {
        format!("the kernel refuses TCP MD5 ({}). It needs CONFIG_TCP_MD5SIG, and no FIPS mode", error.desc())
    })
}

/// Takes nothing while earlier bytes wait for the router's window. The kernel would take hours of
/// keepalives, and hide from the send hold timer that the router has stopped reading.
pub fn try_write(stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    stream.try_io(Interest::WRITABLE, || {
        if poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)? == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        SockRef::from(stream).send_with_flags(bytes, libc::MSG_NOSIGNAL)
    })
}

/// Reads on until the router closes too. Unread bytes would make the kernel send a reset, which may overtake
/// `last_words`.
pub async fn close(mut stream: TcpStream, last_words: &[u8]) {
    // The last words may queue behind what the router has yet to read.
    let _ = SockRef::from(&stream).set_tcp_notsent_lowat(i32::MAX as u32);
    let (mut reader, mut writer) = stream.split();
    let write = async { writer.write_all(last_words).await.and(writer.shutdown().await) };
    let read = async { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await };
    let _ = timeout(CLOSE_WAIT, async { tokio::join!(write, read) }).await;
}
