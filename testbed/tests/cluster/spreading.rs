//! Which pod a client gets, and that it keeps it.

use std::collections::BTreeSet;

use anyhow::Result;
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
