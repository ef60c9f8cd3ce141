//! ulb beside a kube-proxy NodePort, to the same pods through the same node.

mod many_clients;
mod redirected;
mod replies;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;
use ulb_testbed::Client;

use self::redirected::{PROXY, Redirected, STACK, SYSTEMS};
use crate::cpu::Core;
use crate::load::{Cost, Generator, Hook, Receiver, Route, SocketSink, compare, highest_rate};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::stage::{Changes, Port, Stage};
use crate::statistics::Samples;
use crate::{progress, row};

const CLIENTS: u32 = 1024;
const ROUND_TRIPS: usize = 10_000;
/// For a local and a remote pod, the most that a packet may cost with `Redirect` and with `Stack`.
const COST_TARGETS: [[f64; 2]; 2] = [[0.35, 0.8], [0.45, 0.65]];

pub fn run(options: &Options, core: Core, stage: &Stage) -> Result<Findings> {
    let mut table = Table::new(
        "To a pod on the ingress node, and on another",
        &["pod", "system", "ns a packet", "lost, %", "round trip p50, µs", "round trip p99, µs"],
    );
    let mut findings = Findings::default();
    let redirected = Redirected::balance(stage)?;
    let costs = costs(options, core, &redirected, &mut findings)?;
    for (index, (pod, costs)) in stage.pods.iter().zip(costs.chunks(SYSTEMS.len())).enumerate() {
        let place = pod.name.as_str();
        progress(&format!("Round trips to the {place} pod"));
        let trips = round_trips(&redirected, index)?;

        for ((system, cost), trips) in SYSTEMS.into_iter().zip(costs).zip(&trips) {
            let (nanoseconds, lost) = (cost.nanoseconds.median(), cost.lost_percent());
            table.push(row![place, system, nanoseconds, lost, trips.median(), trips.percentile(99)]);
        }
        for ((system, cost), most) in SYSTEMS.into_iter().zip(costs).zip(COST_TARGETS[index]) {
            let ratio = cost.nanoseconds.paired_ratio(&costs[PROXY].nanoseconds);
            let target =
                Target::at_most(&format!("CPU a packet, {place} pod: {system} ÷ kube-proxy"), ratio, most);
            findings.targets.push(target.unless_lossy([cost.lost_percent(), costs[PROXY].lost_percent()]));
        }
        findings.targets.extend([50, 99].map(|percent| {
            let ratio = trips[STACK].percentile(percent) / trips[PROXY].percentile(percent);
            Target::at_most(&format!("round trip p{percent}, {place} pod: ulb ÷ kube-proxy"), ratio, 1.0)
        }));
    }
    findings.tables.insert(0, table.plotting(2, "ns a packet"));
    replies::measure(options, core, &redirected, &mut findings)?;
    redirected.remove()?;

    let mut changes = Changes::table(options.changes);
    Changes::time(stage, options.changes)?.report("3 balancers", &mut changes, &mut findings.targets);
    findings.tables.push(changes);
    many_clients::measure(options, stage, &mut findings)?;
    Ok(findings)
}

/// One entry for each pod, and in it one for each system. The highest rates go into `findings`.
fn costs(
    options: &Options,
    core: Core,
    redirected: &Redirected,
    findings: &mut Findings,
) -> Result<Vec<Cost>> {
    progress("CPU a packet");
    let stage = redirected.stage;
    let (cable, uplink) = (&stage.ingress().port, stage.ingress().interface("eth0"));
    let receiver = Receiver::new(cable, &uplink, core)?;
    // A veth's ring is drained by whichever core first finds work in it. On another core, the rest of the path would
    // go uncounted, and be outrun.
    let onward =
        [Receiver::on(cable, &[core])?, Receiver::on(&stage.cluster.nodes[1].interface("eth0"), &[core])?];
    let bind =
        |pod| stage.cluster.node_of(pod)?.enter_pod(pod, || SocketSink::bind_here(Port::Sink.number()));
    let (sinks, mut routes) = (stage.pods.iter().map(bind).collect::<Result<Vec<_>>>()?, Vec::new());
    for (service, sink) in sinks.iter().enumerate() {
        for (system, target) in SYSTEMS.into_iter().zip(redirected.frontends(service, Port::Sink)?) {
            routes.push(Route {
                name: format!("{system} at {target}"),
                generator: Generator::new(cable, &uplink, target, CLIENTS)?,
                receiver: &receiver,
                // kube-proxy's packets pass ulb's program too.
                hook: Hook::Xdp,
                arrived: Box::new(|| sink.arrived()),
                processes: onward.iter().flat_map(|receiver| receiver.threads.clone()).collect(),
                keeps_clients: true,
            });
        }
    }
    let costs = compare(core, &routes, options.rounds)?.costs;
    highest_rates(options, &routes[SYSTEMS.len()..], findings)?;
    overload(options, core, &onward[1], &routes[SYSTEMS.len()..], findings)?;
    Ok(costs)
}

