//! Which pod a client gets, and that it keeps it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::Clients;
use ulb_testbed::cluster::shared;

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
