//! Pods that go on writing to a client that they have lost.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, Tenant, alone};
use ulb_testbed::{ANSWER_TIMEOUT, Capture, Client, wait_for};

use crate::pods::{ControlledPod, drops, with_controlled_pods};

#[test]
fn a_pod_stops_writing_to_its_forgotten_clients_even_from_a_node_without_copies() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let ingress = json!({"matchLabels": {"kubernetes.io/hostname": "node1"}});
        with_controlled_pods(
            tenant,
            json!({"algorithm": "RoundRobin", "ingressNodeSelector": ingress}),
            |pods| {
                let clients = tenant.clients(2 * pods.len())?;
                let servers = clients.servers()?;
                let clients_of = |name: &str| -> Vec<_> {
                    clients
                        .iter()
                        .zip(&servers)
                        .filter(|(_, server)| *server == name)
                        .map(|(client, _)| client)
                        .collect()
                };
                for (index, controlled) in pods.iter().enumerate() {
                    let (name, own) = (&controlled.pod.name, clients_of(&controlled.pod.name));
                    push(controlled, &own).with_context(|| format!("{name}, before it was forgotten"))?;
                    // The last pod's node is not asked, so the home must tell it.
                    if index < 2 {
                        tenant.ask_agents(&format!("forget echo --backend {name}"))?;
                    } else {
                        tenant.ask_agents(&format!("forget echo --backend {name} --node node1"))?;
                        wait_for("the pod's node to be told", || check_silenced(tenant, controlled, &own))?;
                    }
                    check_silenced(tenant, controlled, &own)
                        .with_context(|| format!("{name}, once forgotten"))?;
                }

                // Round robin gives some clients their old pod again, and most another.
                for ((client, old), new) in
                    clients.iter().zip(&servers).zip(clients.servers_in_random_order()?)
                {
                    let named =
                        |name: &str| pods.iter().find(|it| it.pod.name == name).context("an unknown pod");
                    push(named(&new)?, &[client])?;
                    if *old != new {
                        check_silenced(tenant, named(old)?, &[client])
                            .with_context(|| format!("{old}, after {new}"))?;
                    }
                }
                Ok(())
            },
        )
    })
}

pub(super) fn push(from: &ControlledPod, clients: &[&Client]) -> Result<()> {
    clients.iter().try_for_each(|client| {
        while client.receive(Duration::ZERO)?.is_some() {}
        from.socket()?.send_to(b"news", client.address())?;
        ensure!(client.receive(ANSWER_TIMEOUT)?.is_some(), "{} heard nothing", client.address());
        Ok(())
    })
}

/// The pod writes once to each client. Each datagram must be dropped, and reach the client from no address.
pub fn check_silenced(tenant: &Tenant, from: &ControlledPod, clients: &[&Client]) -> Result<()> {
    let (before, capture) = (drops(tenant, "wrong_backend")?, Capture::start(&tenant.client)?);
    for client in clients {
        from.socket()?.send_to(b"stale", client.address())?;
    }
    let mut arrived = Vec::new();
    wait_for("each datagram to be dropped or to arrive", || {
        arrived.extend(capture.take()?.into_iter().filter(|datagram| datagram.payload == b"stale"));
        let dropped = drops(tenant, "wrong_backend")? - before;
        ensure!(dropped as usize + arrived.len() >= clients.len(), "{dropped} are dropped");
        Ok(())
    })?;
    ensure!(arrived.is_empty(), "the client got {arrived:?}");
    Ok(())
}
