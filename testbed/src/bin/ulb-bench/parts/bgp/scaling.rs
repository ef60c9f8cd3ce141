//! What a packet and a new client cost, with one to four ingress nodes.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Cluster, Edge, ExpectedHomes, Outside, PORT, manifests};
use ulb_testbed::{wait_for, wait_until};

use super::{NAMESPACE, NODES, announced_by, delete_balancers, wait_until_all_ready};
use crate::cpu::{self, Core};
use crate::load::{Cost, Generator, Hook, Receiver, Route, Sink, compare};
use crate::options::Options;
use crate::report::{Findings, Table};
use crate::{progress, row, stage};

const CLIENTS: u32 = 131_072;
const CLIENTS_A_SECOND: u32 = 20_000;
const HAND_OFF_PORT: u16 = 4799;

/// There is a balancer for each number of ingress nodes.
fn frontend(nodes: usize) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 100 + nodes as u8), PORT)
}

fn name(nodes: usize) -> String {
    format!("on{nodes}")
}

struct Rig<'a> {
    cluster: &'a Cluster,
    edge: &'a Edge,
    client: Outside,
    server: Ipv4Addr,
    sink: Sink,
}

pub fn measure(
    options: &Options,
    core: Core,
    cluster: &Cluster,
    edge: &Edge,
    findings: &mut Findings,
) -> Result<()> {
    let host = cluster.outside_host("server")?;
    let IpAddr::V4(server) = host.addresses[0] else { bail!("the server has no IPv4 address") };
    let sink = Sink::attach(&host.interface("eth0"), Hook::Tc)?;
    let rig = Rig { cluster, edge, client: edge.client_host("crowd")?, server, sink };
    rig.balance()?;

    let mut rows = Vec::new();
    for nodes in 1..=NODES {
        progress(&format!("New and known clients through {nodes} of {NODES} nodes"));
        let before = rig.agents_cpu()?;
        let new = rig.percent_handed_off(nodes)?;
        rig.wait_for_copies(nodes)?;
        let spent = rig.agents_cpu()?.into_iter().zip(before).map(|(after, before)| after - before);
        let microseconds = spent.max().unwrap_or_default().as_secs_f64() * 1e6 / f64::from(CLIENTS);
        rows.push((nodes, rig.percent_handed_off(nodes)?, new, microseconds));
    }
    let mut table = Table::new(
        "131,072 clients of an outside server",
        &[
            "ingress nodes",
            "ns a packet",
            "lost, %",
            "second hop, % of known clients' packets",
            "second hop, % of first packets",
            "busiest agent's µs a new client",
        ],
    );
    for ((nodes, known, new, microseconds), cost) in rows.into_iter().zip(rig.costs(options, core)?) {
        table.push(row![nodes, cost.nanoseconds.median(), cost.lost_percent(), known, new, microseconds]);
    }
    findings.tables.push(table);
    delete_balancers(cluster)
}

impl Rig<'_> {
    fn balance(&self) -> Result<()> {
        self.cluster.apply_object("", &Edge::peer(json!({})))?;
        for nodes in 1..=NODES {
            let (vips, mut fields) = ([IpAddr::from(*frontend(nodes).ip())], announced_by(nodes));
            fields["backends"] = json!({"static": [{"address": self.server}]});
            self.cluster.apply_object(NAMESPACE, &manifests::balancer(&name(nodes), &vips, fields))?;
            self.edge.wait_for_nodes(&vips, &Vec::from_iter(0..nodes))?;
            self.cluster.wait_for_homes(&vips, ExpectedHomes::Selected(nodes))?;
        }
        wait_until_all_ready(self.cluster)
    }

    fn arrived(&self) -> Result<u64> {
        self.sink.arrived(&[self.server])
    }

    fn agents_cpu(&self) -> Result<Vec<Duration>> {
        stage::processes(self.cluster, "ulb-agent")?.into_iter().map(cpu::of_process).collect()
    }

    /// Sends a packet from each client through the router, and counts the hand-offs on the switch.
    fn percent_handed_off(&self, nodes: usize) -> Result<f64> {
        let (from, to) = (self.client.interface("eth0"), self.edge.hosts[0].interface("clients"));
        let (generator, before) = (Generator::new(&from, &to, frontend(nodes), CLIENTS)?, self.arrived()?);
        let switch = self.cluster.nodes[0].port.host();
        switch.sh(&format!(
            "nft 'create table bridge hops
                  add chain bridge hops forward {{ type filter hook forward priority 0; }}
                  add rule bridge hops forward udp dport {HAND_OFF_PORT} counter'"
        ))?;
        generator.meet_each(CLIENTS_A_SECOND)?;
        wait_for("every packet to arrive", || {
            let arrived = self.arrived()? - before;
            ensure!(arrived == u64::from(CLIENTS), "{arrived} of {CLIENTS} have");
            Ok(())
        })?;
        let rule = switch.sh("nft list table bridge hops; nft delete table bridge hops")?;
        let count = rule.split_whitespace().skip_while(|word| *word != "packets").nth(1);
        Ok(100.0 * count.context("nft shows no counter")?.parse::<f64>()? / f64::from(CLIENTS))
    }

    fn wait_for_copies(&self, nodes: usize) -> Result<()> {
        let label = format!("balancer={:?}", name(nodes));
        self.cluster.nodes[..nodes].iter().try_for_each(|node| {
            wait_until("the copies", || Ok(node.metric("ulb_associations", &[&label])? == f64::from(CLIENTS)))
        })
    }

    /// The packets go straight to the first node, so that the router's time is left out. All nodes are alike.
    fn costs(&self, options: &Options, core: Core) -> Result<Vec<Cost>> {
        progress("CPU a packet");
        let (cable, uplink) = (&self.cluster.nodes[0].port, self.cluster.nodes[0].interface("eth0"));
        let receiver = Receiver::new(cable, &uplink, core)?;
        let route = |nodes| {
            Ok(Route {
                name: name(nodes),
                generator: Generator::new(cable, &uplink, frontend(nodes), CLIENTS)?,
                receiver: &receiver,
                hook: Hook::Xdp,
                arrived: Box::new(|| self.arrived()),
                processes: Vec::new(),
                keeps_clients: true,
            })
        };
        Ok(compare(core, &(1..=NODES).map(route).collect::<Result<Vec<_>>>()?, options.rounds)?.costs)
    }
}
