//! Addresses and ports in network byte order, as words that the kernel programs compare cheaply.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

use crate::mix;

/// An IPv6 address, or an IPv4-mapped one.
#[repr(transparent)]
#[derive(Clone, Copy, Default, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Address(pub [u64; 2]);

impl Address {
    const MAPPED: u64 = 0xffff_0000;

    /// From the four bytes as they lie in a packet.
    #[inline(always)]
    pub const fn from_v4_word(word: u32) -> Self {
        Self([0, (word as u64) << 32 | Self::MAPPED])
    }

    /// An IPv4 address's four bytes, or an IPv6 address's last four.
    #[inline(always)]
    pub const fn v4_word(self) -> u32 {
        (self.0[1] >> 32) as u32
    }

    #[inline(always)]
    pub const fn first_v4_octet(self) -> u8 {
        self.v4_word().to_ne_bytes()[0]
    }

    /// No host has an IPv6 address in `::/64`, and the programs forward no such packet.
    #[inline(always)]
    pub const fn is_v4(self) -> bool {
        self.0[0] == 0
    }

    /// Whether two addresses of one family lie in the same /16, or in IPv6 the same /48.
    #[inline(always)]
    pub const fn is_near(self, other: Self) -> bool {
        if self.is_v4() {
            (self.v4_word() ^ other.v4_word()) << 16 == 0
        } else {
            (self.0[0] ^ other.0[0]) << 16 == 0
        }
    }

    /// Thirty-two bits that depend on all of the address.
    #[inline(always)]
    pub const fn fold(self) -> u32 {
        if self.is_v4() {
            return self.v4_word();
        }
        (mix(mix(self.0[0]) ^ self.0[1]) >> 32) as u32
    }
}

// By hand, because the derived comparison of an array becomes a byte loop in BPF.
impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0[1] == other.0[1] && self.0[0] == other.0[0]
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let v6 = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        Self(bytemuck::cast(v6.octets()))
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        IpAddr::from(*self).fmt(f)
    }
}

/// A port as it lies in a packet.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Port(pub u16);

impl Port {
    pub const NONE: Self = Self(0);

    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Endpoint {
    pub address: Address,
    /// The port, widened so that one store fills the key.
    port: u64,
}

impl Endpoint {
    #[inline(always)]
    pub const fn new(address: Address, port: Port) -> Self {
        Self { address, port: port.0 as u64 }
    }

    #[inline(always)]
    pub const fn port(&self) -> Port {
        Port(self.port as u16)
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(socket: SocketAddr) -> Self {
        Self::new(socket.ip().into(), Port::new(socket.port()))
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.address.into(), endpoint.port().number())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

/// Both ends of a packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub source: Endpoint,
    pub destination: Endpoint,
}

impl Flow {
    /// The flow of an answer.
    #[inline(always)]
    pub const fn reversed(&self) -> Self {
        Self { source: self.destination, destination: self.source }
    }
}
