//! Netlink requests from outside the async runtime. Their errors keep the kernel's message (extended ACK).

use std::{fmt, io};

use aya_obj::generated::nlmsgerr_attrs::NLMSGERR_ATTR_MSG;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

/// The most that the kernel puts into one part of a dump.
const LARGEST_PART: usize = 32 << 10;

#[derive(Debug)]
pub struct NetlinkError {
    pub cause: io::Error,
    /// The explanation that the kernel or a driver added.
    pub message: Option<String>,
}

impl NetlinkError {
    pub fn is(&self, codes: &[i32]) -> bool {
        self.cause.raw_os_error().is_some_and(|code| codes.contains(&code))
    }
}

impl From<io::Error> for NetlinkError {
    fn from(error: io::Error) -> Self {
        Self { cause: error, message: None }
    }
}

impl From<NetlinkError> for io::Error {
    fn from(error: NetlinkError) -> Self {
        match error.message {
            // ENODEV keeps its code, by which callers recognize a vanished interface.
            Some(_) if !error.is(&[libc::ENODEV]) => Self::new(error.cause.kind(), error.to_string()),
            _ => error.cause,
        }
    }
}

impl fmt::Display for NetlinkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => f.write_str(message),
            None => self.cause.fmt(f),
        }
    }
}

/// Sends one rtnetlink request, and returns the objects that answer it.
pub fn request(message: RouteNetlinkMessage, flags: u16) -> Result<Vec<RouteNetlinkMessage>, NetlinkError> {
    request_on(NETLINK_ROUTE, message, flags, Some)
}

/// As [`request`], but the kernel applies a dump's filters, which it otherwise ignores.
pub fn strict_request(
    message: RouteNetlinkMessage,
    flags: u16,
) -> Result<Vec<RouteNetlinkMessage>, NetlinkError> {
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.set_netlink_get_strict_chk(true)?;
    exchange(&socket, message, flags, Some)
}

/// Sends one request of any netlink protocol, and returns what `pick` makes of the objects that answer it.
pub fn request_on<M, T>(
    protocol: isize,
    message: M,
    flags: u16,
    pick: impl Fn(M) -> Option<T>,
) -> Result<Vec<T>, NetlinkError>
where
    M: NetlinkSerializable + NetlinkDeserializable,
{
    exchange(&Socket::new(protocol)?, message, flags, pick)
}

fn exchange<M, T>(
    socket: &Socket,
    message: M,
    flags: u16,
    pick: impl Fn(M) -> Option<T>,
) -> Result<Vec<T>, NetlinkError>
where
    M: NetlinkSerializable + NetlinkDeserializable,
{
    socket.set_ext_ack(true)?;
    socket.set_cap_ack(true)?;
    let mut request = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    // The kernel sizes a dump's parts by the largest buffer that it has seen. For each part of a dump of nftables' chains
    // it walks past all earlier ones, and kube-proxy has a chain for each endpoint.
    socket.recv(&mut Vec::with_capacity(LARGEST_PART), libc::MSG_PEEK)?;

    let mut objects = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Ok(length) = NetlinkBuffer::new_checked(rest).map(|message| message.length() as usize) {
            // Another owner's object may be of a kind that we can't read.
            match NetlinkMessage::<M>::deserialize(rest).map(|answer| answer.payload) {
                Ok(NetlinkPayload::InnerMessage(object)) => objects.extend(pick(object)),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(NetlinkError { cause: error.to_io(), message: extended_ack(&error.header) });
                }
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(objects),
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// The message in an error, which starts with a copy of the request's header.
fn extended_ack(error: &[u8]) -> Option<String> {
    let mut attributes = NlasIterator::new(error.get(size_of::<libc::nlmsghdr>()..)?).map_while(Result::ok);
    let message = attributes.find(|attribute| attribute.kind() == NLMSGERR_ATTR_MSG as u16)?;
    Some(String::from_utf8_lossy(message.value()).trim_end_matches('\0').to_owned())
}
