//! What is gone leaves nothing behind.

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, alone, manifests};
use ulb_testbed::{Clients, wait_for};

/// The maps that hold nothing but what belongs to a balancer.
const MAPS: [&str; 12] = [
    "FRONTENDS",
    "FRONTEND_INDEX",
    "POOLS",
    "PICKS",
    "BACKENDS",
    "SENDERS",
    "TARGETS",
    "HOMES",
    "VIPS",
    "ASSOCIATIONS_V4",
    "ASSOCIATIONS_V6",
    "REPLY_RECORDS",
];

#[test]
fn a_deleted_balancer_stops_forwarding_and_leaves_nothing_in_the_maps() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        tenant.balance_echo(3, json!({"sourceRanges": ["10.0.0.0/8", "fd00::/8"]}))?;
        let clients = tenant.clients(20)?;
        clients.servers()?;
        let first = &tenant.cluster.nodes[0];
        for map in MAPS {
            wait_for(&format!("{map} to be in use"), || {
                ensure!(first.map_entries(map)? > 0, "it is empty");
                Ok(())
            })?;
        }
        // The cluster's own ranges stay.
        let other_ranges = first.map_entries("RANGES")? - 2;

        tenant.kubectl("delete udpbalancer echo --timeout 90s")?;
        for node in &tenant.cluster.nodes {
            for map in MAPS {
                wait_for(&format!("{map} on {} to be empty", node.name()), || {
                    let entries = node.map_entries(map)?;
                    ensure!(entries == 0, "it has {entries} entries");
                    Ok(())
                })?;
            }
        }
        assert_eq!(first.map_entries("RANGES")?, other_ranges);
        assert_eq!(clients.answered()?, 0);
        Ok(())
    })
}

#[test]
fn a_pod_that_reuses_an_address_does_not_inherit_its_clients() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        tenant.apply(&[
            manifests::pod("keeper", "node3"),
            manifests::pod("local", "node1"),
            manifests::pod("remote", "node2"),
            manifests::service("echo"),
            tenant.balancer(json!({"algorithm": "RoundRobin"})),
        ])?;
        let pods = tenant.wait_for_pods(3)?;
        tenant.wait_until_serving("echo", &pods)?;
        let clients = tenant.clients(27)?;
        let before = clients.servers()?;

        tenant.kubectl("delete pod local remote --timeout 90s")?;
        // The heirs would look the same to a later wait.
        tenant.cluster.wait_for_backends(&tenant.namespace, "echo", &pods[..1])?;
        for old in &pods[1..] {
            tenant.cluster.node_of(old)?.reuse_addresses_of(old)?;
            // Even the name is the same: only the UID tells them apart.
            tenant.apply(&[manifests::pod(&old.name, &old.node)])?;
        }
        let heirs = tenant.wait_for_pods(3)?;
        assert!(heirs.iter().zip(&pods).all(|(heir, old)| heir.addresses == old.addresses), "{heirs:?}");
        tenant.wait_until_serving("echo", &heirs)?;

        // One old pod's clients at a time, so that round robin must part them.
        for old in ["keeper", "local", "remote"] {
            let own = clients.iter().zip(&before).filter(|(_, server)| *server == old);
            let now = own.map(|(client, _)| Ok(client.ask()?.server)).collect::<Result<Vec<_>>>()?;
            let expected = match old {
                "keeper" => vec![("keeper", 18)],
                _ => vec![("keeper", 6), ("local", 6), ("remote", 6)],
            };
            assert_eq!(Vec::from_iter(Clients::shares(&now)), expected, "the clients of {old}");
        }
        Ok(())
    })
}
