//! CPU for a pod's reply, from its veth until it has left the node.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, SocketAddrV4, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ulb_testbed::paths::Netns;

use super::CLIENTS;
use super::redirected::{PROXY, Redirected, SYSTEMS};
use crate::cpu::Core;
use crate::load::{Flow, Generator, Hook, Receiver, Route, Sink, compare};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::stage::Port;
use crate::{progress, row};

pub fn measure(
    options: &Options,
    core: Core,
    redirected: &Redirected,
    findings: &mut Findings,
) -> Result<()> {
    progress("CPU a reply");
    let (node, pod) = (redirected.stage.ingress(), &redirected.stage.pods[0]);
    let IpAddr::V4(address) = pod.addresses[0] else { bail!("the pod has no IPv4 address") };
    let server = SocketAddrV4::new(address, Port::Sink.number());
    let socket = node.enter_pod(pod, || Ok(UdpSocket::bind(server)?))?;
    // A reply takes the same path under either delivery.
    let [ulb, _, proxy] = redirected.frontends(0, Port::Sink)?;
    let mut flows = Vec::new();
    for frontend in [ulb, proxy] {
        let clients = Generator::new(&node.port, &node.interface("eth0"), frontend, CLIENTS)?;
        flows.push(flows_of_replies(&clients, &socket, server)?);
    }

    let (veth, gateway) = (node.veth_of(pod)?, node.interface("cni0").mac()?);
    let receiver = Receiver::on(&veth, &[core])?;
    Netns::Pod(node, pod).set_checksum_offload(false)?;
    let sink = &Sink::of_replies(&node.port, &[ulb, proxy])?;
    let mut routes = Vec::new();
    for (index, (system, flows)) in ["ulb", SYSTEMS[PROXY]].into_iter().zip(&flows).enumerate() {
        routes.push(Route {
            name: format!("{system}, from the pod"),
            generator: node.enter_pod(pod, || Generator::of_flows_here("eth0", &gateway, flows))?,
            receiver: &receiver,
            hook: Hook::Tc,
            arrived: Box::new(move || sink.arrived_from(index)),
            processes: Vec::new(),
            keeps_clients: true,
        });
    }
    let costs = compare(core, &routes, options.rounds)?.costs;
    veth.set_gro(false)?;
    Netns::Pod(node, pod).set_checksum_offload(true)?;

    let mut table = Table::new("A local pod's replies", &["system", "ns a packet", "lost, %"]);
    for (system, cost) in ["ulb", SYSTEMS[PROXY]].into_iter().zip(&costs) {
        table.push(row![system, cost.nanoseconds.median(), cost.lost_percent()]);
    }
    let ratio = costs[0].nanoseconds.paired_ratio(&costs[1].nanoseconds);
    let target = Target::at_most("CPU of a pod's reply: ulb ÷ kube-proxy", ratio, 0.5);
    findings.targets.push(target.unless_lossy([costs[0].lost_percent(), costs[1].lost_percent()]));
    findings.tables.push(table);
    Ok(())
}

/// kube-proxy masquerades its clients, so only the pod can tell where to reply.
fn flows_of_replies(clients: &Generator, socket: &UdpSocket, server: SocketAddrV4) -> Result<Vec<Flow>> {
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let mut flows = BTreeSet::new();
    for client in 0..CLIENTS {
        clients.send_batch(client..client + 1)?;
        if let (_, SocketAddr::V4(source)) =
            socket.recv_from(&mut [0]).context("a client's packet is lost")?
        {
            flows.insert((server, source));
        }
    }
    Ok(flows.into_iter().collect())
}
