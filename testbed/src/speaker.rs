//! A stand-in for MetalLB's speaker: a program that answers ARP or NDP for an address that its host does not have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{
    AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType, recvfrom, sendto, setsockopt,
    socket, sockopt,
};
use nix::unistd::gettid;

use crate::Host;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
const PAUSE: Duration = Duration::from_millis(5);
/// Ethernet and IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const SOLICITATION: u8 = 135;
/// Like MetalLB's, it has the solicited flag, and not the override flag.
const ADVERTISEMENT: [u8; 8] = [136, 0, 0, 0, 0x40, 0, 0, 0];
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// Answers on a host's `eth0`, until it is stopped or dropped.
pub struct Speaker {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Result<()>>,
}

/// Answers the questions that have come since its last call.
type Responder = Box<dyn Fn() -> Result<()> + Send>;

impl Speaker {
    pub fn start(host: &Host, address: IpAddr) -> Result<Self> {
        let text = host.interface("eth0").mac()?;
        let mac = text.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect::<Result<_, _>>()?;
        let respond = host.enter(|| match address {
            IpAddr::V4(address) => arp_responder(address, if_nametoindex("eth0")?, mac),
            IpAddr::V6(address) => ndp_responder(address, if_nametoindex("eth0")?, mac),
        })?;
        let (stop, stopped) = mpsc::channel();
        let (tell_id, id) = mpsc::channel();
        let run = move || {
            tell_id.send(gettid())?;
            while stopped.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                respond()?;
            }
            Ok(())
        };
        let thread = std::thread::spawn(run);
        // ulb takes an address whose probe is not answered within 100 ms, and the tests keep all cores busy.
        let renice = Command::new("renice").args(["-20", &id.recv()?.to_string()]).output()?;
        ensure!(renice.status.success(), "renice: {}", String::from_utf8_lossy(&renice.stderr));
        Ok(Self { stop, thread })
    }

    pub fn stop(self) -> Result<()> {
        drop(self.stop);
        self.thread.join().map_err(|_| anyhow!("the speaker panicked"))?
    }
}

fn arp_responder(address: Ipv4Addr, ifindex: u32, mac: Vec<u8>) -> Result<Responder> {
    let socket = socket(AddressFamily::Packet, SockType::Datagram, FLAGS, SockProtocol::EthAll)?;
    setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
    Ok(Box::new(move || {
        let mut packet = [0; 28];
        while let Ok((_, Some(from))) = recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut packet) {
            let is_received =
                from.ifindex() == ifindex as usize && from.pkttype() != nix::libc::PACKET_OUTGOING;
            let is_request = packet[..6] == ARP_FORMAT && packet[6..8] == [0, 1];
            if is_received && is_request && packet[24..] == address.octets() {
                let reply = [&ARP_FORMAT[..], &[0, 2], &mac, &address.octets(), &packet[8..18]].concat();
                sendto(socket.as_raw_fd(), &reply, &from, MsgFlags::empty())?;
            }
        }
        Ok(())
    }))
}

fn ndp_responder(address: Ipv6Addr, ifindex: u32, mac: Vec<u8>) -> Result<Responder> {
    let socket = socket(AddressFamily::Inet6, SockType::Raw, FLAGS, SockProtocol::IcmpV6)?;
    setsockopt(&socket, sockopt::Ipv6Ttl, &255)?;
    // The standard library can join a multicast group, and has no type for a raw socket.
    let socket = UdpSocket::from(socket);
    let group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | address.to_bits() & 0xff_ffff;
    socket.join_multicast_v6(&group.into(), ifindex)?;
    Ok(Box::new(move || {
        let mut message = [0; 24];
        while let Ok((_, from)) = socket.recv_from(&mut message) {
            if message[0] == SOLICITATION && message[8..] == address.octets() {
                socket.send_to(
                    &[&ADVERTISEMENT[..], &address.octets(), &TARGET_MAC_OPTION, &mac].concat(),
                    from,
                )?;
            }
        }
        Ok(())
    }))
}
