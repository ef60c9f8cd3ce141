//! What SNAT costs in each direction, beside plain forwarding and nftables' DNAT with masquerade.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::{Result, bail, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use ulb_testbed::{Host, Lab, Process, wait_for};

use super::peers::start_nftables;
use crate::cpu::Core;
use crate::load::{Flow, Generator, Hook, Receiver, Route, Sink, compare};
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::standalone::{SERVERS, VIP, start_agent, start_agent_with_snat, wire};
use crate::{progress, row};

/// A masquerade to one address has about 64,000 ports for each server.
const CLIENTS: [u32; 2] = [1024, 65_536];
const SYSTEMS: [System; 3] = [System::Snat, System::Plain, System::Masquerade];
/// How much of each other system's CPU that SNAT may take.
const SHARES: [f64; 2] = [1.25, 0.25];

#[derive(Clone, Copy, PartialEq)]
enum System {
    Snat,
    Plain,
    Masquerade,
}

impl System {
    fn name(self) -> &'static str {
        match self {
            Self::Snat => "ulb with SNAT",
            Self::Plain => "ulb",
            Self::Masquerade => "nftables DNAT and masquerade",
        }
    }

    fn hook(self) -> Hook {
        if self == Self::Masquerade { Hook::Tc } else { Hook::Xdp }
    }
}

pub fn run(options: &Options, core: Core) -> Result<Findings> {
    let mut table = Table::new(
        &format!("64-byte packets, on one core; medians of {} rounds", options.rounds),
        &["clients", "direction", "system", "ns a packet", "lost, %"],
    );
    let mut findings = Findings::default();
    for clients in CLIENTS {
        let size = figure(clients.into());
        progress(&format!("{size} clients with SNAT, in each direction"));
        let start = |&system| Rig::start(options, core, system, clients);
        let rigs = SYSTEMS.iter().map(start).collect::<Result<Vec<_>>>()?;
        for (direction, is_reply) in [("to servers", false), ("to clients", true)] {
            let routes = rigs.iter().map(|rig| rig.route(is_reply)).collect::<Result<Vec<_>>>()?;
            let costs = compare(core, &routes, options.rounds)?.costs;
            for (route, cost) in routes.iter().zip(&costs) {
                table.push(row![
                    &*size,
                    direction,
                    &*route.name,
                    cost.nanoseconds.median(),
                    cost.lost_percent()
                ]);
            }
            for ((other, cost), share) in routes.iter().zip(&costs).skip(1).zip(SHARES) {
                let name = format!("CPU a packet {direction}, {size} clients: SNAT ÷ {}", other.name);
                let ratio = costs[0].nanoseconds.paired_ratio(&cost.nanoseconds);
                findings.targets.push(Target::at_most(&name, ratio, share));
            }
        }
    }
    findings.tables.push(table);
    Ok(findings)
}

struct Rig {
    agent: Option<Process>,
    sink: Sink,
    receiver: Receiver,
    system: System,
    /// From each client's server, to the source that it saw.
    replies: Vec<Flow>,
    world: Host,
    balancer: Host,
}

impl Rig {
    fn start(options: &Options, core: Core, system: System, clients: u32) -> Result<Self> {
        let (world, balancer) = wire(&Lab::new()?)?;
        let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
        let agent = match system {
            System::Snat => Some(start_agent_with_snat(options, &balancer)?),
            System::Plain => Some(start_agent(options, &balancer, "")?),
            System::Masquerade => start_masquerade(&balancer).map(|()| None)?,
        };
        let replies = meet_clients(&world, &balancer, clients)?;
        let sink = Sink::attach(&far, system.hook())?;
        Ok(Self {
            receiver: Receiver::new(&far, &near, core)?,
            agent,
            sink,
            system,
            replies,
            world,
            balancer,
        })
    }

    fn route(&self, is_reply: bool) -> Result<Route<'_>> {
        let (from, to) = (self.world.interface("eth0"), self.balancer.interface("eth0"));
        let (generator, receivers) = if is_reply {
            // The sink tells addresses apart by their last byte.
            let clients = (0..=u8::MAX).map(|last| Ipv4Addr::new(100, 64, 0, last));
            (Generator::of_flows(&from, &to, &self.replies)?, clients.collect())
        } else {
            (Generator::new(&from, &to, VIP, self.replies.len().try_into()?)?, SERVERS.to_vec())
        };
        Ok(Route {
            name: self.system.name().to_owned(),
            generator,
            receiver: &self.receiver,
            hook: self.system.hook(),
            arrived: Box::new(move || self.sink.arrived(&receivers)),
            processes: self.agent.iter().map(Process::pid).collect(),
            keeps_clients: true,
        })
    }
}

fn start_masquerade(host: &Host) -> Result<()> {
    start_nftables(host)?;
    host.sh("nft 'add chain ip bench postrouting { type nat hook postrouting priority srcnat; }
                  add rule ip bench postrouting ct status dnat masquerade'
             sysctl -qw net.netfilter.nf_conntrack_udp_timeout_stream=3600")
        .map(drop)
}

/// Sends from each client until the servers have heard all. Returns the flows of their replies.
fn meet_clients(world: &Host, balancer: &Host, clients: u32) -> Result<Vec<Flow>> {
    let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
    world.sh(&format!("ip route add default via {}", VIP.ip()))?;
    // A veth takes XDP's frames only with GRO, or with a program of its own.
    far.set_gro(true)?;
    let (generator, mut flows) = (Generator::new(&far, &near, VIP, clients)?, BTreeSet::new());
    let listen = |address| {
        let server = SocketAddrV4::new(address, VIP.port());
        let socket = world.udp_socket(server.into())?;
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20))?;
        socket.set_nonblocking(true)?;
        anyhow::Ok((server, socket))
    };
    let servers = [listen(SERVERS[0])?, listen(SERVERS[1])?];
    wait_for("the servers to hear every client", || {
        generator.meet_each(100_000)?;
        for (server, socket) in &servers {
            while let Ok((_, source)) = socket.recv_from(&mut [0]) {
                let SocketAddr::V4(source) = source else { bail!("{source} is not IPv4") };
                flows.insert((*server, source));
            }
        }
        ensure!(flows.len() == clients as usize, "they have heard {}", flows.len());
        Ok(())
    })?;
    far.set_gro(false)?;
    Ok(flows.into_iter().collect())
}
