//! Reading the connection id at the start of a datagram, or the server id in it.

use bytemuck::{Pod, Zeroable};

use crate::learned_ids::LearnedId;
use crate::{Address, GroupId, Port, mix};

/// How much of a payload is looked at.
pub const PEEK: usize = 32;
/// In bytes.
pub const MAX_SERVER_ID_LENGTH: u8 = 6;

/// DTLS 1.2's content type for a record with a connection id (RFC 9146).
const TLS12_CID: u8 = 25;
/// DTLS 1.3's unified header, `001CSLEE`, with the C bit set (RFC 9147).
const UNIFIED_WITH_CID: u8 = 0b0011;
const QUIC_LONG_HEADER: u8 = 0x80;
/// WireGuard's messages that have a receiver index.
const HANDSHAKE_RESPONSE: u8 = 2;
const COOKIE_REPLY: u8 = 3;
const TRANSPORT_DATA: u8 = 4;

/// Where a backend group's connection ids hold their server id.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct IdFormat {
    pub protocol: IdProtocol,
    /// The length of the whole connection id.
    pub length: u8,
    /// 0 where ids are learned.
    pub server_id_length: u8,
    /// QUIC-LB's config id.
    pub config_id: u8,
}

/// The default is no protocol: no packet has a server id.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct IdProtocol(u8);

impl IdProtocol {
    pub const DTLS: Self = Self(1);
    pub const QUIC_LB: Self = Self(2);
    // The ids of these are learned.
    pub const STOCK_DTLS: Self = Self(3);
    pub const STOCK_QUIC: Self = Self(4);
    pub const WIREGUARD: Self = Self(5);
}

impl IdFormat {
    pub const WIREGUARD: Self = Self::learned(IdProtocol::WIREGUARD, 4);

    pub const fn learned(protocol: IdProtocol, length: u8) -> Self {
        Self { protocol, length, server_id_length: 0, config_id: 0 }
    }

    pub const fn is_learned(self) -> bool {
        matches!(self.protocol, IdProtocol::STOCK_DTLS | IdProtocol::STOCK_QUIC | IdProtocol::WIREGUARD)
    }

    /// The id to learn from a payload. It is read in whole words, so the payload must go on for up to seven bytes past
    /// the id. In all three protocols, an authentication tag sees to that.
    #[inline(always)]
    pub fn learned_id(self, payload: &impl Payload) -> Option<LearnedId> {
        let start = payload.word(0)?.to_le_bytes();
        let offset = match self.protocol {
            IdProtocol::WIREGUARD if matches!(start[0], TRANSPORT_DATA | COOKIE_REPLY) => {
                return LearnedId::new(u64::from_le_bytes(start) >> 32);
            }
            IdProtocol::WIREGUARD if start[0] == HANDSHAKE_RESPONSE => 8,
            IdProtocol::STOCK_QUIC if start[0] & QUIC_LONG_HEADER == 0 => 1,
            IdProtocol::STOCK_QUIC if start[5] == self.length => 6,
            IdProtocol::STOCK_DTLS if start[0] == TLS12_CID && start[1] == 0xfe => 11,
            IdProtocol::STOCK_DTLS if start[0] >> 4 == UNIFIED_WITH_CID => 1,
            _ => return None,
        };
        let leading = |word: u64, bytes: u8| word & u64::MAX.wrapping_shr(64 - 8 * u32::from(bytes.min(8)));
        let first = leading(payload.word(offset)?, self.length);
        if self.length <= 8 {
            return LearnedId::new(first);
        }
        // Of a longer id, the first sixteen bytes count.
        LearnedId::new(mix(first) ^ leading(payload.word(offset + 8)?, self.length - 8))
    }

    /// `start` is the start of a payload of `length` bytes. What lies past its end is ignored.
    #[inline(always)]
    pub fn server_id(self, start: &[u8; PEEK], length: u32) -> Option<u64> {
        let holds_id_at = |offset: u32| length >= offset + u32::from(self.length);
        let is_ours = |first_octet: u8| first_octet >> 5 == self.config_id;
        let leading = match self.protocol {
            IdProtocol::DTLS if start[0] == TLS12_CID && start[1] == 0xfe && holds_id_at(11) => {
                word::<11>(start)
            }
            IdProtocol::DTLS if start[0] >> 4 == UNIFIED_WITH_CID && holds_id_at(1) => word::<1>(start),
            IdProtocol::QUIC_LB if start[0] & QUIC_LONG_HEADER == 0 => {
                (is_ours(start[1]) && holds_id_at(1)).then(|| word::<2>(start))?
            }
            IdProtocol::QUIC_LB if start[5] >= self.length && is_ours(start[6]) && holds_id_at(6) => {
                word::<7>(start)
            }
            _ => return None,
        };
        Some(leading.wrapping_shr(64 - 8 * u32::from(self.server_id_length & 7)))
    }
}

pub trait Payload {
    /// The eight bytes at this offset, little-endian. `None` if the payload ends before they do.
    fn word(&self, offset: usize) -> Option<u64>;
}

/// The start of a payload, and the length of all of it.
impl Payload for (&[u8; PEEK], u32) {
    #[inline(always)]
    fn word(&self, offset: usize) -> Option<u64> {
        let bytes = self.0.get(offset..)?.first_chunk()?;
        (self.1 as usize >= offset + 8).then(|| u64::from_le_bytes(*bytes))
    }
}

#[inline(always)]
fn word<const OFFSET: usize>(bytes: &[u8; PEEK]) -> u64 {
    u64::from_be_bytes(core::array::from_fn(|index| bytes[OFFSET + index]))
}

/// The key in `SERVER_IDS`, whose value is a backend's id.
#[inline(always)]
pub const fn key(group: GroupId, server_id: u64) -> u64 {
    (group as u64) << (8 * MAX_SERVER_ID_LENGTH) | server_id
}

pub const fn group_of(key: u64) -> GroupId {
    (key >> (8 * MAX_SERVER_ID_LENGTH)) as GroupId
}

/// By backend: the associated clients whose connection ids have named it since the agent last cleared this.
///
/// Each client sets one of 64 bits, so a busy client counts once, and most packets write nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct NamedBy {
    /// The clients that are associated with this backend.
    pub own: u64,
    /// The clients that are associated with another.
    pub others: u64,
}

impl NamedBy {
    #[inline(always)]
    pub const fn bit(client: Address, port: Port) -> u64 {
        1 << (mix(mix(client.0[0] ^ port.0 as u64) ^ client.0[1]) >> 58)
    }
}
