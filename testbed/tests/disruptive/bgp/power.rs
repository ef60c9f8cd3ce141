//! A node that loses its power, and returns empty.

use anyhow::Result;
use serde_json::{Value, json};
use ulb_testbed::cluster::{Edge, Fleet, ULB_NAMESPACE, manifests};
use ulb_testbed::router::Daemon;

use super::{
    ALL, FLEET, LAST, OTHERS, announced_by, behind, serve, start_pods, wait_until_settled, with_bfd,
    without_bfd,
};

#[test]
fn bfd_drops_a_node_without_power_and_only_its_own_pods_clients_move() -> Result<()> {
    lose_power(with_bfd())
}

#[test]
#[ignore = "slow: make test-slow"]
fn without_bfd_the_hold_time_drops_a_node_without_power_in_spite_of_graceful_restart() -> Result<()> {
    let mut peer = without_bfd();
    peer["holdTime"] = json!("9s");
    lose_power(peer)
}

fn lose_power(peer: Value) -> Result<()> {
    behind(&[Daemon::Frr, Daemon::Bird], |tenant, edge| {
        let has_bfd = peer["bfd"].is_object();
        if !has_bfd {
            edge.allow_graceful_restart()?;
        }
        start_pods(tenant)?;
        tenant.apply(&[Edge::peer(peer), manifests::pod("doomed", tenant.cluster.nodes[LAST].name())])?;
        serve(tenant, edge, announced_by("Bgp"), &tenant.wait_for_pods(4)?, &ALL)?;
        if has_bfd {
            edge.wait_for_bfd(&ALL)?;
        }
        let fleet = Fleet::start(tenant, FLEET)?.check_undisturbed("the start")?;

        tenant.cluster_mut()?.cut_power(LAST)?;
        edge.wait_for_nodes(&tenant.vips, &OTHERS)?;
        // Kubernetes would take most of a minute to give the pod up.
        tenant.kubectl("delete pod doomed --force")?;
        let pods = tenant.wait_for_pods(3)?;
        for node in OTHERS {
            tenant.cluster.nodes[node].wait_for_backends(&tenant.namespace, "echo", &pods)?;
        }
        let (fleet, _) = fleet.check("a loss of power", &["doomed".to_owned()])?;

        edge.restore_power(tenant.cluster_mut()?, LAST)?;
        wait_until_settled(tenant, edge, &ALL)?;
        fleet.check_undisturbed("a node's return")?;
        tenant.cluster.wait_for_running_pods(ULB_NAMESPACE).map(drop)
    })
}
