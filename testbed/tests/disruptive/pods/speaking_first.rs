//! Servers that write to a client which has not just written to them.

pub mod forgotten;
mod unlisted;

use std::net::{SocketAddr, UdpSocket};
use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Addresses, Layout, Node, PORT, Tenant, alone};
use ulb_testbed::{ANSWER_TIMEOUT, Client, EchoServer, wait_for};

use super::{ControlledPod, drops, with_controlled_pods};

const SECOND_PORT: u16 = PORT + 1;

/// The tenant's client host is the only target.
pub fn to_the_client(tenant: &Tenant, announce: &str) -> Value {
    let [v4, v6] = tenant.client.addresses;
    json!({
        "algorithm": "RoundRobin",
        "announce": {"mode": announce},
        "serverInitiated": {"to": [format!("{v4}/32"), format!("{v6}/128")]},
    })
}

#[test]
fn pods_reach_clients_that_are_long_silent_or_new_and_of_two_that_race_one_wins() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let more = tenant.more_vips();
        let addresses = [tenant.vips, more].concat();
        let ports = json!([{"port": PORT}, {"port": SECOND_PORT, "backendPort": PORT}]);
        let fields = json!({"algorithm": "RoundRobin", "addresses": addresses, "ports": ports});
        with_controlled_pods(tenant, fields, |pods| {
            after_long_silence(tenant, pods, more.map(|vip| SocketAddr::new(vip, SECOND_PORT)))?;
            for announce in ["Layer2", "None"] {
                tenant.apply(&[tenant.balancer(to_the_client(tenant, announce))])?;
                tenant.wait_for_homes("echo")?;
                for controlled in &*pods {
                    greet_new_clients(tenant, controlled.socket()?, &controlled.pod.name)
                        .with_context(|| format!("from {}, with announce {announce}", controlled.pod.name))?;
                }
                race(tenant, pods).with_context(|| format!("with announce {announce}"))?;
            }
            Ok(())
        })
    })
}

#[test]
fn outside_servers_speak_first_through_any_node() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (mut servers, mut addresses) = (Vec::new(), Vec::new());
        for node in &tenant.cluster.nodes {
            let host = tenant.cluster.outside_host(&format!("behind-{}", node.name()))?;
            host.answer_through(node, &tenant.client)?;
            addresses.extend(host.addresses.map(|address| json!({"address": address})));
            servers.push((EchoServer::start(&host, host.name(), PORT)?, host));
        }
        let mut fields = to_the_client(tenant, "None");
        fields["backends"] = json!({"static": addresses});
        tenant.apply(&[tenant.balancer(fields)])?;
        tenant.wait_for_homes("echo")?;
        servers.iter().try_for_each(|(server, host)| greet_new_clients(tenant, server.socket(), host.name()))
    })
}

/// Stands in for days of silence by wiping all that would have aged out. `frontends` are neither the
/// balancer's first address nor its first port, which are what a guess would give.
pub fn after_long_silence(tenant: &Tenant, pods: &[ControlledPod], frontends: [SocketAddr; 2]) -> Result<()> {
    let mut sleepers = Vec::new();
    for frontend in frontends {
        for _ in 0..2 * pods.len() {
            let client = Client::connect(&tenant.client, frontend)?;
            sleepers.push((client.ask()?.server, client));
        }
    }
    tenant.cluster.wait_for_copies(&[&format!("namespace={:?}", tenant.namespace)])?;
    for node in &tenant.cluster.nodes {
        assert_ne!(node.map_entries("REPLY_RECORDS")?, 0);
        node.wipe_array("REPLY_RECORDS")?;
        forget_flows(node, tenant.client.addresses)?;
    }
    for (server, client) in &sleepers {
        let controlled =
            pods.iter().find(|controlled| controlled.pod.name == *server).context("an unknown pod")?;
        controlled.socket()?.send_to(b"wake up", client.address())?;
        expect(client, "wake up").with_context(|| format!("from {server}"))?;
    }
    Ok(())
}

fn forget_flows(node: &Node, clients: Addresses) -> Result<()> {
    clients.into_iter().try_for_each(|client| {
        wait_for("conntrack to forget the client", || {
            // Deleting also fails if there is no entry, or if one expires meanwhile.
            let left = node.sh(&format!(
                "conntrack --delete --orig-src {client} >/dev/null 2>&1 || true; conntrack --dump --orig-src {client}"
            ))?;
            ensure!(left.is_empty(), "it has {left}");
            Ok(())
        })
    })
}

/// The server speaks first to new clients of both families, which answer through each node in turn.
fn greet_new_clients(tenant: &Tenant, server: &UdpSocket, name: &str) -> Result<()> {
    for node in &tenant.cluster.nodes {
        tenant.client.route_through(node)?;
        for client in tenant.clients(3)?.iter() {
            server.send_to(b"hello", client.address())?;
            expect(client, "hello")?;
            let answer = client.ask()?;
            ensure!(answer.server == name, "through {}, {answer:?}", node.name());
        }
    }
    Ok(())
}

fn race(tenant: &Tenant, pods: &[ControlledPod]) -> Result<()> {
    // A loser that comes while the winner holds the lock finds the table busy.
    let losses = || anyhow::Ok(drops(tenant, "wrong_backend")? + drops(tenant, "table_busy")?);
    let (clients, dropped) = (tenant.clients(10)?, losses()?);
    let addresses: Vec<_> = clients.iter().map(Client::address).collect();
    let (rivals, start) = ([&pods[1], &pods[2]], Barrier::new(2));
    std::thread::scope(|scope| {
        for rival in rivals {
            let (addresses, start, socket) = (&addresses, &start, rival.socket()?);
            scope.spawn(move || {
                for address in addresses {
                    start.wait();
                    // A failed send shows below, as a drop too few.
                    let _ = socket.send_to(rival.pod.name.as_bytes(), address);
                }
            });
        }
        anyhow::Ok(())
    })?;
    wait_for("each loser's packet to be counted", || {
        let count = losses()? - dropped;
        ensure!(count == clients.len() as f64, "{count} of {} are", clients.len());
        Ok(())
    })?;
    for client in clients.iter() {
        let winner = String::from_utf8(client.receive(ANSWER_TIMEOUT)?.context("neither pod got through")?)?;
        ensure!(client.receive(Duration::ZERO)?.is_none(), "both pods got through");
        ensure!(client.ask()?.server == winner, "the answer missed {winner}");
    }
    Ok(())
}

/// A client is connected, so it hears only what comes from its VIP and port.
pub fn expect(client: &Client, text: &str) -> Result<()> {
    let heard = client.receive(ANSWER_TIMEOUT)?;
    ensure!(heard.as_deref() == Some(text.as_bytes()), "{} heard {heard:?}", client.address());
    Ok(())
}
