//! How long a move of the VIP takes between two standalone hosts.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use ulb_testbed::{Clients, EchoServer, Host, Interface, Lab, Process, Signal, Switch, wait_for, wait_until};

use crate::options::Options;
use crate::probe::longest_gap;
use crate::report::{Findings, Table, Target};
use crate::standalone::{SERVERS, VIP};
use crate::statistics::Samples;
use crate::{progress, row};

const ADDRESSES: [&str; 2] = ["10.0.0.2", "10.0.0.3"];
const ROUNDS: usize = 5;
/// The interval between a probe's datagrams.
const PROBE: Duration = Duration::from_millis(2);

struct Member {
    agent: Process,
    host: Host,
    /// Its port on the switch.
    port: Interface,
}

pub fn run(options: &Options) -> Result<Findings> {
    let lab = Lab::new()?;
    let lan = lab.switch("lan")?;
    let (client, _) = plug(&lan, "client", "10.0.0.100")?;
    let (server, _) = plug(&lan, "server", &SERVERS[0].to_string())?;
    server.sh(&format!(
        "ip route add 10.0.0.100 via {}; sysctl -qw net.ipv4.conf.all.accept_redirects=0",
        VIP.ip()
    ))?;
    let _echo = EchoServer::start(&server, "server", VIP.port())?;
    std::fs::write(lab.dir().join("key"), "a-key-for-the-benchmark")?;
    let mut members = [boot(options, &lan, 0)?, boot(options, &lan, 1)?];
    wait_for_leader(&members.each_ref().map(|it| &it.host))?;
    let clients = Clients::connect(&client, VIP.into(), 1)?;
    clients.wait_until_answered()?;

    let mut table = Table::new("A pair of hosts", &["gap when the leader", "median, ms", "worst, ms"]);
    let mut findings = Findings::default();
    for (what, is_planned, at_most) in [("shuts down", true, 200.0), ("loses power", false, 3000.0)] {
        progress(&format!("The leader {what}"));
        let mut gaps = Samples::default();
        for _ in 0..ROUNDS {
            let leader = wait_for_leader(&members.each_ref().map(|it| &it.host))?;
            let Member { agent, port, .. } = &mut members[leader];
            gaps.push(longest_gap(&clients, PROBE, || {
                if is_planned {
                    agent.stop(Signal::SIGTERM)?;
                }
                // Unlike a link that goes down, this gives the host no sign.
                port.set("nomaster")
            })?);
            members[leader] = boot(options, &lan, leader)?;
        }
        table.push(row![what, gaps.median(), gaps.percentile(100)]);
        let name = format!("a pair: gap when the leader {what}, worst, ms");
        findings.targets.push(Target::at_most(&name, gaps.percentile(100), at_most));
    }
    findings.tables.push(table);
    Ok(findings)
}

fn plug(lan: &Switch, name: &str, address: &str) -> Result<(Host, Interface)> {
    let host = lan.host().lab().host(name)?;
    let port = lan.connect(&host, "eth0", &[&format!("{address}/24")])?;
    host.interface("eth0").set_checksum_offload(false)?;
    port.set_gro(true)?;
    Ok((host, port))
}

fn boot(options: &Options, lan: &Switch, index: usize) -> Result<Member> {
    let (host, port) = plug(lan, &format!("host{index}"), ADDRESSES[index])?;
    host.interface("eth0").set(&format!("address 02:00:00:00:00:0{index}"))?;
    let (vip, server, peers) = (VIP.ip(), SERVERS[0], ADDRESSES.join(","));
    let flags =
        format!("-vs {vip} -rs {server} -p {} --peer {peers} --key-file key --http-port 9478", VIP.port());
    let mut command = Command::new(options.program("ulb-agent")?);
    command.args(["standalone", "eth0", "--xdp-mode", "native"]).args(flags.split(' '));
    Ok(Member { agent: host.spawn(command.current_dir(host.lab().dir()))?, host, port })
}

pub fn wait_for_leader(hosts: &[&Host]) -> Result<usize> {
    let is_one = |host: &Host, name, labels: &[&str]| host.metric(name, labels).ok() == Some(1.0);
    let is_in_step = |host: &&Host| {
        is_one(host, "ulb_peers", &["state=\"in_step\""]) && is_one(host, "ulb_caught_up", &[])
    };
    wait_until("the hosts to be in step", || Ok(hosts.iter().all(is_in_step)))?;
    wait_for("a leader", || {
        hosts.iter().position(|it| is_one(it, "ulb_announcing", &[])).context("there is none")
    })
}
