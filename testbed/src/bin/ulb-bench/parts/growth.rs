//! The control plane at the usual size, at ten times that, and at its limit.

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
use crate::stage::{Changes, LargeService, NAMES, Stage, processes};
use crate::{cpu, progress, row};

const USUAL: u32 = 100;
const LARGE: u32 = 10 * USUAL;
/// The most balancers that a cluster may have.
const LIMIT: u32 = 4096;
const ENDPOINTS_EACH: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(300);
const FIRST_VIP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

pub fn run(options: &Options, stage: &Stage) -> Result<Findings> {
    let mut growth = Growth::new(options, stage)?;
    stage.cluster.nodes[1].sh(&format!("ip route replace {POD_RANGE}/17 dev cni0"))?;

    add_services(stage, 0..USUAL)?;
    // Up to 100 Services an agent watches slices by name, and lists them anew for a new one. With the stage's, these
    // are more, so from here on it watches all, and the two timed bursts do the same work for each balancer.
    progress("Widening the agents' watch");
    add_balancers(stage, 0..USUAL)?;
    delete_balancers(stage)?;
    let usual = growth.add_balancers(0..USUAL, USUAL)?;
    growth.time_changes(USUAL)?;
    growth.weigh(USUAL, Some(30.0))?;

    delete_balancers(stage)?;
    add_services(stage, USUAL..LARGE)?;
    let large = growth.add_balancers(0..LARGE, LARGE)?;
    growth.add_target("agent's CPU to program 1,000 balancers ÷ 100", large.cpu / usual.cpu, 12.0);
    growth.add_target("1,000 balancers, from the last one's creation until all are Ready, s", large.lag, 1.0);
    growth.time_changes(LARGE)?;
    growth.weigh(LARGE, Some(45.0))?;

    let costs = LargeService::new(stage)?.change(options.changes)?;
    let endpoints = figure(LargeService::ENDPOINTS.into());
    let mut service = Table::new(
        &format!("One endpoint's change in a large Service, {} times", options.changes),
        &["endpoints", "agent's CPU p50, ms", "agent's CPU p99, ms"],
    );
    service.push(row![&*endpoints, costs.median(), costs.percentile(99)]);
    growth.add_target(
        &format!("one endpoint's change among {endpoints}: agent's CPU, ms"),
        costs.median(),
        5.0,
    );

    // The stage's balancers and the large Service's count toward the limit.
    let at_limit = (growth.add_balancers(LARGE..LIMIT - NAMES.len() as u32 - 1, LIMIT))
        .and_then(|_| growth.time_changes(LIMIT))
        .and_then(|()| growth.weigh(LIMIT, None));
    // A small machine may not get this far, which is a miss, and should not cost the other figures.
    if let Err(error) = at_limit {
        eprintln!("The step to the limit failed: {error:?}");
        growth.add_target(
            "change to packet p99 beyond the API server's own, 4,096 balancers, ms",
            f64::NAN,
            5.0,
        );
    }

    let Growth { times, changes, sizes, targets, .. } = growth;
    Ok(Findings { tables: vec![times, changes, service, sizes], targets })
}

/// The findings so far.
struct Growth<'a> {
    options: &'a Options,
    stage: &'a Stage,
    agents: Vec<u32>,
    operators: Vec<u32>,
    times: Table,
    changes: Table,
    sizes: Table,
    targets: Vec<Target>,
}

/// What many new balancers took, in seconds.
struct Burst {
    /// The busier agent's.
    cpu: f64,
    /// From the last one's creation until all were Ready.
    lag: f64,
}

impl<'a> Growth<'a> {
    fn new(options: &'a Options, stage: &'a Stage) -> Result<Self> {
        Ok(Self {
            options,
            stage,
            agents: processes(&stage.cluster, "ulb-agent")?,
            operators: processes(&stage.cluster, "ulb-operator")?,
            times: Table::new(
                "From the first of many new balancers until all are Ready",
                &[
                    "balancers",
                    "new",
                    "all created, s",
                    "all Ready, s",
                    "agent's CPU, s",
                    "operator's CPU, s",
                ],
            ),
            changes: Changes::table(options.changes),
            sizes: Table::new("Memory, MB", &["balancers", "agent", "operator", "a node's maps"]),
            targets: Vec::new(),
        })
    }

