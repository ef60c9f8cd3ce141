//! What a packet to a backend's own port costs, beside a known client's. It belongs to the `limit` part.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use serde_json::{Value, json};
use ulb_testbed::Lab;

use crate::cpu::Core;
use crate::load::{Cost, Generator, Hook, Receiver, Route, Sink, compare};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::standalone::{SERVERS, VIP, start_agent_with_spec, wire};
use crate::{progress, row};

/// Not the host's own address, on which every peer needs a record.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const FLOWS: u16 = 1024;
const FIRST_PORT: u16 = 50_000;
const BLOCK: u16 = 1000;

pub fn measure(options: &Options, core: Core, findings: &mut Findings) -> Result<()> {
    progress("backends' own ports");
    let mut table = Table::new(
        &format!(
            "Own ports: 64-byte packets of 1,024 senders, on one core; medians of {} rounds",
            options.rounds
        ),
        &["servers may write to", "ns to an own port", "ns for a known client", "lost, %"],
    );
    // The first is as in the recipes, and takes the same path as for pods. The second needs a record of each peer.
    for (whom, server_initiated) in [("anyone", json!({"to": ["0.0.0.0/0"]})), ("their peers", Value::Null)] {
        let costs = own_and_known(options, core, server_initiated)?;
        let [own, known] = [&costs[0].nanoseconds, &costs[1].nanoseconds];
        table.push(row![whom, own.median(), known.median(), costs[0].lost_percent()]);
        let name = format!("CPU a packet: own port ÷ known client, if servers may write to {whom}");
        findings.targets.push(Target::at_most(&name, own.paired_ratio(known), 1.0));
    }
    findings.tables.push(table);
    Ok(())
}

fn own_and_known(options: &Options, core: Core, server_initiated: Value) -> Result<Vec<Cost>> {
    let (world, balancer) = wire(&Lab::new()?)?;
    let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
    let range = json!({"port": FIRST_PORT, "endPort": FIRST_PORT + 10 * BLOCK - 1, "portsPerBackend": BLOCK});
    let fields = json!({
        "addresses": [ADDRESS],
        "announce": {"mode": "None"},
        "ports": [{"port": VIP.port()}, range],
        "serverInitiated": server_initiated,
        "backends": {"static": ([0, 1].map(|id| json!({"address": SERVERS[id], "serverId": id})))},
    });
    let agent = start_agent_with_spec(options, &balancer, fields)?;
    let (sink, receiver) = (Sink::attach(&far, Hook::Xdp)?, Receiver::new(&far, &near, core)?);

    let route = |name: &str, port_of: fn(u16) -> u16| {
        let flow = |number: u16| {
            let [high, low] = number.to_be_bytes();
            (
                SocketAddrV4::new(Ipv4Addr::new(100, 64, high, low), 40_000),
                SocketAddrV4::new(ADDRESS, port_of(number)),
            )
        };
        anyhow::Ok(Route {
            name: name.to_owned(),
            generator: Generator::of_flows(&far, &near, &Vec::from_iter((0..FLOWS).map(flow)))?,
            receiver: &receiver,
            hook: Hook::Xdp,
            arrived: Box::new(|| sink.arrived(&SERVERS)),
            processes: vec![agent.pid()],
            keeps_clients: true,
        })
    };
    let routes = [
        route("own ports", |number| FIRST_PORT + number % 2 * BLOCK + number / 2)?,
        route("a balanced port", |_| VIP.port())?,
    ];
    Ok(compare(core, &routes, options.rounds)?.costs)
}
