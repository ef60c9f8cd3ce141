//! Where generated packets end: counted, and dropped as cheaply as can be.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{setsockopt, sockopt};
use ulb_testbed::Interface;

use super::assembler::Operation::{Add, And, Set, ShiftLeft, Xor};
use super::assembler::Register::{R0, R1, R2, R6, R7};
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
    /// By CPU, so that two don't wait for one cache line, and then by the last byte of the destination, or by source.
    counters: Single<[[u64; 256]; SHARDS]>,
    _link: OwnedFd,
}

impl Sink {
    pub fn attach(interface: &Interface, hook: Hook) -> Result<Self> {
        const DESTINATION_END: i16 = 33;
        Self::counting(interface, hook, |code, count| {
            code.load(Size::U8, R2, R6, DESTINATION_END);
            count(code);
        })
    }

    /// Counts only what comes from one of `sources`. Read it by [`Self::arrived_from`].
    pub fn of_replies(interface: &Interface, sources: &[SocketAddrV4]) -> Result<Self> {
        const SOURCE_WORDS: [i16; 3] = [26, 28, 34];
        Self::counting(interface, Hook::Tc, |code, count| {
            for (index, source) in (0..).zip(sources) {
                let [a, b, c, d] = source.ip().octets();
                code.apply(Set, R2, 0);
                for (offset, word) in
                    SOURCE_WORDS.into_iter().zip([[a, b], [c, d], source.port().to_be_bytes()])
                {
                    code.load(Size::U16, R0, R6, offset).apply(Xor, R0, u16::from_ne_bytes(word).into());
                    code.combine(Add, R2, R0);
                }
                let mut matched = Code::default();
                count(matched.apply(Set, R2, index));
                code.if_zero(R2, &matched);
            }
        })
    }

    /// `choose` gets a function that emits the code to increment the counter whose index is in R2.
    fn counting(
        interface: &Interface,
        hook: Hook,
        choose: impl FnOnce(&mut Code, &dyn Fn(&mut Code)),
    ) -> Result<Self> {
        const ETHER_TYPE: i16 = 12;
        const PROTOCOL: i16 = 23;
        const SOURCE_PORT_END: i32 = 36;
        let (kind, packet_field, pass, drop) = match hook {
            Hook::Xdp => (NATIVE_XDP, 0, 2, 1),
            Hook::Tc => (TCX_INGRESS, 76, 0, 2),
        };
        let (counters, mut code) = (Single::array([[0; _]; _])?, Code::default());
        code.packet_into_r6(packet_field, SOURCE_PORT_END, pass);
        code.load(Size::U16, R2, R6, ETHER_TYPE).finish_unless(R2, 0x0800_u16.to_be().into(), pass);
        code.load(Size::U8, R2, R6, PROTOCOL).finish_unless(R2, libc::IPPROTO_UDP, pass);
        code.call(Helper::ThisCpu).apply(And, R0, SHARDS as i32 - 1).apply(ShiftLeft, R0, 8);
        code.combine(Set, R7, R0);
        choose(&mut code, &|code| {
            code.combine(Add, R2, R7).apply(ShiftLeft, R2, 3);
            code.point_at(R1, counters.map()).combine(Add, R1, R2).count(R1);
        });
        code.finish(drop);
        let program = bpf::load(&kind, &code)?;
        let link =
            interface.host().enter(|| bpf::attach(&kind, &program, if_nametoindex(interface.name())?))?;
        Ok(Self { counters, _link: link })
    }

    /// `source` is an index in those of [`Self::of_replies`].
    pub fn arrived_from(&self, source: usize) -> Result<u64> {
        Ok(self.counters.read()?.iter().map(|shard| shard[source]).sum())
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

#[cfg(test)]
mod tests {
    use anyhow::ensure;
    use ulb_testbed::{Lab, wait_for};

    use super::*;

    #[test]
    fn replies_count_only_from_their_own_address_and_port() -> Result<()> {
        let lab = Lab::new()?;
        let (from, to) = (lab.host("from")?, lab.host("to")?);
        from.interface("eth0").wire_to(&to.interface("eth0"))?;
        from.sh("ip address add 192.0.2.1/24 dev eth0; ip address add 192.0.2.2/24 dev eth0")?;
        to.sh("ip address add 192.0.2.9/24 dev eth0")?;
        let source = |host, port| SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, host), port);
        let counted = [source(1, 5683), source(2, 30_000)];
        let sink = Sink::of_replies(&to.interface("eth0"), &counted)?;
        for source in [source(2, 5683), source(1, 30_000), counted[0], counted[1], counted[1]] {
            from.udp_socket(source.into())?.send_to(b"reply", "192.0.2.9:9")?;
        }
        wait_for("the replies", || {
            let counts = [sink.arrived_from(0)?, sink.arrived_from(1)?];
            ensure!(counts == [1, 2], "{counts:?}");
            Ok(())
        })
    }
}
