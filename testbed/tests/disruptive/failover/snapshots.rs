//! All nodes lose their power at once, and have `agent.stateDir`.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Fleet, Layout, Node, Tenant, ULB_NAMESPACE, alone, manifests};
use ulb_testbed::{wait_for, wait_until};
use ulb_verbs::snapshot::SnapshotFile;

use super::round_robin;

const WITH_SNAPSHOTS: Layout = Layout { values: &["agent.stateDir=/var/lib/saved"], ..Layout::TWO_NODES };
const SNAPSHOT: &str = "/var/lib/saved/associations";
/// Of each kind and family.
const CLIENTS: usize = 10;

#[test]
#[ignore = "slow: make test-slow"]
fn clients_wait_for_their_own_pods_which_return_one_by_one() -> Result<()> {
    alone(&WITH_SNAPSHOTS, |tenant| {
        tenant.discard_cluster();
        let pods =
            [("a", "node1"), ("b", "node2"), ("c", "node2")].map(|(name, node)| manifests::pod(name, node));
        tenant.apply(
            &[&pods[..], &[manifests::service("echo"), tenant.balancer(round_robin(json!({})))]].concat(),
        )?;
        let before = tenant.wait_for_pods(pods.len())?;
        tenant.wait_until_serving("echo", &before)?;
        tenant.client.find_vips_on_link()?;
        let fleet = Fleet::start(tenant, CLIENTS)?;
        let disks = cut_all_power(tenant)?;
        boot(tenant, 0, &disks[0])?;
        wait_until("the other node's pods to be awaited, and this one's to serve", || {
            let in_state = |state| tenant.cluster.nodes[0].backends_in_state(&tenant.namespace, state).ok();
            Ok((in_state("absent"), in_state("ready")) == (Some(4), Some(2)))
        })?;
        boot(tenant, 1, &disks[1])?;
        wait_until_all_nodes_have(tenant, "ready", 6)?;
        let after = tenant.wait_for_pods(pods.len())?;
        ensure!(
            after.iter().zip(&before).all(|(new, old)| new.uid == old.uid && new.addresses != old.addresses),
            "{after:?}"
        );
        tenant.wait_until_serving("echo", &after)?;
        fleet.check_unmoved("a power cut").map(drop)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn under_hold_for_clients_follow_their_server_id_to_a_new_pod() -> Result<()> {
    alone(&WITH_SNAPSHOTS, |tenant| {
        tenant.discard_cluster();
        let pods = |nodes: [&str; 3]| {
            Vec::from_iter(["a", "b", "c"].into_iter().zip(nodes).zip(0..).map(|((name, node), id)| {
                let mut pod = manifests::pod(name, node);
                pod["metadata"]["annotations"] = json!({"ulb.dev/server-id": id.to_string()});
                pod
            }))
        };
        tenant.apply(&pods(["node1", "node2", "node2"]))?;
        let balancer = tenant.balancer(round_robin(json!({"affinity": {"holdFor": "1h"}})));
        tenant.apply(&[manifests::service("echo"), balancer])?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(3)?)?;
        tenant.client.find_vips_on_link()?;
        let fleet = Fleet::start(tenant, CLIENTS)?;

        let disks = cut_all_power(tenant)?;
        tenant.kubectl("delete pods a b c --force --grace-period 0")?;
        disks.iter().enumerate().try_for_each(|(index, disk)| boot(tenant, index, disk))?;
        wait_until_all_nodes_have(tenant, "absent", 6)?;
        tenant.apply(&pods(["node2", "node1", "node1"]))?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(3)?)?;
        fleet.check_unmoved("a power cut").map(drop)
    })
}

/// Returns each node's snapshot.
fn cut_all_power(tenant: &mut Tenant) -> Result<Vec<Vec<u8>>> {
    let disks = tenant.cluster.nodes.iter().map(wait_until_saved).collect::<Result<Vec<_>>>()?;
    (0..disks.len()).try_for_each(|node| tenant.cluster_mut()?.cut_power(node))?;
    Ok(disks)
}

fn wait_until_all_nodes_have(tenant: &Tenant, state: &str, backends: usize) -> Result<()> {
    tenant.cluster.wait_for_running_pods(ULB_NAMESPACE)?;
    wait_until(&format!("{backends} {state} backends on each node"), || {
        let mut nodes = tenant.cluster.nodes.iter();
        Ok(nodes.all(|node| node.backends_in_state(&tenant.namespace, state).ok() == Some(backends)))
    })
}

fn wait_until_saved(node: &Node) -> Result<Vec<u8>> {
    wait_for("the node's snapshot", || {
        let bytes = fs::read(node.path(SNAPSHOT))?;
        let count = SnapshotFile::parse(bytes.clone())?.entries(None, None)?.count();
        ensure!(count == 4 * CLIENTS, "it has {count} clients");
        Ok(bytes)
    })
}

/// A lab's node has no disk, so it gets its snapshot back while kubelet starts.
fn boot(tenant: &mut Tenant, index: usize, snapshot: &[u8]) -> Result<()> {
    tenant.cluster_mut()?.restore_power(index)?;
    let node = &tenant.cluster.nodes[index];
    // Its pods get new addresses.
    let leases = node.path("/var/lib/cni/networks/pods");
    fs::create_dir_all(&leases)?;
    fs::write(leases.join("last_reserved_ip.0"), format!("10.244.{}.100", index + 1))?;
    let path = node.path(SNAPSHOT);
    path.parent().map(fs::create_dir).transpose()?;
    Ok(fs::write(path, snapshot)?)
}
