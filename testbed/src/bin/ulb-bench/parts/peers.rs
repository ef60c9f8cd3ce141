//! The systems of the parts `limit` and `ids`. Each gets a host, with one cable to a host that plays the
//! clients and both servers.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::unistd::Pid;
use ulb_testbed::{Host, Lab, Process, wait_for};

use crate::cpu::Core;
use crate::load::{Generator, Hook, Receiver, Route, Sink};
use crate::options::Options;
use crate::standalone::{CAPACITY, SERVERS, VIP, start_agent, start_agent_learning_ids, wire};

/// Each session takes a socket and one of the host's ephemeral ports.
const NGINX_SESSIONS: u32 = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum System {
    Ulb,
    UlbLearningIds,
    Nftables,
    Nginx,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ulb => "ulb",
            Self::UlbLearningIds => "ulb with learned ids",
            Self::Nftables => "nftables DNAT",
            Self::Nginx => "nginx stream",
        }
    }

    fn hook(self) -> Hook {
        if matches!(self, Self::Ulb | Self::UlbLearningIds) { Hook::Xdp } else { Hook::Tc }
    }

    /// How many clients it can remember here.
    fn room(self) -> Result<u32> {
        Ok(match self {
            Self::Ulb | Self::UlbLearningIds => CAPACITY,
            // This limit is the whole machine's, and not ours to raise.
            Self::Nftables => {
                fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max")?.trim().parse()?
            }
            Self::Nginx => NGINX_SESSIONS,
        })
    }
}

pub struct Rig {
    process: Option<Process>,
    sink: Sink,
    receiver: Receiver,
    system: System,
    clients: u32,
    world: Host,
    pub balancer: Host,
}

impl Rig {
    pub fn start(options: &Options, core: Core, system: System, clients: u32) -> Result<Self> {
        let (world, balancer) = wire(&Lab::new()?)?;
        let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
        let sink = Sink::attach(&far, system.hook())?;
        let process = match system {
            System::Ulb => Some(start_agent(options, &balancer, "")?),
            System::UlbLearningIds => Some(start_agent_learning_ids(options, &balancer)?),
            System::Nftables => start_nftables(&balancer).map(|()| None)?,
            System::Nginx => Some(start_nginx(&balancer, core, clients <= NGINX_SESSIONS)?),
        };
        Ok(Self {
            receiver: Receiver::new(&far, &near, core)?,
            process,
            sink,
            system,
            clients,
            world,
            balancer,
        })
    }

    pub fn route(&self) -> Result<Route<'_>> {
        let (from, to) = (self.world.interface("eth0"), self.balancer.interface("eth0"));
        Ok(Route {
            name: self.system.name().to_owned(),
            generator: Generator::new(&from, &to, VIP, self.clients)?,
            receiver: &self.receiver,
            hook: self.system.hook(),
            arrived: Box::new(|| self.sink.arrived(&SERVERS)),
            processes: self.process.iter().map(Process::pid).collect(),
            keeps_clients: self.clients <= self.system.room()?,
        })
    }
}

pub fn start_nftables(host: &Host) -> Result<()> {
    let ([first, second], vip, port) = (SERVERS, VIP.ip(), VIP.port());
    host.sh(&format!(
        "nft 'table ip bench {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                ip daddr {vip} udp dport {port} dnat to numgen inc mod 2 map {{ 0: {first}, 1: {second} }}
            }}
        }}'
        sysctl -qw net.ipv4.ip_forward=1 net.netfilter.nf_conntrack_udp_timeout=3600 \
            net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0"
    ))
    .map(drop)
}

/// It takes its turn after each of the generator's batches, so it is never overrun.
fn start_nginx(host: &Host, core: Core, keep_sessions: bool) -> Result<Process> {
    let ([first, second], port, files) = (SERVERS, VIP.port(), 2 * NGINX_SESSIONS + 64);
    let (pick, session) = match keep_sessions {
        true => ("", "proxy_timeout 1h;"),
        false => ("hash $remote_addr$remote_port;", "proxy_responses 0;"),
    };
    let config = host.lab().dir().join("nginx.conf");
    let text = format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
        daemon off; master_process off; pid {}.pid;
        events {{ worker_connections {files}; multi_accept on; }}
        stream {{
            upstream servers {{ {pick} server {first}:{port}; server {second}:{port}; }}
            server {{ listen {VIP} udp rcvbuf=4m; proxy_pass servers; {session} }}
        }}",
        config.display()
    );
    fs::write(&config, text)?;
    let mut nginx = host.spawn(Command::new("nginx").args(["-e", "stderr", "-c"]).arg(config))?;
    wait_for("nginx to listen", || {
        ensure!(!nginx.is_running() || !host.sh("ss -Hlun")?.is_empty(), "{}", nginx.log());
        Ok(())
    })?;
    ensure!(nginx.is_running(), "nginx did not start:\n{}", nginx.log());
    core.take(Pid::from_raw(nginx.pid().try_into()?))?;
    Ok(nginx)
}
