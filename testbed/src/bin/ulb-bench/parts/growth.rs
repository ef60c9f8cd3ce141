//! The control plane at the usual size, and at ten times that.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ulb_testbed::cluster::condition;
use ulb_testbed::wait_for_within;

use crate::memory::{self, MEGABYTE};
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::stage::objects::{self, BALANCERS, POD_RANGE, SERVICES, SLICES};
use crate::stage::{Changes, Stage, processes};
use crate::{cpu, progress, row};

const USUAL: u32 = 100;
const ENDPOINTS_EACH: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(300);
const FIRST_VIP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

pub fn run(options: &Options, stage: &Stage) -> Result<Findings> {
    let mut times = Table::new(
        "From the first of many new balancers until all are Ready",
        &["balancers", "endpoints", "all created, s", "all Ready, s", "agent's CPU, s", "operator's CPU, s"],
    );
    let mut sizes = Table::new("Memory, MB", &["balancers", "agent", "operator", "a node's maps"]);
    let (mut changes, mut targets) = (Changes::table(options.changes), Vec::new());
    stage.cluster.nodes[1].sh(&format!("ip route replace {POD_RANGE}/17 dev cni0"))?;

    let mut services = 0;
    for count in [USUAL, 10 * USUAL] {
        let (size, endpoints) = (figure(count.into()), f64::from(count * ENDPOINTS_EACH));
        progress(&format!("Making {size} Services, with {} endpoints", figure(endpoints)));
        stage.cluster.send("DELETE", &format!("{BALANCERS}?labelSelector=growth"), &Value::Null)?;
        add_services(stage, services..count)?;
        services = count;
        // Both systems have caught up once they follow a later change.
        Changes::time(stage, 1)?;

        progress(&format!("Making {size} balancers"));
        let programs = [processes(&stage.cluster, "ulb-agent")?, processes(&stage.cluster, "ulb-operator")?];
        let before = cpu_seconds(&programs)?;
        let [created, ready] = add_balancers(stage, count)?.map(|time| time.as_secs_f64());
        let after = cpu_seconds(&programs)?;
        let [agent, operator] = [0, 1].map(|program| most(&after[program], &before[program]));
        times.push(row![&*size, endpoints, created, ready, agent, operator]);

        Changes::time(stage, options.changes)?.report(
            &format!("{size} balancers"),
            &mut changes,
            &mut targets,
        );

        let [agent, operator] = [memory::largest(&programs[0])?, memory::largest(&programs[1])?];
        let maps = memory::maps(stage.ingress())?.values().sum::<u64>() as f64 / MEGABYTE;
        sizes.push(row![&*size, agent, operator, maps]);
        if count == USUAL {
            targets.push(Target::at_most(&format!("agent's own memory, {size} balancers, MB"), agent, 30.0));
        }
    }
    Ok(Findings { tables: vec![times, changes, sizes], targets })
}

fn name(number: u32) -> String {
    format!("growth-{number}")
}

fn add_services(stage: &Stage, numbers: Range<u32>) -> Result<()> {
    let slice = |number| objects::slice_without_pods(&name(number), number, ENDPOINTS_EACH);
    stage.create(
        SERVICES,
        &numbers.clone().map(|number| objects::service(&name(number))).collect::<Vec<_>>(),
    )?;
    stage.create(SLICES, &numbers.map(slice).collect::<Vec<_>>())
}

/// Returns when the API server had taken them all, and when all were ready.
fn add_balancers(stage: &Stage, count: u32) -> Result<[Duration; 2]> {
    let balancer = |number| {
        let mut balancer =
            objects::balancer(&name(number), Ipv4Addr::from_bits(FIRST_VIP.to_bits() + number));
        balancer["metadata"]["labels"]["growth"] = "true".into();
        balancer
    };
    let balancers: Vec<_> = (0..count).map(balancer).collect();
    let start = Instant::now();
    stage.create(BALANCERS, &balancers)?;
    let created = start.elapsed();

    // A list is costly, so it is asked for again only when the last one's straggler is ready.
    let is_ready = |balancer: &Value| condition(balancer, "Ready")["status"] == "True";
    let mut straggler = name(count - 1);
    loop {
        let ready = wait_for_within(PATIENCE, &format!("{straggler} to be ready"), || {
            let balancer = stage.cluster.get(&format!("{BALANCERS}/{straggler}"))?;
            ensure!(is_ready(&balancer), "its status is {}", balancer["status"]);
            Ok(start.elapsed())
        })?;
        match stage.cluster.list(BALANCERS)?.iter().rfind(|balancer| !is_ready(balancer)) {
            Some(late) => straggler = late["metadata"]["name"].as_str().context("it has no name")?.to_owned(),
            None => return Ok([created, ready]),
        }
    }
}

/// One entry for each process of each program.
fn cpu_seconds(programs: &[Vec<u32>]) -> Result<Vec<Vec<f64>>> {
    let seconds = |&pid| Ok(cpu::of_process(pid)?.as_secs_f64());
    programs.iter().map(|processes| processes.iter().map(seconds).collect()).collect()
}

/// The greatest increase.
fn most(after: &[f64], before: &[f64]) -> f64 {
    after.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max)
}
