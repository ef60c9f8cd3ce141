//! Level load with one home. The tests with several are in `bgp`.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, Pod, Tenant, alone, manifests};
use ulb_testbed::{Clients, Traffic, wait_for, wait_for_within};

use crate::pods::speaking_first::forgotten::check_silenced;
use crate::pods::with_controlled_pods;

#[test]
#[ignore = "slow: make test-slow"]
fn one_home_levels_new_pods_by_new_clients_and_by_moves() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let pods = tenant.balance_echo(3, json!({"algorithm": "LeastAssociations"}))?;
        level_by_new_clients_and_by_moves(tenant, &pods, "Layer2")
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn rebalance_spreads_the_clients_that_waited_through_a_scale_from_zero() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let limits = json!({"perClient": {"packetsPerSecond": 100_000}});
        let balancer = tenant.balancer(json!({"algorithm": "LeastAssociations", "limits": limits}));
        tenant.apply(&[manifests::deployment(0), manifests::service("echo"), balancer])?;
        tenant.wait_for_condition("echo", "Programmed", "True")?;
        tenant.wait_for_condition("echo", "BackendsAvailable", "NoBackends")?;
        let waiting = Traffic::start(tenant.clients(100)?, Duration::from_millis(500));
        wait_for("datagrams with nowhere to go", || {
            ensure!(
                waiting.histories().iter().all(|it| it.sent >= 2 && it.answered == 0),
                "too few were sent"
            );
            Ok(())
        })?;
        // One pod is ready before the others, and gets every client.
        scale(tenant, 1)?;
        waiting.wait_for_answers(1)?;
        tenant.wait_until_serving("echo", &scale(tenant, 4)?)?;
        waiting.wait_for_answers(1)?;
        let (clients, _) = waiting.stop()?;
        ensure_level(&clients.servers()?, 1, 0.0)?;

        assert_eq!(tenant.ask_agents("rebalance echo")?[0]["moved"], 150);
        wait_until_copied(tenant, &clients, 4).map(drop)
    })
}

/// The balancer `echo` has `LeastAssociations`, a Deployment's three pods, and no clients yet.
pub fn level_by_new_clients_and_by_moves(tenant: &Tenant, pods: &[Pod], announce: &str) -> Result<()> {
    const EACH: usize = 1200;
    wait_for_loads(tenant, pods)?;
    let old = tenant.clients(EACH)?;
    let servers = old.servers()?;
    ensure_level(&servers, 3, 0.05)?;

    let added: Vec<_> =
        scale(tenant, 6)?.into_iter().filter(|new| pods.iter().all(|it| it.name != new.name)).collect();
    wait_for_loads(tenant, &added)?;
    let new = tenant.clients(EACH)?;
    let new_servers = new.servers_at_once()?;
    ensure_level(&[servers.clone(), new_servers.clone()].concat(), 6, 0.05)?;
    ensure!(old.servers()? == servers, "clients have moved unasked");

    let (clients, servers) =
        (Clients::from_iter(old.into_iter().chain(new)), [servers, new_servers].concat());
    scale(tenant, 8)?;
    let planned = tenant.ask_agents("rebalance echo --dry-run")?[0]["planned"].take();
    assert_eq!(planned, EACH);
    assert_eq!(tenant.ask_agents("rebalance echo --clients-per-second 400")?[0]["moved"], planned);
    let after = wait_until_copied(tenant, &clients, 8)?;
    assert_eq!(servers.iter().zip(&after).filter(|(before, after)| before != after).count(), EACH);

    let fields =
        json!({"announce": {"mode": announce}, "affinity": {"rebalance": {"clientsPerSecond": 400}}});
    tenant.apply(&[tenant.balancer(fields)])?;
    tenant.wait_until_ready("echo")?;
    scale(tenant, 10)?;
    wait_until_copied(tenant, &clients, 10).map(drop)
}

