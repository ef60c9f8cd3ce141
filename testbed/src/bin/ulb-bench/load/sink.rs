//! Where generated packets end: counted, and dropped as cheaply as can be.

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{setsockopt, sockopt};
use ulb_testbed::Interface;

use super::assembler::Operation::{Add, And, ShiftLeft};
use super::assembler::Register::{R0, R1, R2, R6};
use super::assembler::{Code, Helper, Size};
use super::bpf::{self, NATIVE_XDP, Single, TCX_INGRESS};

const SHARDS: usize = 2;

/// Choose the form that packets arrive in, or the sender pays for their conversion.
#[derive(Clone, Copy)]
pub enum Hook {
    /// For raw frames.
    Xdp,
    /// For what has been through the kernel's stack.
    Tc,
}

/// Takes all the IPv4 UDP that arrives on an interface.
pub struct Sink {
    /// By CPU, so that two don't wait for one cache line, and then by the last byte of the destination.
    counters: Single<[[u64; 256]; SHARDS]>,
    _link: OwnedFd,
}

impl Sink {
    pub fn attach(interface: &Interface, hook: Hook) -> Result<Self> {
        const ETHER_TYPE: i16 = 12;
        const PROTOCOL: i16 = 23;
        const DESTINATION_END: i16 = 33;
        let (kind, packet_field, pass, drop) = match hook {
            Hook::Xdp => (NATIVE_XDP, 0, 2, 1),
            Hook::Tc => (TCX_INGRESS, 76, 0, 2),
        };
        let (counters, mut code) = (Single::array([[0; _]; _])?, Code::default());
        code.packet_into_r6(packet_field, i32::from(DESTINATION_END) + 1, pass);
        code.load(Size::U16, R2, R6, ETHER_TYPE).finish_unless(R2, 0x0800_u16.to_be().into(), pass);
        code.load(Size::U8, R2, R6, PROTOCOL).finish_unless(R2, libc::IPPROTO_UDP, pass);
        code.call(Helper::ThisCpu).apply(And, R0, SHARDS as i32 - 1).apply(ShiftLeft, R0, 8);
        code.load(Size::U8, R2, R6, DESTINATION_END).combine(Add, R2, R0).apply(ShiftLeft, R2, 3);
        code.point_at(R1, counters.map()).combine(Add, R1, R2).count(R1).finish(drop);
        let program = bpf::load(&kind, &code)?;
        let link =
            interface.host().enter(|| bpf::attach(&kind, &program, if_nametoindex(interface.name())?))?;
        Ok(Self { counters, _link: link })
    }

    pub fn arrived_for_anyone(&self) -> Result<u64> {
        Ok(self.counters.read()?.iter().flatten().sum())
    }

    /// How many packets have come for these addresses.
    pub fn arrived(&self, addresses: &[Ipv4Addr]) -> Result<u64> {
        let counters = self.counters.read()?;
        let of = |address: &Ipv4Addr| counters.map(|shard| shard[usize::from(address.octets()[3])]);
        Ok(addresses.iter().flat_map(of).sum())
    }
}

/// A socket that nobody reads. Once its few places are full, the kernel counts each datagram as a drop.
pub struct SocketSink(UdpSocket);

impl SocketSink {
    pub fn bind_here(port: u16) -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?;
        setsockopt(&socket, sockopt::RcvBuf, &0)?;
        Ok(Self(socket))
    }

    pub fn arrived(&self) -> Result<u64> {
        const SO_MEMINFO: i32 = 55;
        const DROPS: usize = 8;
        let mut facts = [0_u32; DROPS + 1];
        let (socket, mut length) = (self.0.as_raw_fd(), size_of_val(&facts).try_into()?);
        // SAFETY: the kernel writes no more than `length` bytes.
        Errno::result(unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, SO_MEMINFO, facts.as_mut_ptr().cast(), &raw mut length)
        })?;
        Ok(facts[DROPS].into())
    }
}
