//! Tenants can't take each other's traffic, or the cluster's.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::manifests::balancer;
use ulb_testbed::cluster::{PORT, shared};
use ulb_testbed::{Client, EchoServer};

#[test]
fn one_namespace_owns_an_address_until_its_last_balancer_there_goes() -> Result<()> {
    shared(|owner| {
        let pods = owner.balance_echo(1, json!({}))?;
        let on_port = |port: u16| json!({"ports": [{"port": port, "backendPort": PORT}]});
        owner.apply(&[balancer("sibling", &owner.vips, on_port(1001))])?;
        owner.wait_until_ready("sibling")?;

        shared(|other| {
            other.apply(&[balancer("late", &owner.vips, on_port(1002))])?;
            let refusal = other.wait_for_condition("late", "Accepted", "Conflict")?.to_string();
            assert!(refusal.contains(&format!("belongs to namespace {}", owner.namespace)), "{refusal}");
            assert_eq!(owner.clients(1)?.servers()?, [pods[0].name.as_str(); 2]);

            owner.kubectl("delete ulb echo sibling")?;
            other.wait_for_condition("late", "Accepted", "True").map(drop)
        })
    })
}

#[test]
fn an_edit_into_a_conflict_is_refused_and_the_last_spec_keeps_serving() -> Result<()> {
    shared(|tenant| {
        let taken = tenant.more_vips();
        tenant.apply(&[balancer("older", &taken, json!({}))])?;
        let pods = tenant.balance_echo(1, json!({}))?;

        tenant.apply(&[tenant.balancer(json!({"addresses": taken}))])?;
        let refusal = tenant.wait_for_condition("echo", "Ready", "Conflict")?.to_string();
        assert!(refusal.contains("/older") && refusal.contains("Generation 1 keeps running"), "{refusal}");
        assert_eq!(tenant.clients(1)?.servers()?, [pods[0].name.as_str(); 2]);

        tenant.kubectl("delete ulb older")?;
        tenant.wait_until_ready("echo")?;
        assert_eq!(Client::connect(&tenant.client, (taken[0], PORT).into())?.ask()?.server, pods[0].name);
        Ok(())
    })
}

#[test]
fn a_pods_or_a_services_address_is_refused() -> Result<()> {
    shared(|tenant| {
        // None is in use: the whole ranges are refused.
        let addresses = ["10.244.2.254", "fd00:244:0:1::fffe", "10.96.0.10", "fd00:96::a"];
        for address in addresses {
            tenant.apply(&[tenant.balancer(json!({"addresses": [address]}))])?;
            tenant.wait_for_condition("echo", "Accepted", "ReservedAddress")?;
        }
        Ok(())
    })
}

#[test]
fn the_nodes_gateway_is_refused() -> Result<()> {
    shared(|tenant| {
        tenant.apply(&[tenant.balancer(json!({"addresses": ["10.77.0.1"]}))])?;
        let refusal = tenant.wait_for_condition("echo", "Programmed", "Failed")?.to_string();
        assert!(refusal.contains("gateway"), "{refusal}");
        Ok(())
    })
}

#[test]
fn the_overlay_hand_off_and_ephemeral_ports_of_a_node_are_refused() -> Result<()> {
    shared(|tenant| {
        let addresses = tenant.cluster.nodes[0].addresses;
        for port in [4789, 8472, 4799, 40000] {
            tenant.apply(&[balancer("echo", &addresses, json!({"ports": [{"port": port}]}))])?;
            tenant.wait_for_condition("echo", "Accepted", "ReservedPort")?;
        }
        Ok(())
    })
}

#[test]
fn a_nodes_address_is_shared_between_namespaces_port_by_port() -> Result<()> {
    shared(|first| {
        let on_port = |name, port: u16| {
            balancer(name, &first.cluster.nodes[0].addresses, json!({"ports": [{"port": port}]}))
        };
        first.apply(&[on_port("first", 5701)])?;
        first.wait_for_condition("first", "Accepted", "True")?;
        shared(|second| {
            second.apply(&[on_port("free", 5702), on_port("taken", 5701)])?;
            second.wait_for_condition("free", "Accepted", "True")?;
            second.wait_for_condition("taken", "Accepted", "Conflict").map(drop)
        })
    })
}

#[test]
fn answers_to_a_node_and_to_its_masqueraded_pods_pass_a_balanced_port() -> Result<()> {
    const OF_NODE: u16 = 5703;
    const OF_POD: u16 = 5704;
    shared(|tenant| {
        let pod = &tenant.balance_echo(1, json!({}))?[0];
        let node = tenant.cluster.node_of(pod)?;
        let ports = [OF_NODE, OF_POD].map(|port| json!({"port": port, "backendPort": PORT}));
        tenant.apply(&[balancer("on-node", &node.addresses, json!({"ports": ports}))])?;
        tenant.wait_until_ready("on-node")?;
        let _server = EchoServer::start(&tenant.client, "outside", 7)?;

        for family in 0..2 {
            let (address, server) = (node.addresses[family], (tenant.client.addresses[family], 7).into());
            let own = Client::connect_from(node, (address, OF_NODE).into(), server)?;
            assert_eq!(own.ask()?.server, "outside");

            let source = SocketAddr::new(pod.addresses[family], OF_POD);
            let socket = node.enter_pod(pod, || Ok(std::net::UdpSocket::bind(source)?))?;
            let masqueraded = Client::on_socket(socket, server)?;
            assert_eq!(masqueraded.ask()?.seen_as, (address, OF_POD).into());

            assert_eq!(Client::connect(&tenant.client, (address, OF_NODE).into())?.ask()?.server, pod.name);
        }
        Ok(())
    })
}
