//! Traffic through real routers, which hash flows over the nodes that announce a VIP.

mod agents;
mod announcing;
mod level;
mod membership;
mod power;
mod route_mode;
mod routers;
mod status;
mod uplinks;

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Edge, ExpectedHomes, Fleet, Layout, Pod, Tenant, alone, manifests};
use ulb_testbed::router::Daemon;
use ulb_testbed::{Host, Process, wait_for};

use crate::failover::round_robin;

const ALL: [usize; 3] = [0, 1, 2];
/// The node that joins, leaves and fails.
const LAST: usize = 2;
const OTHERS: [usize; 2] = [0, 1];
/// A [`Fleet`] of this size has sending clients on every path, short of a chance of one in a million.
const FLEET: usize = 20;

/// Runs a test whose tenant's client is behind these routers.
fn behind(daemons: &[Daemon], test: impl FnOnce(&mut Tenant, &mut Edge) -> Result<()>) -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let mut edge = Edge::attach(&tenant.cluster, daemons)?;
        tenant.client = edge.client_host("client")?;
        test(tenant, &mut edge)?;
        edge.detach(&tenant.cluster)
    })
}

/// A peer's fields with which no timer ends before a test's deadline, so that none can stand in for a withdrawal.
fn without_bfd() -> Value {
    json!({"holdTime": "3m", "restartTime": "10m"})
}

/// A busy machine would trip BFD at its usual 100 ms.
fn with_bfd() -> Value {
    let mut fields = without_bfd();
    fields["bfd"] = json!({"interval": "1s"});
    fields
}

fn announced_by(mode: &str) -> Value {
    round_robin(json!({"announce": {"mode": mode}}))
}

/// Pods on all nodes but the [`LAST`], which can therefore go without taking any client's pod with it.
fn start_pods(tenant: &Tenant) -> Result<Vec<Pod>> {
    let pods =
        [("a", "node1"), ("b", "node1"), ("c", "node2")].map(|(name, node)| manifests::pod(name, node));
    tenant.apply(&[&pods[..], &[manifests::service("echo")]].concat())?;
    tenant.wait_for_pods(pods.len())
}

/// Applies the balancer `echo`, and returns once these nodes, the first ones, take its packets.
fn serve(tenant: &Tenant, edge: &Edge, fields: Value, pods: &[Pod], nodes: &[usize]) -> Result<()> {
    tenant.apply(&[tenant.balancer(fields)])?;
    tenant.wait_until_ready("echo")?;
    tenant.cluster.wait_for_backends(&tenant.namespace, "echo", pods)?;
    wait_until_settled(tenant, edge, nodes)
}

fn wait_until_settled(tenant: &Tenant, edge: &Edge, nodes: &[usize]) -> Result<()> {
    edge.wait_for_nodes(&tenant.vips, nodes)?;
    tenant.cluster.wait_until_in_step(nodes.len())?;
    tenant.cluster.wait_for_homes(&tenant.vips, ExpectedHomes::Selected(nodes.len()))
}

/// Clients of [`start_pods`], through all nodes and one peer with these fields.
fn start_fleet(tenant: &Tenant, edge: &Edge, peer: Value) -> Result<Fleet> {
    let has_bfd = peer["bfd"].is_object();
    tenant.apply(&[Edge::peer(peer)])?;
    serve(tenant, edge, announced_by("Bgp"), &start_pods(tenant)?, &ALL)?;
    if has_bfd {
        edge.wait_for_bfd(&ALL)?;
    }
    Fleet::start(tenant, FLEET)
}

/// Records each change to a router's kernel routes, however brief.
struct RouteChanges(Process);

impl RouteChanges {
    fn watch(router: &Host) -> Result<Self> {
        let watcher = Self(router.spawn(Command::new("ip").args(["-oneline", "monitor", "route"]))?);
        wait_for("the monitor to listen", || {
            router.sh("ip route add blackhole 192.0.2.1; ip route delete 192.0.2.1")?;
            ensure!(watcher.0.log().contains("192.0.2.1"), "it has heard nothing");
            Ok(())
        })?;
        Ok(watcher)
    }

    /// Fails if a VIP's route has lacked a node.
    fn ensure_all_nodes_stayed(self, tenant: &Tenant) -> Result<()> {
        let log = self.0.log();
        let is_about_a_vip = |line: &&str| tenant.vips.iter().any(|vip| line.contains(&format!("{vip} ")));
        let is_whole = |line: &str| !line.starts_with("Deleted") && line.matches("via").count() == ALL.len();
        ensure!(log.lines().filter(is_about_a_vip).all(is_whole), "the routes changed:\n{log}");
        Ok(())
    }
}

/// Runs `send`, and checks that every router forwarded at least `least` packets of each family to each node.
fn ensure_every_path_takes(
    tenant: &Tenant,
    edge: &Edge,
    least: usize,
    send: impl FnOnce() -> Result<()>,
) -> Result<()> {
    for (index, router) in edge.hosts.iter().enumerate() {
        let mut rules = String::new();
        for (family, keyword) in ["ip", "ip6"].into_iter().enumerate() {
            for node in ALL {
                let (vip, hop) = (tenant.vips[family], edge.link(index, node)[family]);
                rules += &format!("{keyword} daddr {vip} rt {keyword} nexthop {hop} counter; ");
            }
        }
        router.sh(&format!(
            "nft 'table inet paths {{ chain out {{ type filter hook forward priority 0; {rules} }}; }}'"
        ))?;
    }
    send()?;
    for router in &edge.hosts {
        let rules = router.sh("nft list table inet paths; nft delete table inet paths")?;
        let counts = rules.split("packets ").skip(1).filter_map(|rest| rest.split(' ').next()?.parse().ok());
        let busy = counts.filter(|count: &usize| *count >= least).count();
        ensure!(busy == 2 * ALL.len(), "on {}, a path took under {least} packets: {rules}", router.name());
    }
    Ok(())
}
