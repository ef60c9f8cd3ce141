//! A single host whose tables start small, and a crowd of new clients that each want one answer.

use std::io::IoSlice;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::libc::{in_addr, in_pktinfo};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrIn, sendmsg, setsockopt, sockopt};
use serde_json::json;

use crate::cluster::manifests;
use crate::{Client, EchoServer, Host, Lab, wait_for};

/// Enough to take the tables through every size, from 16,384 up to the default.
pub const CLIENTS: u32 = 400_000;
pub const CLIENTS_A_SECOND: u32 = 50_000;
const VIP: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 1), 5683);
/// The clients have an address each, from this one on.
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
const BATCH: u32 = 50;

#[derive(Debug)]
pub struct Outcome {
    /// New clients a second.
    pub rate: f64,
    /// The clients that got no answer from the VIP.
    pub lost: u32,
    pub evicted: u32,
    /// How many the agent lists afterwards.
    pub associations: usize,
    pub log: String,
}

pub fn meet(agent: &Path) -> Result<Outcome> {
    let lab = Lab::new()?;
    let lan = lab.switch("lan")?;
    let plug = |name, address| {
        let host = lab.host(name)?;
        lan.connect(&host, "eth0", &[address])?.set_gro(true)?;
        host.interface("eth0").set_checksum_offload(false).map(|()| host)
    };
    let (outside, balancer) = (plug("outside", "10.0.0.100/24")?, plug("balancer", "10.0.0.1/24")?);
    let server = plug("server", "10.0.0.11/24")?;
    outside.sh("ip route add local 100.64.0.0/10 dev lo")?;
    balancer.sh("ip route add default via 10.0.0.100")?;
    server.sh("ip route add default via 10.0.0.1")?;
    let _echo = EchoServer::start(&server, "server", VIP.port())?;

    // Two ports lead to one of the server's, so each client needs a reply record, as a pod's does.
    let ports = [0, 1].map(|offset| json!({"port": VIP.port() + offset, "backendPort": VIP.port()}));
    let fields = json!({"ports": ports, "backends": {"static": [{"address": "10.0.0.11"}]}});
    let file = lab.dir().join("balancer.json");
    std::fs::write(&file, manifests::balancer("crowd", &[(*VIP.ip()).into()], fields).to_string())?;
    let flags = "standalone eth0 --xdp-mode native --http-port 9478 --initial-associations 16384 -f";
    let running = balancer.spawn(Command::new(agent).args(flags.split(' ')).arg(file))?;
    running.wait_for_log("ready: ")?;
    Client::connect_from(&outside, (FIRST_CLIENT, 1).into(), VIP.into())?.wait_until_answered()?;

    let (rate, answered) = send_and_count(&outside)?;
    wait_for("the tables to have grown", || balancer.ensure_not_resizing())?;
    let exported = balancer.run(Command::new(agent).arg("export"))?;
    Ok(Outcome {
        rate,
        lost: CLIENTS - answered,
        evicted: balancer.metric("ulb_associations_evicted_total", &[])? as u32,
        associations: exported.lines().filter(|line| line.contains("\"client\"")).count() - 1,
        log: running.log(),
    })
}

/// Returns the rate that it reached, and the number of answers.
fn send_and_count(outside: &Host) -> Result<(f64, u32)> {
    let socket = outside.udp_socket((Ipv4Addr::UNSPECIFIED, 40_000).into())?;
    setsockopt(&socket, sockopt::RcvBufForce, &(32 << 20))?;
    socket.set_nonblocking(true)?;
    let (start, mut answered) = (Instant::now(), 0);
    for sent in 1..=CLIENTS {
        send_from(&socket, Ipv4Addr::from_bits(FIRST_CLIENT.to_bits() + sent))?;
        if sent % BATCH == 0 {
            answered += take_answers(&socket);
            // The server's socket must never overflow, since that loss would not be ulb's.
            let deadline = Instant::now() + Duration::from_secs(1);
            while sent - answered > 4000 && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
                answered += take_answers(&socket);
            }
            if sent - answered > 4000 {
                break;
            }
            std::thread::sleep(
                (Duration::from_secs(sent.into()) / CLIENTS_A_SECOND).saturating_sub(start.elapsed()),
            );
        }
    }
    let (rate, deadline) =
        (f64::from(CLIENTS) / start.elapsed().as_secs_f64(), Instant::now() + crate::ANSWER_TIMEOUT);
    while answered < CLIENTS && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
        answered += take_answers(&socket);
    }
    Ok((rate, answered))
}

fn send_from(socket: &UdpSocket, source: Ipv4Addr) -> Result<()> {
    let address = |address: Ipv4Addr| in_addr { s_addr: address.to_bits().to_be() };
    let info = in_pktinfo {
        ipi_ifindex: 0,
        ipi_spec_dst: address(source),
        ipi_addr: address(Ipv4Addr::UNSPECIFIED),
    };
    let (payload, control) = ([IoSlice::new(b"=")], [ControlMessage::Ipv4PacketInfo(&info)]);
    Ok(sendmsg(socket.as_raw_fd(), &payload, &control, MsgFlags::empty(), Some(&SockaddrIn::from(VIP)))
        .map(drop)?)
}

fn take_answers(socket: &UdpSocket) -> u32 {
    let sources = std::iter::from_fn(|| socket.recv_from(&mut [0; 64]).ok());
    sources.filter(|(_, source)| *source == VIP.into()).count() as u32
}
