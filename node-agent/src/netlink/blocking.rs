//! Requests about hooks, which are made outside the runtime. Their errors keep the kernel's own words.

use std::{fmt, io};

use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, NlasIterator};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

/// `nlmsghdr`, of which an error repeats the request's.
const HEADER: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

#[derive(Debug)]
pub struct Refusal {
    pub error: io::Error,
    /// What the kernel or a driver added.
    pub words: Option<String>,
}

impl Refusal {
    pub fn is(&self, codes: &[i32]) -> bool {
        self.error.raw_os_error().is_some_and(|code| codes.contains(&code))
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self { error, words: None }
    }
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        match refusal.words {
            // Callers tell a vanished interface by its code.
            Some(_) if !refusal.is(&[libc::ENODEV]) => Self::new(refusal.error.kind(), refusal.to_string()),
            _ => refusal.error,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.words {
            Some(words) => f.write_str(words),
            None => self.error.fmt(f),
        }
    }
}

/// Returns the objects that answer it.
pub fn request(message: Message, flags: u16) -> Result<Vec<Message>, Refusal> {
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.set_ext_ack(true)?;
    socket.set_cap_ack(true)?;
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;

    let mut objects = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Some(length) = rest.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes) as usize) {
            // Another owner's object may be of a kind that we can't read.
            match NetlinkMessage::<Message>::deserialize(rest).map(|answer| answer.payload) {
                Ok(NetlinkPayload::InnerMessage(object)) => objects.push(object),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(Refusal { error: error.to_io(), words: words_in(&error.header) });
                }
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(objects),
                _ => {}
            }
            rest = rest.get(length.max(HEADER).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn words_in(error: &[u8]) -> Option<String> {
    let mut attributes = NlasIterator::new(error.get(HEADER..)?).map_while(Result::ok);
    let words = attributes.find(|attribute| attribute.kind() == NLMSGERR_ATTR_MSG)?;
    Some(String::from_utf8_lossy(words.value()).trim_end_matches('\0').to_owned())
}
