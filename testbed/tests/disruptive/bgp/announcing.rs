//! What is announced, and when.

use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Edge, Fleet, PORT, Tenant, gateway_api, manifests};
use ulb_testbed::router::Daemon;
use ulb_testbed::{ANSWER_TIMEOUT, wait_for, wait_until};

use super::agents::keeping_all_routes;
use super::{
    ALL, FLEET, announced_by, behind, ensure_every_path_takes, serve, start_pods, wait_until_settled,
    without_bfd,
};
use crate::pods::speaking_first::{after_long_silence, expect, to_the_client};
use crate::pods::with_controlled_pods;

#[test]
fn a_service_from_a_bgp_pool_answers_on_udp_and_tcp_through_every_node() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        let port =
            |protocol: &str| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT});
        tenant.apply(&[
            Edge::peer(without_bfd()),
            manifests::deployment(1),
            tenant.pool(&tenant.vips, json!({"announce": {"mode": "Bgp"}})),
            manifests::load_balancer("echo", json!({"ports": [port("UDP"), port("TCP")]})),
        ])?;
        let pods = tenant.wait_for_pods(1)?;
        tenant.wait_until_ready("service/echo")?;
        tenant.cluster.wait_for_backends(&tenant.namespace, "service/echo", &pods)?;
        wait_until_settled(tenant, edge, &ALL)?;
        ensure_every_path_takes(tenant, edge, 1, || tenant.clients(2 * FLEET)?.servers().map(drop))?;

        let listen = || Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT))?);
        let _listener = tenant.cluster.node_of(&pods[0])?.enter_pod(&pods[0], listen)?;
        // Until kube-proxy has its rules on a node, a connection through that node fails.
        let connect = |to| tenant.client.enter(|| Ok(TcpStream::connect_timeout(&to, ANSWER_TIMEOUT)?));
        wait_for_kube_proxy(tenant)?;
        ensure_every_path_takes(tenant, edge, 1, || {
            tenant.frontends().repeat(2 * FLEET).into_iter().try_for_each(|to| connect(to).map(drop))
        })
    })
}

fn wait_for_kube_proxy(tenant: &Tenant) -> Result<()> {
    for node in &tenant.cluster.nodes {
        for (table, vip) in ["ip", "ip6"].into_iter().zip(tenant.vips) {
            wait_for("kube-proxy's rule for the VIP", || {
                let rules = node.sh(&format!("nft list map {table} kube-proxy service-ips"))?;
                ensure!(rules.contains(&format!("{vip} . tcp")), "it has {rules}");
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_gateway_from_a_bgp_pool_answers_through_every_node() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        tenant.discard_cluster();
        tenant.cluster.define(&gateway_api::definitions()?)?;
        let pods = start_pods(tenant)?;
        tenant.apply(&[
            Edge::peer(without_bfd()),
            tenant.pool(&tenant.vips, json!({"announce": {"mode": "Bgp"}})),
            gateway_api::class(),
            gateway_api::gateway("edge", json!([gateway_api::listener("echo", PORT)])),
            gateway_api::route("echo", json!([{"name": "edge"}]), json!([{"name": "echo"}])),
        ])?;
        tenant.cluster.wait_for_backends(&tenant.namespace, "udproute/echo", &pods)?;
        wait_until_settled(tenant, edge, &ALL)?;
        tenant.wait_for_route("udproute/echo", "Ready", "True")?;
        ensure_every_path_takes(tenant, edge, 1, || tenant.clients(2 * FLEET)?.servers().map(drop))
    })
}

#[test]
fn a_change_from_layer_2_to_bgp_moves_no_client() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        let pods = start_pods(tenant)?;
        tenant.apply(&[Edge::peer(without_bfd()), tenant.balancer(announced_by("Layer2"))])?;
        tenant.wait_until_serving("echo", &pods)?;
        tenant.cluster.wait_until_in_step(ALL.len())?;
        edge.hosts[0].find_vips_on_link()?;
        let fleet = Fleet::start(tenant, FLEET)?;
        ensure!(edge.routers[0].routes()?.is_empty(), "a Layer2 balancer has routes");

        serve(tenant, edge, announced_by("Bgp"), &pods, &ALL)?;
        fleet.check_undisturbed("the change").map(drop)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn routes_go_with_the_last_backend_unless_clients_are_held_and_return_with_the_next() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        let scale = |replicas| {
            let mut set = manifests::deployment(replicas);
            set["kind"] = json!("StatefulSet");
            tenant.apply(&[set])?;
            tenant.wait_for_pods(replicas)
        };
        tenant.apply(&[Edge::peer(without_bfd()), manifests::service("echo")])?;
        serve(tenant, edge, announced_by("Bgp"), &scale(1)?, &ALL)?;
        let (clients, sessions) = (tenant.clients(FLEET)?, edge.connections(0)?);
        clients.servers()?;

        scale(0)?;
        edge.wait_for_nodes(&tenant.vips, &[])?;
        let mut holding = announced_by("Bgp");
        holding["affinity"] = json!({"holdFor": "1h"});
        serve(tenant, edge, holding, &scale(1)?, &ALL)?;
        clients.servers()?;

        keeping_all_routes(tenant, edge, || {
            scale(0)?;
            for node in &tenant.cluster.nodes {
                wait_until("the pod to be absent", || {
                    Ok(node.backends_in_state(&tenant.namespace, "absent")? == 2)
                })?;
            }
            ensure!(clients[0].try_ask(Duration::from_secs(2))?.is_none(), "a pod that is gone has answered");
            tenant.wait_until_serving("echo", &scale(1)?)
        })?;
        clients.servers()?;
        assert_eq!(edge.connections(0)?, sessions);
        Ok(())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_pod_that_speaks_first_or_after_long_silence_is_heard_from_the_vip_and_found_by_any_node() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        tenant.apply(&[Edge::peer(without_bfd())])?;
        with_controlled_pods(tenant, announced_by("Bgp"), |pods| {
            wait_until_settled(tenant, edge, &ALL)?;
            after_long_silence(tenant, pods, tenant.frontends())?;

            tenant.apply(&[tenant.balancer(to_the_client(tenant, "Bgp"))])?;
            tenant.wait_for_homes("echo")?;
            pods.iter().try_for_each(|controlled| {
                let name = &controlled.pod.name;
                let greet = || {
                    tenant.clients(2 * FLEET)?.iter().try_for_each(|client| {
                        controlled.socket()?.send_to(b"hello", client.address())?;
                        expect(client, "hello")?;
                        ensure!(client.server()? == *name, "an answer went to another pod");
                        Ok(())
                    })
                };
                ensure_every_path_takes(tenant, edge, 1, greet).with_context(|| format!("from {name}"))
            })
        })
    })
}
