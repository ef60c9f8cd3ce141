//! Whether a second core doubles the rate, when each has a queue of the uplink.

use std::time::Instant;

use anyhow::{Context, Result};
use ulb_testbed::{Interface, Lab};

use crate::cpu::Core;
use crate::load::{Generator, Hook, Receiver, Sink};
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::standalone::{CAPACITY, SERVERS, VIP, start_agent, wire};
use crate::statistics::Samples;
use crate::{progress, row};

const CLIENTS: [u32; 2] = [1024, CAPACITY];

/// Packets a second, in each round.
#[derive(Default)]
struct Rates {
    /// Of the receiving threads' CPU time, as in `limit`, times their number.
    by_cpu: Samples,
    /// By the clock, which also runs while the generators do.
    by_clock: Samples,
}

pub fn run(options: &Options) -> Result<Findings> {
    let cores = *Core::all()?.last_chunk().context("this part needs two cores")?;
    let mut table = Table::new(
        &format!("64-byte packets to outside servers, with two queues; medians of {} rounds", options.rounds),
        &["clients", "cores", "packets a second", "with the generators' time"],
    );
    let mut findings = Findings::default();
    for clients in CLIENTS {
        let size = figure(clients.into());
        progress(&format!("{size} clients on one core and on two"));
        let [one, two] = measure(options, cores, clients)?;
        for (cores, rates) in [(1, &one), (2, &two)] {
            let [by_cpu, by_clock] =
                [&rates.by_cpu, &rates.by_clock].map(|it| (it.median() / 1e3).round() * 1e3);
            table.push(row![&*size, cores, by_cpu, by_clock]);
        }
        for (time, [two, one]) in
            [("CPU", [&two.by_cpu, &one.by_cpu]), ("the clock", [&two.by_clock, &one.by_clock])]
        {
            let name = format!("packets a second by {time}, {size} clients: two cores ÷ one");
            findings.targets.push(Target::at_least(&name, two.paired_ratio(one), 1.8));
        }
    }
    findings.tables.push(table);
    Ok(findings)
}

fn measure(options: &Options, cores: [Core; 2], clients: u32) -> Result<[Rates; 2]> {
    let (world, balancer) = wire(&Lab::new()?)?;
    let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
    [&far, &near].into_iter().try_for_each(|end| give_each_a_queue(end, cores))?;
    let (sink, _agent) = (Sink::attach(&far, Hook::Xdp)?, start_agent(options, &balancer, "")?);
    let receiver = Receiver::on_cores(&far, &near, &cores)?;
    // A network card sends each client's packets to one queue.
    let halves = [0..clients / 2, clients / 2..clients];
    let mut lanes = Vec::new();
    for (core, half) in cores.into_iter().zip(halves) {
        let generator = Generator::new(&far, &near, VIP, clients)?.only(half.clone());
        core.run(|| generator.send_from(half))?;
        lanes.push((core, generator));
    }

    let mut rates = <[Rates; 2]>::default();
    for _ in 0..options.rounds {
        for (rates, lanes) in rates.iter_mut().zip([&lanes[1..], &lanes]) {
            let (arrived, cpu, start) = (sink.arrived(&SERVERS)?, receiver.cpu()?, Instant::now());
            flood_together(lanes)?;
            let (took, arrived) = (start.elapsed(), (sink.arrived(&SERVERS)? - arrived) as f64);
            rates.by_cpu.push(lanes.len() as f64 * arrived / (receiver.cpu()? - cpu).as_secs_f64());
            rates.by_clock.push(arrived / took.as_secs_f64());
        }
    }
    Ok(rates)
}

fn flood_together(lanes: &[(Core, Generator)]) -> Result<()> {
    let flood = |(core, generator): &(Core, Generator)| core.run(|| generator.flood());
    std::thread::scope(|scope| {
        let floods = Vec::from_iter(lanes.iter().map(|lane| scope.spawn(move || flood(lane))));
        floods.into_iter().try_for_each(|it| it.join().expect("the generator does not panic").map(drop))
    })
}

/// What a core sends on a veth then arrives in the peer's queue of the same number.
fn give_each_a_queue(end: &Interface, cores: [Core; 2]) -> Result<()> {
    end.host().sh(&format!("ethtool -L {} rx 2 tx 2", end.name()))?;
    for (queue, core) in cores.into_iter().enumerate() {
        let (word, bit) = (core.number() / 32, core.number() % 32);
        let mask = format!("{:x}{}", 1_u32 << bit, ",00000000".repeat(word));
        let path = end.host().path(&format!("/sys/class/net/{}/queues/tx-{queue}/xps_cpus", end.name()));
        std::fs::write(&path, mask).with_context(|| format!("write {}", path.display()))?;
    }
    Ok(())
}
