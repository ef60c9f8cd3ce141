//! Nodes that are cut off or lose their hooks, and return.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, Node, alone, manifests};
use ulb_testbed::wait_for;

#[test]
#[ignore = "slow: make test-slow"]
fn hand_offs_resume_after_a_partition_and_to_a_node_that_returns_empty() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        tenant.apply(&[
            manifests::pod("far", "node3"),
            manifests::service("echo"),
            // With no association to ask a home for, no packet takes a way round the partition.
            tenant.balancer(json!({"affinity": {"by": "None"}})),
        ])?;
        tenant.wait_until_picked(&tenant.wait_for_pods(1)?)?;
        let clients = tenant.clients(2)?;
        clients.servers()?;

        let nodes = &tenant.cluster.nodes;
        let partition = tenant.cluster.partition(&[&nodes[0].port], &[&nodes[2].port])?;
        assert_eq!(clients.answered()?, 0);
        drop(partition);
        assert_eq!(clients.servers()?, ["far"; 4]);

        tenant.cluster_mut()?.cut_power(2)?;
        assert_eq!(clients.answered()?, 0);
        tenant.cluster_mut()?.restore_power(2)?;
        assert_eq!(clients.servers()?, ["far"; 4]);
        Ok(())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn clients_keep_their_pods_when_uplinks_flap_and_when_every_hook_is_removed() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let nodes = &tenant.cluster.nodes;
        tenant.balance_echo(nodes.len(), json!({"algorithm": "RoundRobin"}))?;
        let clients = tenant.clients(6)?;
        // Backwards, so that round robin would not give the same pods again.
        clients.iter().rev().try_for_each(|client| client.ask().map(drop))?;
        let servers = clients.servers()?;
        for (event, befall) in [("a flap", flap as fn(&Node) -> _), ("the removal", remove_hooks)] {
            nodes.iter().try_for_each(befall)?;
            tenant.cluster.wait_until_in_step(nodes.len())?;
            for node in nodes {
                tenant.client.route_through(node)?;
                let now = clients.servers().with_context(|| format!("after {event}, by {}", node.name()))?;
                assert_eq!(now, servers, "after {event}, by {}", node.name());
            }
        }
        Ok(())
    })
}

fn flap(node: &Node) -> Result<()> {
    ["down", "up"].repeat(3).into_iter().try_for_each(|state| node.port.set(state))
}

/// Those of the uplink, of the pods and of the hand-off device.
fn remove_hooks(node: &Node) -> Result<()> {
    let pins = "$(find /sys/fs/bpf/ulb/links -type f | sort)";
    let links = || node.sh(&format!("for pin in {pins}; do bpftool link show pinned $pin | head -n 1; done"));
    let before = links()?;
    node.sh(&format!("for pin in {pins}; do bpftool link detach pinned $pin; done"))?;
    wait_for("the hooks to be put back", || {
        let now = links()?;
        let id = |link: &str| link.split(':').next().map(str::to_owned);
        let is_new = |link| before.lines().all(|old| id(old) != id(link));
        ensure!(now.lines().filter(|link| is_new(link)).count() == before.lines().count(), "{before}{now}");
        Ok(())
    })
}
