//! sbulb's published benchmark: one hping3, one balancer, two servers, round robin.

use std::net::UdpSocket;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::programs::ProgramInfo;
use aya::sys::{Stats, enable_stats};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::Value;
use ulb_testbed::{Host, Lab, Process, Signal, Switch};

use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::standalone::{SERVERS, VIP, start_agent};
use crate::{cpu, progress, row};

const PACES: [&str; 7] = ["-i u100000", "-i u10000", "-i u1000", "-i u100", "-i u10", "-i u1", "--flood"];
const READ_EVERY: Duration = Duration::from_millis(10);

pub fn run(options: &Options) -> Result<Findings> {
    let site = Site::new(options)?;
    let _timing = enable_stats(Stats::RunTime).context("have the kernel time BPF programs")?;
    let mut table = Table::new(
        &format!("hping3 through ulb, {} s a step", options.step_seconds),
        &["hping3", "packets a second", "sent", "server 1", "server 2", "lost", "ulb's CPU, % of a core"],
    );
    let (mut all_lost, mut worst_gap) = (0.0, 0.0_f64);
    for pace in PACES {
        progress(&format!("hping3 {pace}"));
        let step = site.step(pace, Duration::from_secs(options.step_seconds))?;
        let (sent, [first, second]) = (step.sent as f64, step.received.map(|count| count as f64));
        let (lost, seconds) = (sent - first - second, step.took.as_secs_f64());
        let cpu = 100.0 * step.cpu.as_secs_f64() / seconds;
        table.push(row![pace, (sent / seconds).round(), sent, first, second, lost, cpu]);
        all_lost += lost.abs();
        worst_gap = worst_gap.max(gap_percent(step.received));
    }
    Ok(Findings {
        tables: vec![table.plotting(1, "ulb's CPU, % of a core")],
        targets: vec![
            Target::at_most("hping3 ladder: packets lost", all_lost, 0.0),
            Target::at_most("hping3 ladder: widest gap between the servers, %", worst_gap, 1.0),
        ],
    })
}

/// The last packet of an odd number can't be shared, and is no gap.
fn gap_percent([first, second]: [u64; 2]) -> f64 {
    100.0 * (first.abs_diff(second) & !1) as f64 / first.max(second) as f64
}

struct Step {
    took: Duration,
    sent: u64,
    received: [u64; 2],
    cpu: Duration,
}

struct Site {
    agent: Process,
    flooder: Host,
    balancer: Host,
    servers: [(Host, UdpSocket); 2],
    _lan: Switch,
}

impl Site {
    fn new(options: &Options) -> Result<Self> {
        let lab = Lab::new()?;
        let lan = lab.switch("lan")?;
        let plug_in = |name: &str, address: &str| -> Result<Host> {
            let host = lab.host(name)?;
            lan.connect(&host, "eth0", &[&format!("{address}/24")])?.set_gro(true)?;
            Ok(host)
        };
        let server = |index: usize| -> Result<_> {
            let host = plug_in("server", &SERVERS[index].to_string())?;
            let socket = host.udp_socket((SERVERS[index], VIP.port()).into())?;
            // So that a server that waits for a CPU loses nothing.
            setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20))?;
            socket.set_nonblocking(true)?;
            Ok((host, socket))
        };
        let (flooder, balancer) = (plug_in("flooder", "10.0.0.100")?, plug_in("ulb", &VIP.ip().to_string())?);
        // hping3's own count can miss the packet that it is sending when it is stopped.
        flooder.sh("nft 'table ip bench {
            counter sent {}
            chain output { type filter hook output priority 0; ip protocol udp counter name sent; }
        }'")?;
        let servers = [server(0)?, server(1)?];
        Ok(Self { agent: start_agent(options, &balancer, "")?, flooder, balancer, servers, _lan: lan })
    }

    fn step(&self, pace: &str, length: Duration) -> Result<Step> {
        let (sent_before, cpu_before) = (self.sent()?, self.balancer_cpu()?);
        // `timeout` ends the flood even if this process is stopped.
        let (limit, vip, port) = (length.as_secs(), VIP.ip(), VIP.port());
        let words = format!("--signal=INT {limit} hping3 --quiet --numeric --udp -p {port} {pace} {vip}");
        let mut hping3 = self.flooder.spawn(Command::new("timeout").args(words.split(' ')))?;
        let (start, mut received) = (Instant::now(), [0; 2]);
        while hping3.is_running() {
            self.read(&mut received);
            // hping3 can hang in its handler of SIGINT.
            if start.elapsed() > length + Duration::from_secs(2) {
                hping3.stop(Signal::SIGTERM)?;
            }
        }
        let (cpu, sent) = (self.balancer_cpu()? - cpu_before, self.sent()? - sent_before);
        ensure!(sent > 0, "hping3 sent nothing:\n{}", hping3.log());
        self.read(&mut received);
        Ok(Step { took: length, sent, received, cpu })
    }

    fn read(&self, received: &mut [u64; 2]) {
        std::thread::sleep(READ_EVERY);
        for ((_, socket), count) in self.servers.iter().zip(received) {
            while socket.recv(&mut [0; 1]).is_ok() {
                *count += 1;
            }
        }
    }

    fn sent(&self) -> Result<u64> {
        let listing: Value =
            serde_json::from_str(&self.flooder.sh("nft --json list counter ip bench sent")?)?;
        listing["nftables"][1]["counter"]["packets"].as_u64().with_context(|| format!("nft said {listing}"))
    }

    /// The agent's time and its kernel programs'. A baseline would drown them in hping3's own noise.
    fn balancer_cpu(&self) -> Result<Duration> {
        let pins = self.balancer.path(&format!("/sys/fs/bpf/ulb/v{}/programs", ulb_layout::VERSION));
        let programs = std::fs::read_dir(pins)?.map(|pin| Ok(ProgramInfo::from_pin(pin?.path())?.run_time()));
        programs.chain([cpu::of_process(self.agent.pid())]).sum()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_odd_packet_is_forgiven() {
        assert_eq!([[41, 40], [98, 100], [0, 10]].map(super::gap_percent), [0.0, 2.0, 100.0]);
    }
}
