//! How many new clients a core takes on, and copies to a peer, beside nftables.

use std::time::Duration;

use anyhow::{Result, ensure};
use ulb_testbed::{Host, Lab, Process, wait_until};

use super::pair::wait_for_leader;
use super::peers::start_nftables;
use crate::cpu::{self, Core};
use crate::load::{Generator, Hook, Receiver, Sink};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::standalone::{SERVERS, VIP, resolve, start_agent, wire, wire_at};
use crate::statistics::Samples;
use crate::{progress, row};

/// For all rounds together. They fit conntrack's usual limit, so that nftables evicts nobody.
const CLIENTS: u32 = 1 << 17;
/// The two hosts' addresses on the cable between them.
const PEERS: [&str; 2] = ["10.0.1.1", "10.0.1.2"];

pub fn run(options: &Options, core: Core) -> Result<Findings> {
    progress("New clients through a pair of hosts, and through nftables");
    let (pair, (world, router)) = (Pair::start(options)?, wire(&Lab::new()?)?);
    start_nftables(&router)?;
    let ulb = Lane::new(core, &pair.leader.world, &pair.leader.host, Hook::Xdp)?;
    let nftables = Lane::new(core, &world, &router, Hook::Tc)?;

    let each = (CLIENTS / options.rounds).max(1);
    let [mut in_kernel, mut with_agent, mut standby, mut peer] = <[Samples; 4]>::default();
    let rate = |cpu: Duration| f64::from(each) / cpu.as_secs_f64();
    for first in (0..options.rounds).map(|round| round * each) {
        let before = pair.agents_cpu()?;
        let kernel = ulb.meet(first, each)?;
        pair.wait_for_copies(first + each)?;
        let after = pair.agents_cpu()?;
        in_kernel.push(rate(kernel));
        with_agent.push(rate(kernel + after[0] - before[0]));
        standby.push(rate(after[1] - before[1]));
        peer.push(rate(nftables.meet(first, each)?));
    }

    let mut table = Table::new(
        &format!("New clients of outside servers; medians of {} rounds", options.rounds),
        &["system", "new clients a CPU second"],
    );
    for (system, rates) in [
        ("ulb, with its agent", &with_agent),
        ("ulb's kernel program alone", &in_kernel),
        ("the standby's agent", &standby),
        ("nftables DNAT", &peer),
    ] {
        table.push(row![system, (rates.median() / 1e3).round() * 1e3]);
    }
    let name = "new clients a second, with replication: ulb ÷ nftables DNAT";
    Ok(Findings {
        tables: vec![table],
        targets: vec![Target::at_least(name, with_agent.paired_ratio(&peer), 3.0)],
    })
}

/// From a generator through a balancer's uplink, and back to a sink.
struct Lane {
    core: Core,
    generator: Generator,
    receiver: Receiver,
    sink: Sink,
}

impl Lane {
    fn new(core: Core, world: &Host, balancer: &Host, hook: Hook) -> Result<Self> {
        let (far, near) = (&world.interface("eth0"), &balancer.interface("eth0"));
        resolve(&SERVERS.map(Into::into), near, far)?;
        let (sink, receiver) = (Sink::attach(far, hook)?, Receiver::new(far, near, core)?);
        Ok(Self { core, generator: Generator::new(far, near, VIP, CLIENTS)?, receiver, sink })
    }

    /// Sends a packet from each of these clients. Returns the receiving thread's time.
    fn meet(&self, first: u32, count: u32) -> Result<Duration> {
        let (before, generator) = (self.receiver.cpu()?, &self.generator);
        self.core.run(|| generator.send_from(first..first + count))?;
        let (cpu, arrived) = (self.receiver.cpu()? - before, self.sink.arrived(&SERVERS)?);
        ensure!(
            arrived == u64::from(first + count),
            "only {arrived} of {} packets came through",
            first + count
        );
        Ok(cpu)
    }
}

/// Two hosts with a cable between them, and each with another to a host that plays the clients and the servers.
struct Pair {
    leader: Member,
    standby: Member,
}

struct Member {
    agent: Process,
    host: Host,
    world: Host,
}

impl Pair {
    fn start(options: &Options) -> Result<Self> {
        let wired = [wire_at(&Lab::new()?, "10.0.0.2/24")?, wire_at(&Lab::new()?, "10.0.0.3/24")?];
        let ends = wired.each_ref().map(|(_, host)| host.interface("eth1"));
        ends[0].wire_to(&ends[1])?;
        ends.iter().zip(PEERS).try_for_each(|(end, peer)| end.add_addresses(&[&format!("{peer}/24")]))?;
        let key = wired[0].1.lab().dir().join("key");
        std::fs::write(&key, "a-key-for-the-benchmark")?;
        let flags = format!("--peer {} --key-file {} --http-port 9478", PEERS.join(","), key.display());
        let [first, second] = std::thread::scope(|scope| {
            let start = |(world, host)| {
                anyhow::Ok(Member { agent: start_agent(options, &host, &flags)?, host, world })
            };
            wired
                .map(|it| scope.spawn(move || start(it)))
                .map(|it| it.join().expect("a start does not panic"))
        });
        let (first, second) = (first?, second?);
        Ok(match wait_for_leader(&[&first.host, &second.host])? {
            0 => Self { leader: first, standby: second },
            _ => Self { leader: second, standby: first },
        })
    }

    fn agents_cpu(&self) -> Result<[Duration; 2]> {
        Ok([cpu::of_process(self.leader.agent.pid())?, cpu::of_process(self.standby.agent.pid())?])
    }

    fn wait_for_copies(&self, count: u32) -> Result<()> {
        wait_until("the copies", || Ok(self.standby.host.metric("ulb_associations", &[])? >= count.into()))
    }
}
