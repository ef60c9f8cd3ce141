//! BGP's messages. `netgauze` writes OPENs and UPDATEs, and reads capabilities.
//!
//! Its reader for whole messages refuses some that routers may send: an OPEN with an unknown address family
//! or with long parameters, and a NOTIFICATION with a new subcode. It would also decode routes that nobody
//! here wants. So the framing is ours.

mod check;
mod notification;
mod open;
#[cfg(test)]
mod tests;
mod update;

use netgauze_bgp_pkt::BgpMessage;
use netgauze_iana::address_family::AddressType;
use netgauze_parse_utils::WritablePdu;

pub use self::notification::{Code, Notification};
pub use self::open::{Open, Restart};
pub use self::update::{Sender, end_of_rib, withdraw};
use crate::family::Family;

const MARKER: [u8; 16] = [0xff; 16];
const HEADER: usize = 19;
const MAX_MESSAGE: usize = 4096;
/// Stands for an AS number that does not fit in two bytes (RFC 6793).
const AS_TRANS: u16 = 23456;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Kind {
    Open = 1,
    Update = 2,
    Notification = 3,
    Keepalive = 4,
    RouteRefresh = 5,
}

pub struct Frame<'a> {
    pub kind: Kind,
    body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first message off `bytes`, if all of it has come (RFC 4271, section 6.1).
    pub fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, Notification> {
        let Some(&[ref marker @ .., high, low, kind]) = bytes.first_chunk::<HEADER>() else {
            return Ok(None);
        };
        if *marker != MARKER {
            return Err(Code::NOT_SYNCHRONIZED.into());
        }
        let length = usize::from(u16::from_be_bytes([high, low]));
        let allowed = match Kind::from_repr(kind) {
            Some(Kind::Open) => 29..=MAX_MESSAGE,
            Some(Kind::Update | Kind::RouteRefresh) => 23..=MAX_MESSAGE,
            Some(Kind::Notification) => 21..=MAX_MESSAGE,
            Some(Kind::Keepalive) => HEADER..=HEADER,
            None => HEADER..=MAX_MESSAGE,
        };
        if !allowed.contains(&length) {
            return Err(Code::BAD_LENGTH.with(&[high, low]));
        }
        let kind = Kind::from_repr(kind).ok_or_else(|| Code::BAD_TYPE.with(&[kind]))?;
        Ok(bytes.split_off(..length).map(|message| Self { kind, body: &message[HEADER..] }))
    }

    pub fn open(&self) -> Result<Open, Notification> {
        Open::read(self.body)
    }

    pub fn notification(&self) -> Notification {
        Code(self.body[0], self.body[1]).with(&self.body[2..])
    }

    pub fn check_update(&self) -> Result<(), Notification> {
        check::update(self.body)
    }

    /// The family whose routes a ROUTE-REFRESH asks for. Other requests are ignored (RFC 2918).
    pub fn refresh(&self) -> Option<Family> {
        let &[high, low, 0, safi] = self.body else { return None };
        unicast_family([high, low], safi)
    }
}

/// Where the message ends that holds the byte before `offset`, among `messages` of our own.
pub fn boundary(messages: &[u8], offset: usize) -> usize {
    let mut end = 0;
    while end < offset {
        end += usize::from(u16::from_be_bytes([messages[end + 16], messages[end + 17]]));
    }
    end
}

pub fn keepalive(output: &mut Vec<u8>) {
    write(&BgpMessage::KeepAlive, output);
}

fn write(message: &BgpMessage, output: &mut Vec<u8>) {
    message.write(output).expect("a vector takes any message");
}

fn address_type(family: Family) -> AddressType {
    match family {
        Family::V4 => AddressType::Ipv4Unicast,
        Family::V6 => AddressType::Ipv6Unicast,
    }
}

fn unicast_family(afi: [u8; 2], safi: u8) -> Option<Family> {
    match (afi, safi) {
        ([0, 1], 1) => Some(Family::V4),
        ([0, 2], 1) => Some(Family::V6),
        _ => None,
    }
}

/// Takes a length of one byte, or if `is_wide` of two, off `bytes`, and then as many bytes as it says.
fn take_sized<'a>(bytes: &mut &'a [u8], is_wide: bool) -> Option<&'a [u8]> {
    let length = bytes.split_off(..1 + usize::from(is_wide))?;
    bytes.split_off(..length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}
