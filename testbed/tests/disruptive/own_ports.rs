//! A backend's own ports: the TURN recipe with coturn on three nodes, and the RTP recipe in other settings.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Layout, Outside, Pod, PodNetwork, Tenant, addresses_of, alone, manifests};
use ulb_testbed::recipes::{self, rtp, turn};
use ulb_testbed::{Undo, wait_until};

/// The example relays to no private address.
const PEER: [&str; 2] = ["198.51.100.7", "2001:db8:ffff::7"];
const STRAYS: usize = 10;

#[test]
#[ignore = "slow: make test-slow"]
fn coturn_relays_on_three_nodes_and_a_pods_ports_follow_its_server_id() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (peer, _routes) = peer(tenant)?;
        turn::deploy(tenant)?;
        let pods = wait_until_relaying(tenant, 3)?;
        assert_eq!(BTreeSet::from_iter(pods.iter().map(|pod| &pod.node)).len(), 3);
        check_relays(tenant, &peer)?;

        tenant.kubectl("scale statefulset turn --replicas=2")?;
        tenant.kubectl("delete pod turn-2 --grace-period=1 --ignore-not-found")?;
        check_vacant_block(tenant, &peer, &wait_until_relaying(tenant, 2)?)?;
        tenant.kubectl("scale statefulset turn --replicas=3")?;
        assert_ne!(wait_until_relaying(tenant, 3)?[2].addresses, pods[2].addresses);
        check_relays(tenant, &peer)?;
        check_conditions(tenant)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn own_ports_work_on_nodes_addresses_behind_one_ingress_node_and_on_the_hosts_network() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let on_nodes = json!({"addresses": null, "addressesFrom": {"nodes": {}}});
        let one_ingress = json!({
            "ingressNodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node1"}},
            "replyPath": "ViaIngress",
        });
        for is_on_host in [false, true] {
            for fields in [&one_ingress, &on_nodes] {
                check_rtp(tenant, fields, is_on_host).with_context(|| format!("{fields}, {is_on_host}"))?;
            }
        }
        Ok(())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn own_ports_work_where_the_pod_network_redirects_pods_packets() -> Result<()> {
    alone(&Layout { pod_network: PodNetwork::Redirected, ..Layout::TWO_NODES }, |tenant| {
        check_rtp(tenant, &json!({}), false)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn two_balancers_pods_see_each_other_at_their_vips() -> Result<()> {
    alone(&Layout::TWO_NODES, |tenant| {
        tenant.apply(&recipes::example("rtp.yaml")?)?;
        rtp::check_between_balancers(tenant, tenant.more_vips())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_nodes_own_packet_to_its_address_is_no_hairpin_and_must_be_in_the_source_ranges() -> Result<()> {
    alone(&Layout::TWO_NODES, |tenant| {
        let mut objects = recipes::example("rtp.yaml")?;
        let spec = objects[0]["spec"].as_object_mut().context("it has no spec")?;
        spec.remove("addresses");
        spec.insert("addressesFrom".into(), json!({"nodes": {}}));
        spec.insert("sourceRanges".into(), json!(["198.51.100.0/24"]));
        tenant.apply(&objects)?;
        tenant.wait_until_ready("rtp")?;
        let node = &tenant.cluster.nodes[0];
        let socket = node.udp_socket((node.addresses[0], 9000).into())?;
        socket.send_to(b"from the node", (node.addresses[0], 10000))?;
        let labels = [&format!("namespace={:?}", tenant.namespace), r#"reason="source_range""#];
        wait_until("the drop to be counted", || Ok(node.metric("ulb_dropped_packets_total", &labels)? == 1.0))
    })
}

/// The example with these fields in its balancer, and its pods on different nodes.
fn check_rtp(tenant: &Tenant, fields: &Value, is_on_host: bool) -> Result<()> {
    let mut objects = recipes::example("rtp.yaml")?;
    let spec = objects[0]["spec"].as_object_mut().context("it has no spec")?;
    spec.extend(fields.as_object().cloned().unwrap_or_default());
    spec.retain(|_, value| !value.is_null());
    let pod = &mut objects[2]["spec"]["template"]["spec"];
    pod["hostNetwork"] = json!(is_on_host);
    // A host's port keeps the pods apart. The tests wait for a pod on the host's network to open it.
    pod["containers"][0]["ports"] = json!([{"containerPort": 9999, "hostPort": 9999}]);
    pod["containers"][0]["args"] = json!(["$(FIRST_PORT)", "$(LAST_PORT)", "9999"]);
    tenant.apply(&objects)?;
    tenant.wait_until_ready("rtp")?;
    rtp::check(tenant)?;
    tenant.kubectl("delete udpbalancer,statefulset rtp --cascade=foreground").map(drop)
}

fn peer(tenant: &Tenant) -> Result<(Outside, Vec<Undo>)> {
    let (peer, mut routes) = (tenant.cluster.outside_host("peer")?, Vec::new());
    peer.interface("lo").add_addresses(&PEER)?;
    for node in &tenant.cluster.nodes {
        for (address, via) in PEER.into_iter().zip(peer.addresses) {
            node.sh(&format!("ip route add {address} via {via}"))?;
            routes.push(node.undo_with(format!("ip route delete {address}")));
        }
    }
    Ok((peer, routes))
}

/// Returns the pods in the order of their server ids.
fn wait_until_relaying(tenant: &Tenant, count: usize) -> Result<Vec<Pod>> {
    let mut pods = tenant.cluster.wait_for_pods(&tenant.namespace, "app=turn", count)?;
    pods.sort_by_key(|pod| pod.name.clone());
    for pod in &pods {
        for address in &pod.addresses {
            turn::wait_until_answering(tenant.cluster.node_of(pod)?, (*address, turn::PORT).into())?;
        }
    }
    tenant.wait_until_serving("turn", &pods)?;
    recipes::wait_for_port_owners(tenant, "turn", count)?;
    Ok(pods)
}

/// Each client's and peer's address, with the VIP of its family.
fn families(tenant: &Tenant) -> Result<Vec<(IpAddr, SocketAddr, IpAddr)>> {
    let vips = addresses_of(&tenant.object("turn")?);
    (0..2)
        .map(|at| Ok((tenant.client.addresses[at], (PEER[at].parse::<IpAddr>()?, 0).into(), vips[at])))
        .collect()
}

fn check_relays(tenant: &Tenant, peer: &Outside) -> Result<()> {
    for (source, peer_address, vip) in families(tenant)? {
        let clients = turn::two_on_each(&tenant.client, source, vip, &[0, 1, 2])?;
        for node in &tenant.cluster.nodes {
            peer.route_through(node)?;
            turn::check_shared_peer(&clients, &peer.udp_socket(peer_address)?)?;
        }
        turn::check_relay_to_relay(&clients)?;
    }
    let associations = tenant.ask_agents("associations turn")?;
    let clients = Vec::from_iter(associations.iter().filter_map(|row| row["client"].as_str()));
    ensure!(!clients.is_empty() && !clients.iter().any(|it| PEER.iter().any(|peer| it.contains(peer))));
    Ok(())
}

fn check_vacant_block(tenant: &Tenant, peer: &Outside, pods: &[Pod]) -> Result<()> {
    let captures =
        pods.iter().map(|pod| tenant.cluster.node_of(pod)?.capture(pod)).collect::<Result<Vec<_>>>()?;
    let labels = [&format!("namespace={:?}", tenant.namespace), r#"reason="no_backend_port""#];
    for node in &tenant.cluster.nodes {
        peer.route_through(node)?;
        let dropped = || node.metric("ulb_dropped_packets_total", &labels);
        let before = dropped()?;
        for (_, address, vip) in families(tenant)? {
            let socket = peer.udp_socket(address)?;
            (22000..).take(STRAYS).try_for_each(|port| socket.send_to(b"stray", (vip, port)).map(drop))?;
        }
        wait_until("the drops to be counted", || Ok(dropped()? == before + 2.0 * STRAYS as f64))?;
    }
    for capture in captures {
        ensure!(capture.take()?.iter().all(|datagram| datagram.payload != b"stray"), "another pod got one");
    }
    Ok(())
}

fn check_conditions(tenant: &Tenant) -> Result<()> {
    let names = |reason, pod| {
        let condition = tenant.wait_for_condition("turn", "PortsAssigned", reason)?;
        ensure!(condition["message"].as_str().context("no message")?.contains(pod), "{condition}");
        Ok(())
    };
    let mut balancer = recipes::balancer("turn.yaml", "turn")?;
    balancer["spec"]["ports"][1]["endPort"] = json!(21999);
    tenant.apply(&[balancer])?;
    names("TooFewPorts", "turn-2")?;
    let mut stranger = manifests::pod("stranger", "node1");
    stranger["metadata"]["labels"] = json!({"app": "turn"});
    tenant.apply(&[stranger])?;
    names("NoServerId", "stranger")
}
