//! Nodes that join and leave in good order.

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Edge, Fleet, Pod, Tenant};
use ulb_testbed::router::Daemon;
use ulb_testbed::{Clients, Signal, wait_for};

use super::{
    ALL, FLEET, LAST, OTHERS, announced_by, behind, ensure_every_path_takes, serve, start_pods,
    wait_until_settled, without_bfd,
};
use crate::failover::associations;

const CROWD: usize = 3000;

#[test]
fn three_thousand_clients_keep_their_pods_as_a_node_joins_takes_its_share_and_is_drained() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        tenant.apply(&[edge.peer_for(0, without_bfd())])?;
        let pods = start_pods(tenant)?;
        serve_without_last(tenant, edge, "Bgp", &pods)?;
        let crowd = tenant.clients(CROWD / 2)?;
        let servers = crowd.servers_in_random_order()?;
        assert_eq!(Clients::shares(&servers).len(), pods.len());
        let check_crowd = || {
            ensure!(crowd.servers_in_random_order()? == servers, "some of the {CROWD} clients have moved");
            Ok(())
        };

        let fleet = join(tenant, edge, "Bgp", Fleet::start(tenant, FLEET)?)?;
        let fleet = drain(tenant, edge, fleet, check_crowd)?;
        drop(fleet);
        // An even share is a sixth.
        ensure_every_path_takes(tenant, edge, CROWD / 8, check_crowd)
    })
}

pub fn serve_without_last(tenant: &Tenant, edge: &Edge, mode: &str, pods: &[Pod]) -> Result<()> {
    let last = tenant.cluster.nodes[LAST].name();
    let others = json!({"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [last]});
    let mut fields = announced_by(mode);
    fields["ingressNodeSelector"] = json!({"matchExpressions": [others]});
    serve(tenant, edge, fields, pods, &OTHERS)
}

pub fn join(tenant: &Tenant, edge: &Edge, mode: &str, fleet: Fleet) -> Result<Fleet> {
    let known = associations(tenant, 0)?;
    ensure!(associations(tenant, LAST)? < known, "the node has nothing to catch up with");
    tenant.apply(&[tenant.balancer(announced_by(mode))])?;
    wait_for("the node's first route", || {
        ensure!(edge.routers[0].installed_next_hops(tenant.vips[0])?.len() == ALL.len(), "it has none");
        Ok(())
    })?;
    let copied = associations(tenant, LAST)?;
    ensure!(copied >= known, "the node announced with {copied} of {known} associations");
    wait_until_settled(tenant, edge, &ALL)?;
    fleet.check_undisturbed("a join")
}

/// Drains the node and takes it off the network. After `meanwhile`, it returns.
pub fn drain(
    tenant: &Tenant,
    edge: &Edge,
    fleet: Fleet,
    meanwhile: impl Fn() -> Result<()>,
) -> Result<Fleet> {
    let cluster = &tenant.cluster;
    cluster.cordon(|node| node == LAST)?;
    edge.wait_for_nodes(&tenant.vips, &OTHERS)?;
    let stopped = cluster.hold_agent_down(LAST, Signal::SIGTERM)?;
    cluster.nodes[LAST].port.set("down")?;
    let fleet = fleet.check_undisturbed("a drain")?;
    meanwhile()?;

    cluster.nodes[LAST].port.set("up")?;
    drop(stopped);
    cluster.cordon(|_| false)?;
    wait_until_settled(tenant, edge, &ALL)?;
    fleet.check_undisturbed("a drained node's return")
}
