//! A single host whose tables start small, and a crowd of new clients that each want one answer.
//!
//! One packet socket plays the clients and the server, at the far end of one cable. With UDP sockets and a switch, the
//! crowd alone would need more than a core.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::socket::{MsgFlags, SockProtocol, recv, send, setsockopt, sockopt};
use serde_json::json;

use crate::cluster::manifests;
use crate::frames::{self, FIRST_PORT, Frame};
use crate::{ANSWER_TIMEOUT, Interface, Lab, wait_for};

/// Enough to take the tables through every size, from 16,384 up to the default.
pub const CLIENTS: u32 = 400_000;
pub const CLIENTS_A_SECOND: u32 = 50_000;
/// A little more, since a sender that aims at a rate always ends just below it.
const PACE: u32 = CLIENTS_A_SECOND + 500;
const VIP: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 1), 5683);
const SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 11);
const BATCH: u32 = 50;
/// With a batch more, still less than a veth's ring holds. A loss there would not be ulb's.
const MOST_UNANSWERED: u32 = 200;

#[derive(Debug)]
pub struct Outcome {
    /// New clients a second.
    pub rate: f64,
    /// The clients that got no answer from the VIP, or never sent because the answers had stopped.
    pub lost: u32,
    pub evicted: u32,
    /// How many the agent lists afterwards.
    pub associations: usize,
    pub log: String,
}

pub fn meet(agent: &Path) -> Result<Outcome> {
    let lab = Lab::new()?;
    let (outside, balancer) = (lab.host("outside")?, lab.host("balancer")?);
    let (far, uplink) = (outside.interface("eth0"), balancer.interface("eth0"));
    far.wire_to(&uplink)?;
    far.add_addresses(&["10.0.0.100/24", &format!("{SERVER}/24")])?;
    uplink.add_addresses(&["10.0.0.1/24"])?;
    far.set_gro(true)?;
    balancer.sh("ip route add default via 10.0.0.100")?;
    // Its kernel is only to answer ARP.
    outside.sh(
        "nft 'table ip crowd { chain arriving { type filter hook prerouting priority 0; policy drop; }; }'",
    )?;

    // Two ports lead to one of the server's, so each client needs a reply record, as a pod's does.
    let ports = [0, 1].map(|offset| json!({"port": VIP.port() + offset, "backendPort": VIP.port()}));
    let fields = json!({"ports": ports, "backends": {"static": [{"address": SERVER}]}});
    let file = lab.dir().join("balancer.json");
    std::fs::write(&file, manifests::balancer("crowd", &[(*VIP.ip()).into()], fields).to_string())?;
    let flags = "standalone eth0 --xdp-mode native --http-port 9478 --initial-associations 16384 -f";
    let running = balancer.spawn(Command::new(agent).args(flags.split(' ')).arg(file))?;
    running.wait_for_log("ready: ")?;
    let mut crowd = Crowd::new(&far, &uplink)?;
    wait_for("an answer to the probe", || crowd.probe())?;

    let rate = crowd.send_all()?;
    wait_for("the tables to have grown", || balancer.ensure_not_resizing())?;
    let exported = balancer.run(Command::new(agent).arg("export"))?;
    Ok(Outcome {
        rate,
        lost: CLIENTS - crowd.answered,
        evicted: balancer.metric("ulb_associations_evicted_total", &[])? as u32,
        associations: exported.lines().filter(|line| line.contains("\"client\"")).count() - 1,
        log: running.log(),
    })
}

struct Crowd {
    socket: OwnedFd,
    template: Frame,
    /// By client. The last is the probe.
    has_answer: Vec<bool>,
    /// Without the probe.
    answered: u32,
}

impl Crowd {
    fn new(far: &Interface, uplink: &Interface) -> Result<Self> {
        let (socket, own) = far.host().enter(|| frames::open_here(far.name(), Some(SockProtocol::EthAll)))?;
        setsockopt(&socket, sockopt::RcvBufForce, &(8 << 20))?;
        let first = SocketAddrV4::new(Ipv4Addr::new(100, 64, 0, 0), 0);
        let template = frames::frame(own, frames::mac(uplink)?, (first, VIP));
        Ok(Self { socket, template, has_answer: vec![false; CLIENTS as usize + 1], answered: 0 })
    }

    fn probe(&mut self) -> Result<()> {
        self.send(&frames::frame_of(CLIENTS, self.template))?;
        self.receive()?;
        ensure!(self.has_answer[CLIENTS as usize], "there is none");
        Ok(())
    }

    /// Returns the rate that it reached.
    fn send_all(&mut self) -> Result<f64> {
        let (start, mut sent) = (Instant::now(), 0);
        while sent < CLIENTS && self.wait_for_answers(sent.saturating_sub(MOST_UNANSWERED))? {
            std::thread::sleep((Duration::from_secs(sent.into()) / PACE).saturating_sub(start.elapsed()));
            let batch = sent..CLIENTS.min(sent + BATCH);
            sent = batch.end;
            batch.into_iter().try_for_each(|client| self.send(&frames::frame_of(client, self.template)))?;
        }
        let rate = f64::from(sent) / start.elapsed().as_secs_f64();
        self.wait_for_answers(sent).map(|_| rate)
    }

    /// Returns whether so many came in time.
    fn wait_for_answers(&mut self, count: u32) -> Result<bool> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        loop {
            let is_late = Instant::now() >= deadline;
            self.receive()?;
            if self.answered >= count || is_late {
                return Ok(self.answered >= count);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Echoes what has come for the server, and counts what has come from the VIP.
    fn receive(&mut self) -> Result<()> {
        let mut frame = [0; frames::LENGTH];
        while let Ok(length) = recv(self.socket.as_raw_fd(), &mut frame, MsgFlags::MSG_DONTWAIT) {
            // Of UDP over IPv4.
            if length != frames::LENGTH || frame[12..14] != [8, 0] || frame[23] != 17 {
                continue;
            }
            let word = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
            if frame[30..34] == SERVER.octets() {
                // Swapping the MACs, the addresses and the ports changes no checksum.
                for (at, length) in [(0, 6), (26, 4), (34, 2)] {
                    let (first, second) = frame[at..at + 2 * length].split_at_mut(length);
                    first.swap_with_slice(second);
                }
                self.send(&frame)?;
            } else if frame[26..30] == VIP.ip().octets() && word(34) == VIP.port() {
                let client = u32::from(word(36).wrapping_sub(FIRST_PORT)) << 16 | u32::from(word(32));
                let is_first =
                    self.has_answer.get_mut(client as usize).is_some_and(|it| !std::mem::replace(it, true));
                self.answered += u32::from(is_first && client < CLIENTS);
            }
        }
        Ok(())
    }

    fn send(&self, frame: &Frame) -> Result<()> {
        Ok(send(self.socket.as_raw_fd(), frame, MsgFlags::empty()).map(drop)?)
    }
}
