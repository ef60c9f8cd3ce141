//! The recipes with learned ids as they are, each on three pods on different nodes.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ulb_testbed::cluster::{Layout, Pod, Tenant, alone};
use ulb_testbed::recipes;
use ulb_testbed::recipes::learned::wireguard::Keys;
use ulb_testbed::recipes::learned::{Protocol, Session};
use ulb_testbed::{wait_for, wait_for_within};

use super::{NODES, round_robin};

/// WireGuard renews its keys after two minutes.
const REKEY_DEADLINE: Duration = Duration::from_secs(240);

#[test]
#[ignore = "slow: make test-slow"]
fn sessions_move_by_any_node_and_after_a_rekey_new_agents_and_a_failover() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (tenant, cluster, keys) = (&*tenant, &*tenant.cluster, Keys::generate(&tenant.client)?);
        let protocols = [Protocol::WireGuard(&keys), Protocol::Dtls, Protocol::Quic];
        tenant.apply(&[keys.secret()])?;
        let deployed = protocols.iter().map(|it| deploy(tenant, it.name())).collect::<Result<Vec<_>>>()?;
        cluster.make_announcer(&tenant.namespace, 0)?;
        cluster.wait_until_in_step(NODES)?;
        tenant.client.route_through(&cluster.nodes[0])?;
        let (mut sessions, second) = (Vec::new(), second_addresses(tenant)?);
        for (protocol, (vips, pods)) in protocols.iter().zip(&deployed) {
            tenant.wait_until_serving(protocol.name(), pods)?;
            for (source, vip) in tenant.client.addresses.into_iter().zip(*vips) {
                let connect = |_| protocol.connect(&tenant.client, source, vip);
                let new = (0..NODES).map(connect).collect::<Result<Vec<_>>>()?;
                ensure!(
                    BTreeSet::from_iter(new.iter().map(|it| &it.server)).len() == NODES,
                    "a pod has no session"
                );
                sessions.extend(new);
            }
        }
        let first_ids = wait_for_copies(tenant, "wireguard")?;
        (0..NODES).try_for_each(|node| move_through(tenant, node, &mut sessions, second))?;

        cluster.roll_agents()?;
        cluster.wait_until_in_step(NODES)?;
        cluster.make_announcer(&tenant.namespace, 0)?;
        protocols.iter().try_for_each(|protocol| tenant.wait_for_homes(protocol.name()))?;
        move_through(tenant, 0, &mut sessions, second).context("with new agents")?;

        wait_for_within(REKEY_DEADLINE, "each tunnel to renew its keys", || {
            let new = ids_on(tenant, "wireguard", 0)?.difference(&first_ids).count();
            ensure!(new >= first_ids.len(), "{new} have");
            Ok(())
        })?;
        move_through(tenant, 1, &mut sessions, second).context("after a rekey")?;

        protocols.iter().try_for_each(|protocol| wait_for_copies(tenant, protocol.name()).map(drop))?;
        cluster.cordon(|node| node == 2)?;
        cluster.nodes[0].port.set("down")?;
        let is_cut_off = |server: &str| {
            deployed
                .iter()
                .flat_map(|(_, pods)| pods)
                .any(|it| it.name == server && it.node == cluster.nodes[0].name())
        };
        sessions.retain(|session| !is_cut_off(&session.server));
        wait_for("the second node to announce all", || {
            let label = format!("namespace={:?}", tenant.namespace);
            ensure!(cluster.nodes[1].metric("ulb_announcing", &[&label])? == 3.0, "it does not");
            Ok(())
        })?;
        tenant.client.route_through(&cluster.nodes[1])?;
        sessions.iter_mut().try_for_each(Session::change_port).context("after a failover")?;
        cluster.nodes[0].port.set("up")?;
        cluster.cordon(|_| false)?;
        cluster.wait_until_in_step(NODES)
    })
}

/// Returns the example's VIPs and pods.
fn deploy(tenant: &Tenant, name: &str) -> Result<([IpAddr; 2], Vec<Pod>)> {
    let mut balancer = recipes::deploy(tenant, &format!("{name}.yaml"))?.swap_remove(0);
    let vips = serde_json::from_value(balancer["spec"]["addresses"].clone())?;
    balancer["spec"] = round_robin(balancer["spec"].take());
    tenant.apply(&[balancer])?;
    let pods = tenant.cluster.wait_for_pods(&tenant.namespace, &format!("app={name}"), NODES)?;
    ensure!(BTreeSet::from_iter(pods.iter().map(|pod| &pod.node)).len() == NODES, "{pods:?}");
    Ok((vips, pods))
}

/// Gives the client's host another address of each family, which it takes from a new host.
fn second_addresses(tenant: &Tenant) -> Result<[IpAddr; 2]> {
    let donor = tenant.cluster.outside_host("donor")?;
    donor.interface("eth0").set("down")?;
    let addresses = donor.addresses.map(|address| address.to_string());
    tenant.client.interface("eth0").add_addresses(&addresses.each_ref().map(String::as_str))?;
    Ok(donor.addresses)
}

/// Each session moves to the `second` address and back, so round robin could not keep it with its pod.
fn move_through(tenant: &Tenant, node: usize, sessions: &mut [Session], second: [IpAddr; 2]) -> Result<()> {
    tenant.client.route_through(&tenant.cluster.nodes[node])?;
    let moved = sessions.iter_mut().try_for_each(|session| {
        let first = session.address()?.ip();
        [second[usize::from(first.is_ipv6())], first].into_iter().try_for_each(|it| session.move_to(it))
    });
    moved
        .and_then(|()| wait_for_copies(tenant, "wireguard"))
        .map(drop)
        .with_context(|| format!("through node{}", node + 1))
}

fn ids_on(tenant: &Tenant, balancer: &str, node: usize) -> Result<BTreeSet<String>> {
    let rows = tenant
        .ask_agents(&format!("associations {balancer} --node {}", tenant.cluster.nodes[node].name()))?;
    let ids = rows.iter().filter_map(|row| row["learnedIds"].as_array()).flatten();
    Ok(ids.map(|held: &Value| held["id"].to_string()).collect())
}

/// Returns the ids, once every node has all.
fn wait_for_copies(tenant: &Tenant, balancer: &str) -> Result<BTreeSet<String>> {
    wait_for("every node to have the ids", || {
        let mut all = (0..NODES).map(|node| ids_on(tenant, balancer, node)).collect::<Result<Vec<_>>>()?;
        ensure!(all.iter().all(|ids| *ids == all[0] && ids.len() >= 2 * NODES), "they have {all:?}");
        Ok(all.swap_remove(0))
    })
}
