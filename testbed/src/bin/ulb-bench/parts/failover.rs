//! How long a move of the VIP takes, and how quickly associations are copied.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use ulb_testbed::cluster::{Cluster, Node, PORT, manifests};
use ulb_testbed::{Clients, Signal};

use crate::load::{Generator, Hook, Sink};
use crate::options::Options;
use crate::probe::{longest_gap, time_until};
use crate::report::{Findings, Table, Target};
use crate::statistics::Samples;
use crate::{progress, row, stage};

const NAMESPACE: &str = "default";
const VIP: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 100);
/// The port of a second balancer, which has the many clients.
const CROWD_PORT: u16 = PORT + 1;
const NEW_CLIENTS_A_SECOND: u32 = 50_000;
const INGRESS_NODES: usize = 2;
const ROUNDS: usize = 3;
/// The interval between a probe's datagrams.
const PROBE: Duration = Duration::from_millis(2);

pub fn run(options: &Options) -> Result<Findings> {
    progress("Starting a Kubernetes cluster of three nodes");
    let mut cluster = Cluster::start(3)?;
    stage::install(options, &cluster, &[r"operator.nodeSelector.kubernetes\.io/hostname=node3"])?;
    measure(options, &mut cluster).with_context(|| cluster.ulb_logs())
}

fn measure(options: &Options, cluster: &mut Cluster) -> Result<Findings> {
    let (host, server) = (cluster.outside_host("client")?, cluster.outside_host("server")?);
    let _sink = Sink::attach(&server.interface("eth0"), Hook::Tc)?;
    balance(cluster, json!([{"address": server.addresses[0]}]))?;
    host.find_vips_on_link()?;
    let clients = Clients::connect(&host, (VIP, PORT).into(), 1)?;
    clients.wait_until_answered()?;

    progress("New clients");
    let (lags, rate) = lags(&cluster.nodes[0], &cluster.nodes[1], options.copies)?;
    let [mut drained, mut shut_down, mut unpowered, mut catch_ups] = <[Samples; 4]>::default();
    let crowd = crowd(&cluster.nodes[0])?;
    for round in 1..=ROUNDS {
        progress(&format!("Failovers, round {round} of {ROUNDS}"));
        drained.push(longest_gap(&clients, PROBE, || cluster.make_announcer(NAMESPACE, 1))?);
        shut_down.push(longest_gap(&clients, PROBE, || {
            let _paused = cluster.hold_agent_down(1, Signal::SIGTERM)?;
            cluster.cut_power(1)
        })?);
        catch_ups.push(catch_up(cluster, 1, crowd)?);
        cluster.make_announcer(NAMESPACE, 0)?;
        unpowered.push(longest_gap(&clients, PROBE, || cluster.cut_power(0))?);
        catch_ups.push(catch_up(cluster, 0, crowd)?);
        cluster.make_announcer(NAMESPACE, 0)?;
    }

    let (mut table, mut targets) =
        (Table::new("Failover and replication", &["what", "median, ms", "worst, ms"]), Vec::new());
    for (what, samples, at_most) in [
        ("gap when the announcer is drained".to_owned(), drained, 200.0),
        ("gap when it shuts down".to_owned(), shut_down, 200.0),
        ("gap when it loses power".to_owned(), unpowered, 3000.0),
        (format!("lag of copies at {rate:.0} new clients a second"), lags, 1000.0),
        (format!("catch-up of {crowd} associations"), catch_ups, 5000.0),
    ] {
        targets.push(Target::at_most(&format!("{what}, worst, ms"), samples.percentile(100), at_most));
        table.push(row![what, samples.median(), samples.percentile(100)]);
    }
    Ok(Findings { tables: vec![table], targets })
}

/// The third node has the pod and the operator, and never fails.
fn balance(cluster: &Cluster, servers: serde_json::Value) -> Result<()> {
    let hostnames = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1", "node2"]});
    let ingress = json!({"matchExpressions": [hostnames]});
    let crowd = json!({"ingressNodeSelector": ingress, "ports": [{"port": CROWD_PORT}], "backends": {"static": servers}});
    for object in [
        manifests::pod("echo", "node3"),
        manifests::service("echo"),
        manifests::balancer("echo", &[VIP.into()], json!({"ingressNodeSelector": ingress})),
        manifests::balancer("crowd", &[VIP.into()], crowd),
    ] {
        cluster.apply_object(NAMESPACE, &object)?;
    }
    cluster.kubectl("wait udpbalancers --all --for=condition=Ready --timeout=90s")?;
    cluster.make_announcer(NAMESPACE, 0)?;
    cluster.wait_until_in_step(INGRESS_NODES)
}

fn crowd(node: &Node) -> Result<f64> {
    node.metric("ulb_associations", &[r#"balancer="crowd""#])
}

/// How long the copy takes to reach each size that the home has had, and the rate that was reached.
fn lags(home: &Node, copy: &Node, clients: u32) -> Result<(Samples, f64)> {
    let generator =
        Generator::new(&home.port, &home.interface("eth0"), SocketAddrV4::new(VIP, CROWD_PORT), clients)?;
    std::thread::scope(|scope| {
        let (sender, mut lags) =
            (scope.spawn(|| generator.meet_each(NEW_CLIENTS_A_SECOND)), Samples::default());
        loop {
            let (is_last, size) = (sender.is_finished(), crowd(home)?);
            lags.push(time_until("the copies", || crowd(copy).is_ok_and(|copies| copies >= size))?);
            if is_last {
                return Ok((lags, sender.join().expect("the generator does not panic")?));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    })
}

/// From when an empty node's agent first answers until it has all associations.
fn catch_up(cluster: &mut Cluster, index: usize, size: f64) -> Result<f64> {
    cluster.restore_power(index)?;
    let node = &cluster.nodes[index];
    time_until("the agent", || crowd(node).is_ok())?;
    let took = time_until("the catch-up", || crowd(node).is_ok_and(|copies| copies >= size))?;
    cluster.wait_for_agents()?;
    cluster.wait_until_in_step(INGRESS_NODES).map(|()| took)
}