    fn add_target(&mut self, name: &str, measured: f64, at_most: f64) {
        self.targets.push(Target::at_most(name, measured, at_most));
    }

    fn add_balancers(&mut self, numbers: Range<u32>, size: u32) -> Result<Burst> {
        let count = f64::from(numbers.end - numbers.start);
        progress(&format!("Making {} balancers", figure(count)));
        let (times, cpu) =
            cpu::most_during([&self.agents, &self.operators], || add_balancers(self.stage, numbers))?;
        let [[created, ready], [agent, operator]] =
            [times, cpu].map(|pair| pair.map(|time| time.as_secs_f64()));
        self.times.push(row![figure(size.into()), count, created, ready, agent, operator]);
        Ok(Burst { cpu: agent, lag: ready - created })
    }

    fn time_changes(&mut self, size: u32) -> Result<()> {
        let (name, changes) =
            (format!("{} balancers", figure(size.into())), Changes::time(self.stage, self.options.changes)?);
        changes.report(&name, &mut self.changes, &mut self.targets);
        if size >= LARGE {
            let p99 = changes.beyond_api_server().percentile(99);
            self.add_target(
                &format!("change to packet p99 beyond the API server's own, {name}, ms"),
                p99,
                5.0,
            );
        }
        Ok(())
    }

    fn weigh(&mut self, size: u32, agent_at_most: Option<f64>) -> Result<()> {
        let (size, agent) = (figure(size.into()), memory::largest(&self.agents)?);
        let maps = memory::maps(self.stage.ingress())?.values().sum::<u64>() as f64 / MEGABYTE;
        self.sizes.push(row![&*size, agent, memory::largest(&self.operators)?, maps]);
        if let Some(at_most) = agent_at_most {
            self.add_target(&format!("agent's own memory, {size} balancers, MB"), agent, at_most);
        }
        Ok(())
    }
}

fn name(number: u32) -> String {
    format!("growth-{number}")
}

fn add_services(stage: &Stage, numbers: Range<u32>) -> Result<()> {
    progress(&format!("Making {} Services", figure((numbers.end - numbers.start).into())));
    let slice = |number| objects::slice_without_pods(&name(number), number, ENDPOINTS_EACH);
    stage.create(
        SERVICES,
        &numbers.clone().map(|number| objects::service(&name(number))).collect::<Vec<_>>(),
    )?;
    stage.create(SLICES, &numbers.map(slice).collect::<Vec<_>>())?;
    // Both systems have caught up once they follow a later change.
    Changes::time(stage, 1).map(drop)
}

/// Returns when no agent has any of them, so that their end counts toward no burst.
fn delete_balancers(stage: &Stage) -> Result<()> {
    stage.cluster.send("DELETE", &format!("{BALANCERS}?labelSelector=growth"), &Value::Null)?;
    stage.cluster.nodes.iter().try_for_each(|node| {
        wait_for_within(PATIENCE, &format!("{} to drop the balancers", node.name()), || {
            let left = node.metric("ulb_backends", &["=\"growth-"])?;
            ensure!(left == 0.0, "it still has {left} of their backends");
            Ok(())
        })
    })
}

/// Returns when the API server had taken them all, and when all were ready.
fn add_balancers(stage: &Stage, numbers: Range<u32>) -> Result<[Duration; 2]> {
    let balancer = |number| {
        let mut balancer =
            objects::balancer(&name(number), Ipv4Addr::from_bits(FIRST_VIP.to_bits() + number));
        balancer["metadata"]["labels"]["growth"] = "true".into();
        balancer["spec"]["backends"]["service"]["name"] = name(number % LARGE).into();
        balancer
    };
    let balancers: Vec<_> = numbers.clone().map(balancer).collect();
    let start = Instant::now();
    stage.create(BALANCERS, &balancers)?;
    let created = start.elapsed();

    // A list is costly, so it is asked for again only when the last one's straggler is ready.
    let is_ready = |balancer: &Value| condition(balancer, "Ready")["status"] == "True";
    let mut straggler = name(numbers.end - 1);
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