/// The loss at the rate that the ingress node forwards, when the pod's node has a core of its own. `routes` are those
/// of [`highest_rates`].
fn overload(
    options: &Options,
    core: Core,
    second_node: &Receiver,
    routes: &[Route],
    findings: &mut Findings,
) -> Result<()> {
    progress("Loss under overload");
    let other_core = Core::all()?
        .into_iter()
        .find(|other| other.number() != core.number())
        .context("the part `cluster` needs two CPUs")?;
    for &thread in &second_node.threads {
        other_core.take(Pid::from_raw(thread.try_into()?))?;
    }
    let title = "As fast as the ingress node forwards, with the remote pod's node on another core";
    let mut table = Table::new(title, &["system", "lost, %"]);
    for (system, cost) in SYSTEMS.into_iter().zip(compare(core, routes, options.rounds)?.costs) {
        table.push(row![system, cost.lost_percent()]);
    }
    findings.tables.push(table);
    Ok(())
}

/// `routes` lead to the remote pod, in the order of [`SYSTEMS`].
fn highest_rates(options: &Options, routes: &[Route], findings: &mut Findings) -> Result<()> {
    progress("The highest rates without loss");
    let [other_core, _, ..] = Core::all()?[..] else { bail!("the part `cluster` needs two CPUs") };
    let rounds = options.rounds.div_ceil(4);
    let mut rates = <[Samples; SYSTEMS.len()]>::default();
    for _ in 0..rounds {
        for (route, rates) in routes.iter().zip(&mut rates) {
            rates.push(highest_rate(other_core, route)?);
        }
    }
    let title =
        format!("The highest rate to the remote pod with under 0.1% lost; medians of {rounds} searches");
    let mut table = Table::new(&title, &["system", "packets a second"]);
    for (system, rates) in SYSTEMS.into_iter().zip(&rates) {
        table.push(row![system, rates.median().round()]);
    }
    findings.tables.push(table);
    for ((system, own), least) in SYSTEMS.into_iter().zip(&rates).zip([2.0, 1.2]) {
        let figure = format!("highest rate with under 0.1% lost, remote pod: {system} ÷ kube-proxy");
        findings.targets.push(Target::at_least(&figure, own.paired_ratio(&rates[PROXY]), least));
    }
    Ok(())
}

/// Each system's round trips, in microseconds. The systems take turns, one datagram at a time.
fn round_trips(redirected: &Redirected, service: usize) -> Result<[Samples; SYSTEMS.len()]> {
    let host = redirected.stage.client_host()?;
    let clients = redirected.frontends(service, Port::Echo)?.map(|to| Client::connect(&host, to.into()));
    let clients = clients.into_iter().collect::<Result<Vec<_>>>()?;
    let mut samples = <[Samples; SYSTEMS.len()]>::default();
    for client in &clients {
        client.wait_until_answered()?;
        client.socket().set_nonblocking(false)?;
        client.socket().set_read_timeout(Some(Duration::from_secs(10)))?;
    }
    let mut answer = [0; 128];
    for _ in 0..ROUND_TRIPS {
        for ((client, samples), system) in clients.iter().zip(&mut samples).zip(SYSTEMS) {
            let start = Instant::now();
            client.socket().send(b"=")?;
            // A longer one is a late answer to a probe.
            while client.socket().recv(&mut answer).with_context(|| format!("{system} lost a datagram"))? > 1
            {
            }
            samples.push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    Ok(samples)
}
