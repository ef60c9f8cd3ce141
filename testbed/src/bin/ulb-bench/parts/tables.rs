//! What a node's maps take with no balancer and with one, and whether tables grow in time.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ulb_testbed::cluster::{Cluster, Node, manifests};
use ulb_testbed::{Client, Clients, DEADLINE, crowd, wait_for, wait_until};

use crate::memory::{self, MEGABYTE};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::stage::objects::{self, BALANCERS, Endpoint, SERVICES, SLICES};
use crate::stage::{Port, install};
use crate::{progress, row};

const CLIENTS: usize = 1000;
/// The interval between a new balancer's first datagrams.
const PROBE: Duration = Duration::from_millis(2);

struct Measured {
    /// In megabytes.
    without_balancer: f64,
    with_one: f64,
    /// In milliseconds, for the node's first balancer and for its second.
    first_answers: [f64; 2],
}

pub fn run(options: &Options) -> Result<Findings> {
    let default = measure(options, &[])?;
    let small = measure(options, &["agent.initialAssociations=16384"])?;
    let mut nodes = Table::new(
        "A node's maps, and the time from a balancer's creation to its first answer",
        &["chart", "no balancer, MB", "one, MB", "first balancer, ms", "second, ms"],
    );
    for (chart, it) in [("default", &default), ("`agent.initialAssociations: 16384`", &small)] {
        nodes.push(row![chart, it.without_balancer, it.with_one, it.first_answers[0], it.first_answers[1]]);
    }

    progress("Growing the tables");
    let outcome = crowd::meet(&options.program("ulb-agent")?)?;
    let missing = crowd::CLIENTS.saturating_sub(outcome.associations as u32);
    let (lost, evicted) = (f64::from(outcome.lost), f64::from(outcome.evicted.max(missing)));
    let mut growth =
        Table::new("Tables that start at 16,384", &["new clients", "a second", "lost", "evicted"]);
    growth.push(row![crowd::CLIENTS, outcome.rate, lost, evicted]);

    // To lose nothing at a lower rate proves nothing.
    let rate = f64::from(crowd::CLIENTS_A_SECOND);
    let at_full_rate = |count| if outcome.rate >= rate { count } else { f64::NAN };
    let one = "a node's maps with one IPv4 balancer of pods and 1,000 clients";
    let targets = vec![
        Target::at_most("a node's maps with no balancer, MB", default.without_balancer, 16.0),
        Target::at_most(&format!("{one}, MB"), default.with_one, 96.0),
        Target::at_most(&format!("{one}, with `agent.initialAssociations: 16384`, MB"), small.with_one, 32.0),
        Target::at_least("growing tables: new clients a second", outcome.rate, rate),
        Target::at_most("growing tables: packets lost", at_full_rate(lost), 0.0),
        Target::at_most("growing tables: clients evicted", at_full_rate(evicted), 0.0),
    ];
    Ok(Findings { tables: vec![nodes, growth], targets })
}

fn measure(options: &Options, values: &[&str]) -> Result<Measured> {
    progress("Starting a Kubernetes cluster of one node");
    let cluster = Cluster::start(1)?;
    let node = &cluster.nodes[0];
    cluster.apply("default", &manifests::pod("echo", node.name()).to_string())?;
    install(options, &cluster, values)?;
    let pods = cluster.wait_for_pods("default", "app=echo", 1)?;
    cluster.wait_until_listening(&pods)?;
    cluster.send("POST", SERVICES, &objects::service("echo"))?;
    cluster.send("POST", SLICES, &objects::slice("echo", &[Endpoint::of(&pods[0], true)?]))?;
    let host = cluster.outside_host("client")?;
    host.route_through(node)?;
    wait_until("the node to be programmed", || Ok(node.metric("ulb_node_programmed", &[])? == 1.0))?;
    let without_balancer = megabytes(node)?;

    let frontend = |number: u8| (Ipv4Addr::new(203, 0, 113, 100 + number), Port::Echo.number());
    let time_first_answer = |number| {
        let client = Client::connect(&host, frontend(number).into())?;
        let mut balancer = objects::balancer("echo", frontend(number).0);
        balancer["metadata"]["name"] = format!("echo-{number}").into();
        let start = Instant::now();
        cluster.send("POST", BALANCERS, &balancer)?;
        while client.socket().send(b"=").is_err() || client.receive(PROBE)?.is_none() {
            ensure!(start.elapsed() < DEADLINE, "the balancer does not answer:\n{}", cluster.ulb_logs());
        }
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    let first = time_first_answer(0)?;
    // A few at a time, to stay within the limit on open files.
    wait_until("the clients' associations", || {
        Clients::connect(&host, frontend(0).into(), 100)?.servers()?;
        Ok(node.metric("ulb_associations", &[])? >= CLIENTS as f64)
    })?;
    let with_one = megabytes(node)?;
    Ok(Measured { without_balancer, with_one, first_answers: [first, time_first_answer(1)?] })
}

fn megabytes(node: &Node) -> Result<f64> {
    wait_for("the maps to have their size", || node.ensure_not_resizing())?;
    Ok(memory::maps(node)?.values().sum::<u64>() as f64 / MEGABYTE)
}
