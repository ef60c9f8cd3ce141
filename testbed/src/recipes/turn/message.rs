//! As much of STUN's wire format (RFC 8489) as a TURN client needs.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use ring::hmac;

const COOKIE: [u8; 4] = [0x21, 0x12, 0xa4, 0x42];
const HEADER: usize = 20;
const MESSAGE_INTEGRITY: u16 = 0x0008;

pub struct Message(Vec<u8>);

impl Message {
    /// `kind` holds the method and the class.
    pub fn new(kind: u16) -> Self {
        static TRANSACTIONS: AtomicU64 = AtomicU64::new(1);
        let id = TRANSACTIONS.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        Self([&kind.to_be_bytes()[..], &[0; 2], &COOKIE, &[0; 4], &id].concat())
    }

    pub fn parse(datagram: Vec<u8>) -> Result<Self> {
        ensure!(datagram.len() >= HEADER && datagram[4..8] == COOKIE, "{datagram:?} is no STUN message");
        Ok(Self(datagram))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn kind(&self) -> u16 {
        u16::from_be_bytes([self.0[0], self.0[1]])
    }

    pub fn with(mut self, attribute: u16, value: &[u8]) -> Self {
        self.0.extend([&attribute.to_be_bytes()[..], &(value.len() as u16).to_be_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        let length = (self.0.len() - HEADER) as u16;
        self.0[2..4].copy_from_slice(&length.to_be_bytes());
        self
    }

    pub fn with_address(self, attribute: u16, address: SocketAddr) -> Self {
        let (family, octets) = match address.ip() {
            IpAddr::V4(v4) => (1, v4.octets().to_vec()),
            IpAddr::V6(v6) => (2, v6.octets().to_vec()),
        };
        let value = [vec![0, family], self.xor(&address.port().to_be_bytes()), self.xor(&octets)].concat();
        self.with(attribute, &value)
    }

    /// The digest covers all before it, with a length that counts the digest too.
    pub fn signed(self, key: &[u8]) -> Self {
        let covered = self.0.len();
        let Self(mut bytes) = self.with(MESSAGE_INTEGRITY, &[0; 20]);
        let digest = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), &bytes[..covered]);
        bytes[covered + 4..].copy_from_slice(digest.as_ref());
        Self(bytes)
    }

    pub fn get(&self, attribute: u16) -> Result<&[u8]> {
        let mut rest = &self.0[HEADER..];
        while let [a, b, c, d, tail @ ..] = rest {
            let length = usize::from(u16::from_be_bytes([*c, *d]));
            if u16::from_be_bytes([*a, *b]) == attribute {
                return tail.get(..length).context("an attribute is cut short");
            }
            rest = tail.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        anyhow::bail!("{:?} has no attribute {attribute:#x}", String::from_utf8_lossy(&self.0))
    }

    pub fn address(&self, attribute: u16) -> Result<SocketAddr> {
        let (head, octets) = self.get(attribute)?.split_at_checked(4).context("an address is cut short")?;
        let (port, octets) = (self.xor(&head[2..]), self.xor(octets));
        let v6 = |_| <[u8; 16]>::try_from(&octets[..]).map(IpAddr::from);
        let address = <[u8; 4]>::try_from(&octets[..]).map(IpAddr::from).or_else(v6)?;
        Ok((address, u16::from_be_bytes([port[0], port[1]])).into())
    }

    /// With the cookie and the transaction's id.
    fn xor(&self, bytes: &[u8]) -> Vec<u8> {
        bytes.iter().zip(&self.0[4..HEADER]).map(|(byte, mask)| byte ^ mask).collect()
    }
}
