//! What snapshots cost with a full table, and how long a restore takes.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ulb_testbed::{Host, Lab, Process, Signal, wait_until};

use crate::load::{Generator, Hook, Sink};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::standalone::{CAPACITY, VIP, start_agent, wire};
use crate::{cpu, memory, progress, row};

const PACKETS_A_SECOND: u32 = 200_000;
const ACTIVE: Duration = Duration::from_secs(40);
/// Longer than two intervals between saves.
const SETTLE: Duration = Duration::from_secs(10);

pub fn run(options: &Options) -> Result<Findings> {
    let lab = Lab::new()?;
    let (world, balancer) = wire(&lab)?;
    let _sink = Sink::attach(&world.interface("eth0"), Hook::Xdp)?;
    let generator = Generator::new(&world.interface("eth0"), &balancer.interface("eth0"), VIP, CAPACITY)?;
    let flags = format!("--state-dir {} --http-port 9478", lab.dir().join("state").display());
    let mut agent = start_agent(options, &balancer, &flags)?;
    let wait_until_full = || {
        wait_until("a full table", || Ok(balancer.metric("ulb_associations", &[])? == f64::from(CAPACITY)))
    };

    progress("Saving a million clients");
    // The second packet establishes a client.
    (0..2).try_for_each(|_| generator.meet_each(PACKETS_A_SECOND).map(drop))?;
    wait_until_full()?;
    std::thread::sleep(SETTLE);
    let idle = rates(&balancer, &agent, || {
        std::thread::sleep(2 * SETTLE);
        Ok(())
    })?;
    let active = rates(&balancer, &agent, || {
        let start = Instant::now();
        while start.elapsed() < ACTIVE {
            generator.meet_each(PACKETS_A_SECOND)?;
        }
        std::thread::sleep(SETTLE);
        Ok(())
    })?;

    progress("Restoring them");
    agent.stop(Signal::SIGKILL)?;
    balancer.run(Command::new(options.program("ulb-agent")?).arg("cleanup"))?;
    let start = Instant::now();
    let _agent = start_agent(options, &balancer, &flags)?;
    let restore = start.elapsed();
    ensure!(
        balancer.metric("ulb_associations", &[])? == f64::from(CAPACITY),
        "some clients were not restored"
    );

    let mut table = Table::new("Snapshots of 1,048,576 IPv4 clients", &["what", "measured"]);
    table.push(row!["written while all are idle, MB a second", idle.0]);
    table.push(row!["written while all are active, MB a second", active.0]);
    table.push(row!["the agent's CPU meanwhile, % of a core", active.1]);
    table.push(row![
        "from the agent's start until it forwards for all of them again, s",
        restore.as_secs_f64()
    ]);
    let targets = vec![
        Target::at_most("snapshots of a million idle clients, MB a second", idle.0, 0.0),
        Target::at_most("snapshots of a million active clients, MB a second", active.0, 1.0),
    ];
    Ok(Findings { tables: vec![table], targets })
}

/// Megabytes a second that are written during `work`, and the agent's percentage of a core.
fn rates(host: &Host, agent: &Process, work: impl FnOnce() -> Result<()>) -> Result<(f64, f64)> {
    let read =
        || anyhow::Ok((host.metric("ulb_snapshot_written_bytes_total", &[])?, cpu::of_process(agent.pid())?));
    let (start, before) = (Instant::now(), read()?);
    work()?;
    let (after, seconds) = (read()?, start.elapsed().as_secs_f64());
    Ok((
        (after.0 - before.0) / memory::MEGABYTE / seconds,
        100.0 * (after.1 - before.1).as_secs_f64() / seconds,
    ))
}
