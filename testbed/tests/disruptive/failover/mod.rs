//! Associations and announced addresses outlast faults of agents, nodes and the network.

mod agents;
mod dns;
mod keys;
mod last_port;
mod learned_ids;
mod networks;
mod overload;
mod planned;
mod power;
mod probes;
mod recipes;
mod snapshots;
mod upgrade;

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Pod, Tenant};
use ulb_testbed::{Clients, History, Traffic, wait_for};

const NODES: usize = 3;

/// Round robin would not pick the same backend again, so a lost association shows.
pub fn round_robin(mut fields: Value) -> Value {
    fields["algorithm"] = json!("RoundRobin");
    fields
}

/// A pod on each node, behind VIPs that the tenant's client finds by ARP and NDP.
fn announced_echo(tenant: &Tenant, fields: Value) -> Result<Vec<Pod>> {
    let pods = tenant.balance_echo(NODES, round_robin(fields))?;
    tenant.cluster.wait_until_in_step(NODES)?;
    tenant.client.find_vips_on_link()?;
    Ok(pods)
}

/// The clients get their backends in the opposite order to that in which they then send.
fn keep_sending(clients: Clients) -> Result<Traffic> {
    clients.associate_in_reverse()?;
    let traffic = Traffic::start(clients, Duration::from_millis(50));
    traffic.wait_for_answers(2)?;
    Ok(traffic)
}

/// Waits for more answers, checks what each client has seen, and starts the traffic anew.
fn finish(traffic: Traffic, after: &str, is_well: impl Fn(&History) -> bool) -> Result<Traffic> {
    traffic.wait_for_answers(3)?;
    let (clients, histories) = traffic.stop()?;
    for history in &histories {
        ensure!(is_well(history), "after {after}: {history:?}");
    }
    let traffic = Traffic::start(clients, Duration::from_millis(50));
    traffic.wait_for_answers(1)?;
    let same = traffic
        .histories()
        .iter()
        .zip(&histories)
        .all(|(now, then)| now.servers.first() == then.servers.last());
    ensure!(same, "after {after}, a client moved while it was silent");
    Ok(traffic)
}

fn undisturbed(history: &History) -> bool {
    unmoved(history) && history.lost() == 0
}

fn unmoved(history: &History) -> bool {
    !history.moved()
}

/// Waits until the client sends what is for either VIP to this node.
fn wait_until_client_uses(tenant: &Tenant, node: usize) -> Result<()> {
    let mac = tenant.cluster.nodes[node].interface("eth0").mac()?;
    wait_for("the client to learn of the announcer", || {
        tenant.vips.into_iter().try_for_each(|vip| {
            ensure!(tenant.client.mac_of(vip)? == mac, "it has another node for {vip}");
            Ok(())
        })
    })
}

pub fn associations(tenant: &Tenant, node: usize) -> Result<f64> {
    tenant.cluster.nodes[node].metric("ulb_associations", &[&format!("namespace={:?}", tenant.namespace)])
}
