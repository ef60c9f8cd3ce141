//! Which pod a client gets, and that it keeps it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{manifests, shared};
use ulb_testbed::{Clients, wait_for};

#[test]
fn a_thousand_clients_spread_evenly_over_both_nodes_and_stay_through_either() -> Result<()> {
    shared(|tenant| {
        let pods = tenant.balance_echo(4, json!({}))?;
        assert_eq!(pods.iter().map(|pod| &pod.node).collect::<BTreeSet<_>>().len(), 2);

        for frontend in tenant.frontends() {
            tenant.client.route_through(&tenant.cluster.nodes[0])?;
            let clients = Clients::connect(&tenant.client, frontend, 1000)?;
            let servers = clients.servers()?;
            let shares = Clients::shares(&servers);
            // A fair share is 250, and this is five and a half standard deviations to each side.
            assert!(shares.values().all(|share| (175..=325).contains(share)), "{frontend}: {shares:?}");
            assert_eq!(shares.len(), pods.len());

            for node in &tenant.cluster.nodes {
                tenant.client.route_through(node)?;
                assert!(clients.servers()? == servers, "{frontend}: clients moved on {}", node.name());
            }
        }
        Ok(())
    })
}

#[test]
fn round_robin_gives_each_pod_the_same_number_of_clients() -> Result<()> {
    shared(|tenant| {
        tenant.balance_echo(3, json!({"algorithm": "RoundRobin"}))?;
        for frontend in tenant.frontends() {
            let clients = Clients::connect(&tenant.client, frontend, 60)?;
            let servers = clients.servers()?;
            assert_eq!(Clients::shares(&servers).into_values().collect::<Vec<_>>(), [20; 3], "{frontend}");
            // Out of step with the turns, so that only an association can give the same answers.
            clients[0].ask()?;
            assert_eq!(clients.servers()?, servers);
        }
        Ok(())
    })
}

#[test]
fn rebalance_gives_a_new_pod_its_share_of_the_clients_on_every_node() -> Result<()> {
    shared(|tenant| {
        let limits = json!({"perClient": {"packetsPerSecond": 100_000}});
        tenant.balance_echo(1, json!({"algorithm": "LeastAssociations", "limits": limits}))?;
        let clients = tenant.clients(20)?;
        clients.servers()?;
        tenant.apply(&[manifests::deployment(2)])?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(2)?)?;
        assert_eq!(tenant.ask_agents("rebalance echo")?[0]["moved"], 20);
        wait_for("both nodes to have the moves", || {
            let rows = tenant.ask_agents("associations echo")?;
            let places = Vec::from_iter(rows.iter().map(|row| format!("{} {}", row["node"], row["backend"])));
            ensure!(Clients::shares(&places).into_values().eq([20; 4]), "{:?}", Clients::shares(&places));
            Ok(())
        })?;
        assert_eq!(Vec::from_iter(Clients::shares(&clients.servers()?).into_values()), [20; 2]);
        Ok(())
    })
}

#[test]
fn affinity_by_address_sends_all_of_a_hosts_ports_to_one_pod() -> Result<()> {
    shared(|tenant| {
        tenant.balance_echo(2, json!({"algorithm": "RoundRobin", "affinity": {"by": "Address"}}))?;
        let mut used = BTreeSet::new();
        for _ in 0..2 {
            let host = tenant.cluster.outside_host("device")?;
            host.route_through(&tenant.cluster.nodes[0])?;
            for frontend in tenant.frontends() {
                let servers = BTreeSet::from_iter(Clients::connect(&host, frontend, 20)?.servers()?);
                assert_eq!(servers.len(), 1, "one host's ports reached {servers:?} through {frontend}");
                used.extend(servers.into_iter().map(|server| (frontend, server)));
            }
        }
        ensure!(used.len() == 4, "only these are used: {used:?}");
        Ok(())
    })
}