fn scale(tenant: &Tenant, replicas: usize) -> Result<Vec<Pod>> {
    tenant.apply(&[manifests::deployment(replicas)])?;
    let pods = tenant.wait_for_pods(replicas)?;
    tenant.cluster.wait_for_backends(&tenant.namespace, "echo", &pods)?;
    Ok(pods)
}

/// Waits until, in both families, the home of a new client would pick one of these pods by its load.
fn wait_for_loads(tenant: &Tenant, pods: &[Pod]) -> Result<()> {
    let clients = ["192.0.2.1", "[2001:db8::1]"].into_iter();
    clients.flat_map(|address| (1..=8).map(move |port| format!("{address}:{port}"))).try_for_each(|client| {
        wait_for("the loads", || {
            let answer = json!(tenant.ask_agents(&format!("explain echo --client {client}"))?).to_string();
            ensure!(
                pods.iter().any(|pod| answer.contains(&format!("{} has the fewest", pod.name))),
                "{answer}"
            );
            Ok(())
        })
    })
}

fn ensure_level(servers: &[String], pods: usize, tolerance: f64) -> Result<()> {
    let (shares, fair) = (Clients::shares(servers), servers.len() as f64 / pods as f64);
    let is_near = |count: &usize| (*count as f64 - fair).abs() <= fair * tolerance;
    ensure!(shares.len() == pods && shares.values().all(is_near), "the pods have {shares:?}");
    Ok(())
}

/// Waits until each node's table is exactly level, and then asks each client for its pod, once.
fn wait_until_copied(tenant: &Tenant, clients: &Clients, pods: usize) -> Result<Vec<String>> {
    wait_for("every table to be level", || {
        let rows = tenant.ask_agents("associations echo")?;
        tenant.cluster.nodes.iter().try_for_each(|node| {
            let own = rows.iter().filter(|row| row["node"] == node.name());
            ensure_level(&Vec::from_iter(own.map(|row| row["backend"].to_string())), pods, 0.0)
        })
    })?;
    let servers = clients.servers()?;
    ensure_level(&servers, pods, 0.0).map(|()| servers)
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_pod_stops_writing_to_its_moved_clients_even_from_a_node_without_copies() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let ingress = json!({"matchLabels": {"kubernetes.io/hostname": "node1"}});
        with_controlled_pods(
            tenant,
            json!({"algorithm": "RoundRobin", "ingressNodeSelector": ingress}),
            |pods| {
                let clients = tenant.clients(9)?;
                let (before, kept) = (clients.servers()?, &pods[2]);
                for other in &pods[..2] {
                    tenant.ask_agents(&format!("forget echo --backend {}", other.pod.name))?;
                }
                assert_eq!(tenant.ask_agents("rebalance echo")?[0]["moved"], 4);
                let rows = tenant.ask_agents("associations echo")?;
                let has_moved = |address: String| {
                    rows.iter().any(|it| it["client"] == address && it["backend"] != kept.pod.name)
                };
                let moved =
                    Vec::from_iter(clients.iter().filter(|client| has_moved(client.address().to_string())));
                assert_eq!(
                    (moved.len(), before.iter().filter(|name| **name == kept.pod.name).count()),
                    (4, 6)
                );
                wait_for("the pod's node to be told", || check_silenced(tenant, kept, &moved))
            },
        )
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_balancer_that_asks_for_nothing_shows_its_skew_and_moves_nobody() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        tenant.balance_echo(1, json!({}))?;
        let clients = tenant.clients(200)?;
        let servers = clients.servers()?;
        scale(tenant, 4)?;
        let labels = [&format!("\"{}\"", tenant.namespace), "ipv6"];
        wait_for_within(Duration::from_secs(180), "the home to count", || {
            let skews = tenant.cluster.nodes.iter().map(|node| node.metric("ulb_association_skew", &labels));
            let skews = skews.collect::<Result<Vec<_>>>()?;
            ensure!(skews.contains(&4.0), "the nodes report {skews:?}");
            Ok(())
        })?;
        assert_eq!(clients.servers()?, servers);
        Ok(())
    })
}
