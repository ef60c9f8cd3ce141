//! Services of type LoadBalancer: how soon a new one is served, and what large pools and others' Services cost.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{OPERATORS, ULB_NAMESPACE, manifests};
use ulb_testbed::wait_for;

use crate::memory::{self, MEGABYTE};
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::stage::objects::{self, SERVICES, SLICES};
use crate::stage::{CLIENTS, Creations, Stage, processes};
use crate::{cpu, progress, row};

struct Pool {
    size: &'static str,
    range: &'static str,
    family: &'static str,
}

const SMALL: Pool = Pool { size: "/28", range: "203.0.113.128/28", family: "IPv4" };
const LARGE: Pool = Pool { size: "/64", range: "2001:db8::/64", family: "IPv6" };
/// Two measurements of one cost differ by up to this factor.
const SAME_COST: f64 = 1.2;
const ENDPOINTS_EACH: u32 = 3;
const IDLE: Duration = Duration::from_secs(30);

pub fn run(options: &Options, stage: &Stage) -> Result<Findings> {
    let count = options.creations;
    let mut rounds = Rounds {
        stage,
        count,
        times: Table::new(
            &format!("From a Service's creation to its first answered datagram, {count} times a client"),
            &["case", "until", "p50, ms", "p99, ms"],
        ),
        costs: Table::new("What the operator takes", &["case", "CPU a Service, ms", "memory, MB"]),
        targets: Vec::new(),
    };
    let (small, large) = (rounds.measure(&SMALL, "")?, rounds.measure(&LARGE, "")?);

    let others = figure(options.other_services.into());
    progress(&format!("Making {others} Services that are not ulb's"));
    add_others(stage, options.other_services)?;
    let crowded = rounds.measure(&SMALL, &format!(", {others} other Services"))?;
    let (writes, restarted) = (idle_writes(stage)?, peak_after_restart(stage)?);
    let mut beside = Table::new(
        &format!("The operator beside {others} other Services"),
        &[&format!("writes in {} idle seconds", IDLE.as_secs()), "peak memory after a restart, MB"],
    );
    beside.push(row![writes, restarted]);

    let Rounds { times, costs, mut targets, .. } = rounds;
    targets.extend([
        Target::at_most("operator's CPU a Service: /64 ÷ /28", large.cpu / small.cpu, SAME_COST),
        Target::at_most("operator's memory: /64 ÷ /28", large.megabytes / small.megabytes, SAME_COST),
        Target::at_most(
            &format!("operator's memory, {others} other Services, MB"),
            crowded.megabytes.max(restarted),
            100.0,
        ),
        Target::at_most(&format!("operator's idle writes, {others} other Services"), writes, 0.0),
    ]);
    Ok(Findings { tables: vec![times.plotting(2, "p99, ms"), costs, beside], targets })
}

struct Rounds<'a> {
    stage: &'a Stage,
    count: u32,
    times: Table,
    costs: Table,
    targets: Vec<Target>,
}

/// The operator's.
struct Cost {
    /// Milliseconds for one Service's creation and deletion.
    cpu: f64,
    megabytes: f64,
}

impl Rounds<'_> {
    /// The cluster has this one pool, so that the other's cost can't hide in the figures.
    fn measure(&mut self, pool: &Pool, note: &str) -> Result<Cost> {
        let (stage, case) = (self.stage, format!("{} pool{note}", pool.size));
        progress(&format!("Timing {} new Services a client: {case}", self.count));
        stage.cluster.apply_object("", &manifests::pool("bench", json!({"ranges": [pool.range]})))?;
        // The operator has caught up with all earlier changes once it serves a later one.
        Creations::time(stage, pool.family, 1)?;

        let operator = operator(stage)?;
        let before = cpu::of_process(operator)?;
        let Creations { has_address, answered } = Creations::time(stage, pool.family, self.count)?;
        let services = f64::from(self.count) * CLIENTS.len() as f64;
        let cpu = (cpu::of_process(operator)? - before).as_secs_f64() * 1e3 / services;
        let megabytes = memory::largest(&[operator])?;

        self.costs.push(row![&*case, cpu, megabytes]);
        self.times.push(row![
            &*case,
            "address in the status",
            has_address.median(),
            has_address.percentile(99)
        ]);
        for (client, samples) in CLIENTS.into_iter().zip(&answered) {
            self.times.push(row![
                &*case,
                format!("answer, {client}"),
                samples.median(),
                samples.percentile(99)
            ]);
        }
        let slower = answered.iter().map(|samples| samples.percentile(99)).fold(0.0, f64::max);
        self.targets.push(Target::at_most(&format!("new Service to answer p99, {case}, ms"), slower, 250.0));
        Ok(Cost { cpu, megabytes })
    }
}

