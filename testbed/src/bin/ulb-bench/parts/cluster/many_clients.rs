//! More clients of pods than conntrack has room for, each of which asks once.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::Node;
use ulb_testbed::{Client, wait_for};

use super::redirected;
use crate::load::{BATCH, Generator, Sink};
use crate::options::Options;
use crate::report::{Findings, Table, Target};
use crate::stage::objects::{self, BALANCERS, Endpoint, SERVICES, SLICES};
use crate::stage::{Port, Stage};
use crate::{progress, row};

const SERVICE: &str = "both";
const HAND_OFF_PORT: &str = " dport=4799 ";
/// How long a batch may take before its missing packets count as lost.
const PATIENCE: Duration = Duration::from_secs(1);
/// After that many such batches, the other clients count as unanswered.
const MOST_LOSSES: u32 = 20;

pub fn measure(options: &Options, stage: &Stage, findings: &mut Findings) -> Result<()> {
    let (clients, cluster) = (options.pod_clients, &stage.cluster);
    progress(&format!("{clients} clients of pods"));
    let (host, vip) = (stage.client_host()?, redirected::vip(stage.pods.len()));
    balance_both_pods(stage, vip)?;
    wait_for("both pods to answer", || {
        let ask = |_| Client::connect(&host, (vip, Port::Echo.number()).into())?.server();
        let servers = (0..32).map(ask).collect::<Result<Vec<_>>>()?;
        ensure!(stage.pods.iter().all(|pod| servers.contains(&pod.name)), "only {} does", servers[0]);
        Ok(())
    })?;
    let mut sockets = Vec::new();
    for pod in &stage.pods {
        let bind = || Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, Port::Sink.number()))?);
        sockets.push(cluster.node_of(pod)?.enter_pod(pod, bind)?);
    }
    sockets.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
    let mut routes = Vec::new();
    for node in &cluster.nodes {
        node.sh(&format!(
            "ip route add 100.64.0.0/16 via {0}; conntrack --delete --proto udp || true",
            host.addresses[0]
        ))?;
        routes.push(node.undo_with("ip route delete 100.64.0.0/16"));
    }

    let (ingress, frontend) = (stage.ingress(), SocketAddrV4::new(vip, Port::Sink.number()));
    let sink = Sink::of_replies(&host.interface("eth0"), &[frontend])?;
    let generator = Generator::new(&ingress.port, &ingress.interface("eth0"), frontend, clients)?;
    let (mut losses, mut tracked, mut of_tunnel) = (0, 0, 0);
    for first in (0..clients).step_by(BATCH as usize) {
        let batch = first..clients.min(first + BATCH);
        generator.send_batch(batch.clone())?;
        losses += u32::from(!answer(&sockets, batch.len())?);
        if losses == MOST_LOSSES {
            break;
        }
        // An entry lasts 30 s, so a count at the end would miss the early ones.
        if first % (1 << 17) == 0 || batch.end == clients {
            let [clients, tunnel] = tracked_flows(&cluster.nodes)?;
            (tracked, of_tunnel) = (tracked.max(clients as u64), of_tunnel.max(tunnel));
        }
    }
    std::thread::sleep(PATIENCE);
    let answered = sink.arrived_from(0)?;
    redirected::remove(stage, SERVICE)?;

    let mut table = Table::new(
        "New clients of both pods, with Redirect",
        &["clients", "answered", "clients' conntrack entries", "the tunnel's entries"],
    );
    table.push(row![clients, answered, tracked, of_tunnel]);
    findings.tables.push(table);
    let unanswered = u64::from(clients).saturating_sub(answered);
    let counts = [
        ("unanswered", unanswered),
        ("their conntrack entries", tracked),
        ("all conntrack entries, with the tunnel's", tracked + of_tunnel as u64),
    ];
    findings.targets.extend(counts.map(|(what, count)| {
        Target::at_most(&format!("{clients} clients of pods, Redirect: {what}"), count as f64, 0.0)
    }));
    Ok(())
}

/// The generator's node is the only ingress node, and so every client's home.
fn balance_both_pods(stage: &Stage, vip: Ipv4Addr) -> Result<()> {
    let endpoints = stage.pods.iter().map(|pod| Endpoint::of(pod, true)).collect::<Result<Vec<_>>>()?;
    let mut balancer = redirected::balancer(SERVICE, vip);
    balancer["spec"]["ingressNodeSelector"] =
        json!({"matchLabels": {"kubernetes.io/hostname": stage.ingress().name()}});
    stage.cluster.send("POST", SERVICES, &objects::service(SERVICE))?;
    stage.cluster.send("POST", SLICES, &objects::slice(SERVICE, &endpoints))?;
    stage.cluster.send("POST", BALANCERS, &balancer)?;
    stage.cluster.kubectl("wait udpbalancers --all --for=condition=Ready --timeout=90s").map(drop)
}

/// Echoes that many datagrams from the pods' sockets. Returns whether all came.
fn answer(sockets: &[UdpSocket], mut awaited: usize) -> Result<bool> {
    let (deadline, mut payload) = (Instant::now() + PATIENCE, [0; 64]);
    while awaited > 0 && Instant::now() < deadline {
        for socket in sockets {
            while let Ok((length, client)) = socket.recv_from(&mut payload) {
                socket.send_to(&payload[..length], client)?;
                awaited = awaited.saturating_sub(1);
            }
        }
    }
    Ok(awaited == 0)
}

/// The nodes' UDP entries: all but those of the tunnel between them, and those.
fn tracked_flows(nodes: &[Node]) -> Result<[usize; 2]> {
    let mut counts = [0; 2];
    for node in nodes {
        for entry in node.sh("conntrack --dump --proto udp")?.lines() {
            counts[usize::from(entry.contains(HAND_OFF_PORT))] += 1;
        }
    }
    Ok(counts)
}
