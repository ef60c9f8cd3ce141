//! Nodes that share no segment, and have two uplinks each.

use anyhow::{Result, ensure};
use ulb_testbed::cluster::{Edge, Fleet, Layout, Network, Tenant, alone};
use ulb_testbed::router::Daemon;
use ulb_testbed::{Clients, wait_for};

use super::{ALL, FLEET, announced_by, ensure_every_path_takes, wait_until_settled, with_bfd};

const ROUTED: Layout = Layout { network: Network::Routed, ..Layout::THREE_NODES };

#[test]
#[ignore = "slow: make test-slow"]
fn all_paths_work_between_subnets_and_survive_the_loss_of_an_uplink() -> Result<()> {
    alone(&ROUTED, |tenant| {
        tenant.discard_cluster();
        let edge = Edge::attach(&tenant.cluster, &[Daemon::Frr; 2])?;
        tenant.client = edge.client_host("client")?;
        tenant.apply(&[Edge::peer(with_bfd())])?;
        tenant.balance_echo(ALL.len(), announced_by("Bgp"))?;
        wait_until_settled(tenant, &edge, &ALL)?;
        edge.wait_for_bfd(&ALL)?;
        ensure_every_path_takes(tenant, &edge, 1, || reach_all_pods(tenant))?;

        let mut fleet = Fleet::start(tenant, FLEET)?.check_undisturbed("the start")?;
        // Two nodes are then left with no router in common.
        for (router, node, left) in [(0, 0, [1, 2]), (1, 1, [0, 2])] {
            let spared = edge.connections(1 - router)?;
            edge.hosts[router].interface(tenant.cluster.nodes[node].name()).set("down")?;
            edge.wait_for_nodes_on(router, &tenant.vips, &left)?;
            wait_for("the node to use its other uplink", || {
                let silent = 4 * FLEET - tenant.clients(2 * FLEET)?.answered()?;
                ensure!(silent == 0, "{silent} probes got no answer");
                Ok(())
            })?;
            fleet = fleet.check_unmoved("the loss of an uplink")?;
            reach_all_pods(tenant)?;
            fleet = fleet.check_undisturbed("a while on one uplink")?;
            assert_eq!(edge.connections(1 - router)?, spared);
        }
        Ok(())
    })
}

/// With this many new clients, each pairing of an uplink and a pod is all but sure to occur.
fn reach_all_pods(tenant: &Tenant) -> Result<()> {
    assert_eq!(Clients::shares(&tenant.clients(300)?.servers()?).len(), ALL.len());
    Ok(())
}