/// A third each are of type ClusterIP, of another class, and of type LoadBalancer without a class.
fn add_others(stage: &Stage, count: u32) -> Result<()> {
    let name = |number| format!("other-{number}");
    let service = |number| {
        let mut service = objects::service(&name(number));
        if number % 3 > 0 {
            service["spec"]["type"] = "LoadBalancer".into();
            service["spec"]["allocateLoadBalancerNodePorts"] = false.into();
            service["spec"]["loadBalancerClass"] = (number % 3 == 1).then_some("example.com/other").into();
        }
        service
    };
    let slice = |number| objects::slice_without_pods(&name(number), number, ENDPOINTS_EACH);
    stage.create(SERVICES, &Vec::from_iter((0..count).map(service).map(objects::hidden_from_kube_proxy)))?;
    stage.create(SLICES, &Vec::from_iter((0..count).map(slice).map(objects::hidden_from_kube_proxy)))
}

/// While one Service of ulb's is served. The renewals of the operator's own Lease are not counted.
fn idle_writes(stage: &Stage) -> Result<f64> {
    progress("Counting the idle operator's writes");
    let single_stack = json!({"ipFamilyPolicy": "SingleStack"});
    stage.cluster.send("POST", SERVICES, &manifests::load_balancer("idle", single_stack))?;
    stage.cluster.kubectl("wait service/idle --for=condition=Ready --timeout=90s")?;
    // The nodes' reports go on for a moment, and each may change the status.
    std::thread::sleep(IDLE / 10);
    let before = operator_metric(stage, "ulb_operator_writes_total")?;
    std::thread::sleep(IDLE);
    Ok(operator_metric(stage, "ulb_operator_writes_total")? - before)
}

/// In megabytes. A start lists everything at once, which may take more memory than following changes does.
fn peak_after_restart(stage: &Stage) -> Result<f64> {
    progress("Restarting the operator");
    stage.cluster.kubectl(&format!("delete pods --namespace {ULB_NAMESPACE} --selector {OPERATORS}"))?;
    wait_for("the new operator's first pass", || {
        let passes = operator_metric(stage, "ulb_operator_reconcile_duration_seconds_count")?;
        ensure!(passes > 0.0, "it has made none");
        Ok(())
    })?;
    Ok(memory::peak(operator(stage)?)? as f64 / MEGABYTE)
}

fn operator(stage: &Stage) -> Result<u32> {
    let processes = processes(&stage.cluster, "ulb-operator")?;
    ensure!(processes.len() == 1, "several operators run: {processes:?}");
    Ok(processes[0])
}

/// The sum of a metric's series.
fn operator_metric(stage: &Stage, name: &str) -> Result<f64> {
    let pod = stage.cluster.wait_for_pods(ULB_NAMESPACE, OPERATORS, 1)?.remove(0);
    let (_, page) = stage.cluster.control.http_get((pod.addresses[0], 8080).into(), "/metrics")?;
    let values =
        page.lines().filter(|line| line.starts_with(name)).filter_map(|line| line.rsplit(' ').next());
    values
        .filter_map(|value| value.parse().ok())
        .reduce(|a: f64, b| a + b)
        .with_context(|| format!("there is no {name}"))
}
