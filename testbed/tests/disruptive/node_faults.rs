//! Nodes that are cut off, and return.

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::{Layout, alone, manifests};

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
