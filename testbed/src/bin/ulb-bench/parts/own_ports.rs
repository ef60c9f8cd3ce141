//! What a packet to a backend's own port costs, beside a known client's. It belongs to the `limit` part.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use serde_json::json;
use ulb_testbed::Lab;

use crate::cpu::Core;
use crate::load::{Generator, Hook, Receiver, Route, Sink, compare};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::standalone::{SERVERS, VIP, start_agent_with_spec, wire};
use crate::{progress, row};

const FLOWS: u16 = 1024;
const FIRST_PORT: u16 = 50_000;
const BLOCK: u16 = 1000;

pub fn measure(options: &Options, core: Core, findings: &mut Findings) -> Result<()> {
    progress("backends' own ports");
    let (world, balancer) = wire(&Lab::new()?)?;
    let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
    let range = json!({"port": FIRST_PORT, "endPort": FIRST_PORT + 2 * BLOCK - 1, "portsPerBackend": BLOCK});
    let servers = [0, 1].map(|id| json!({"address": SERVERS[id], "serverId": id}));
    let fields = json!({"ports": [{"port": VIP.port()}, range], "backends": {"static": servers}});
    let agent = start_agent_with_spec(options, &balancer, fields)?;
    let (sink, receiver) = (Sink::attach(&far, Hook::Xdp)?, Receiver::new(&far, &near, core)?);

    let route = |name: &str, port_of: fn(u16) -> u16| {
        let flow = |number| {
            let source = Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + u32::from(number));
            (SocketAddrV4::new(source, 40_000), SocketAddrV4::new(*VIP.ip(), port_of(number)))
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
        route("a peer's, to a backend's own port", |number| FIRST_PORT + number % 2 * BLOCK + number / 2)?,
        route("a known client's", |_| VIP.port())?,
    ];
    let costs = compare(core, &routes, options.rounds)?.costs;
    let mut table = Table::new(
        &format!(
            "Own ports: 64-byte packets of 1,024 senders, on one core; medians of {} rounds",
            options.rounds
        ),
        &["packet", "ns a packet", "lost, %"],
    );
    for (route, cost) in routes.iter().zip(&costs) {
        table.push(row![&*route.name, cost.nanoseconds.median(), cost.lost_percent()]);
    }
    findings.tables.push(table);
    let ratio = costs[0].nanoseconds.paired_ratio(&costs[1].nanoseconds);
    findings.targets.push(Target::at_most(
        "CPU a packet: to a backend's own port ÷ a known client's",
        ratio,
        1.0,
    ));
    Ok(())
}
