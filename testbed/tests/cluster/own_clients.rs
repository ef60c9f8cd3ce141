//! Nodes and pods that send to a VIP.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::{Value, json};
use ulb_testbed::cluster::{PORT, Pod, Tenant, check_reaches, manifests, shared};
use ulb_testbed::paths::Netns;
use ulb_testbed::{ANSWER_TIMEOUT, Client, EchoServer, wait_for};

const PODS: [&str; 2] = ["one", "two"];

/// A pod on each node, which takes every other new client.
fn balance_two_pods(tenant: &Tenant, mut fields: Value) -> Result<Vec<Pod>> {
    fields["algorithm"] = "RoundRobin".into();
    let [one, two] = [manifests::pod(PODS[0], "node1"), manifests::pod(PODS[1], "node2")];
    tenant.apply(&[one, two, manifests::service("echo"), tenant.balancer(fields)])?;
    let pods = tenant.wait_for_pods(2)?;
    tenant.wait_until_serving("echo", &pods)?;
    Ok(pods)
}

/// Sends only a small datagram. Loopback would not fragment a large one, whose sender would then get "too big".
fn ask_over_loopback(netns: Netns, frontend: SocketAddr, backend: &str) -> Result<()> {
    assert_eq!(netns.enter(|| Client::connect_here(frontend))?.ask()?.server, backend);
    Ok(())
}

#[test]
fn nodes_and_pods_are_served_wherever_the_backend_is_even_if_it_is_the_sender() -> Result<()> {
    shared(|tenant| {
        let pods = balance_two_pods(tenant, json!({}))?;
        tenant.check_own_clients(&pods, &PODS).context("through the gateway")?;

        // The announcing node must now resolve its own VIP.
        for node in &tenant.cluster.nodes {
            tenant
                .vips
                .iter()
                .try_for_each(|vip| node.sh(&format!("ip route add {vip} dev eth0")).map(drop))?;
        }
        tenant.check_own_clients(&pods, &PODS).context("on the link")?;

        let table = format!("table inet {}", tenant.namespace);
        let [v4, v6] = tenant.vips;
        for node in &tenant.cluster.nodes {
            node.sh(&format!(
                "nft '{table} {{ chain out {{ type nat hook postrouting priority srcnat - 1
                    ip daddr {v4} snat ip to ip saddr; ip6 daddr {v6} snat ip6 to ip6 saddr; }}; }}'"
            ))?;
        }
        tenant.check_own_clients(&pods, &PODS).context("with no masquerade")?;
        for frontend in tenant.frontends() {
            for _ in PODS {
                let client = tenant
                    .cluster
                    .node_of(&pods[0])?
                    .enter_pod(&pods[0], || Client::connect_here(frontend))?;
                let answer = client.ask()?;
                let source = if answer.server == pods[0].name { frontend } else { client.address() };
                assert_eq!(answer.seen_as, (source.ip(), client.address().port()).into());
            }
        }
        Ok(())
    })
}

#[test]
fn a_node_that_takes_no_other_clients_serves_its_own() -> Result<()> {
    shared(|tenant| {
        let ingress = json!({"matchLabels": {"kubernetes.io/hostname": "node1"}});
        let pods =
            balance_two_pods(tenant, json!({"ingressNodeSelector": ingress, "replyPath": "ViaIngress"}))?;
        tenant.check_own_clients(&pods, &PODS)
    })
}

#[test]
fn backends_on_the_hosts_network_and_outside_the_cluster_serve_them_too() -> Result<()> {
    shared(|tenant| {
        // No other test takes this port on a node.
        let mut on_host = manifests::pod_with_port("on-host", "node2", 15686);
        on_host["spec"]["hostNetwork"] = true.into();
        tenant.apply(&[on_host, manifests::service("echo"), tenant.balancer(json!({}))])?;
        let senders = [tenant.start_sender("node2")?];
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(1)?)?;
        tenant.check_own_clients(&[], &["on-host"])?;
        for frontend in tenant.frontends() {
            ask_over_loopback(Netns::Pod(&tenant.cluster.nodes[1], &senders[0]), frontend, "on-host")?;
        }

        let server = tenant.cluster.outside_host("server")?;
        let _echo = EchoServer::start(&server, "server", PORT)?;
        let (vips, servers) =
            (tenant.more_vips(), server.addresses.map(|address| json!({"address": address})));
        tenant.apply(&[manifests::balancer("outside", &vips, json!({"backends": {"static": servers}}))])?;
        tenant.wait_for_homes("outside")?;
        for (name, netns) in tenant.senders(&senders)? {
            for vip in vips {
                check_reaches(netns, (vip, PORT).into(), &["server"])
                    .with_context(|| format!("{name} to {vip}"))?;
            }
        }
        Ok(())
    })
}

#[test]
fn nodes_and_pods_are_served_on_their_own_nodes_address_and_on_the_others() -> Result<()> {
    shared(|tenant| {
        // No other test takes this port on a node.
        const ON_NODES: u16 = 15687;
        let ports = json!([{"port": ON_NODES, "backendPort": PORT}]);
        let fields = json!({"addresses": null, "addressesFrom": {"nodes": {}}, "ports": ports});
        let balancer = tenant.balancer(fields);
        tenant.apply(&[manifests::pod("one", "node1"), manifests::service("echo"), balancer])?;
        let pods = tenant.wait_for_pods(1)?;
        let sender = tenant.start_sender("node2")?;
        tenant.wait_until_ready("echo")?;
        tenant.cluster.wait_for_backends(&tenant.namespace, "echo", &pods)?;
        for (name, netns) in tenant.senders(&[pods[0].clone(), sender])? {
            for address in tenant.cluster.nodes.iter().flat_map(|node| node.addresses) {
                let frontend = SocketAddr::new(address, ON_NODES);
                match netns {
                    Netns::Pod(..) => check_reaches(netns, frontend, &["one"]),
                    _ => ask_over_loopback(netns, frontend, "one"),
                }
                .with_context(|| format!("{name} to {frontend}"))?;
            }
        }

        // The answer to a socket that happens to have the balanced port is no client's packet.
        let node = &tenant.cluster.nodes[0];
        let service = EchoServer::on_socket(node.udp_socket((node.addresses[0], 0).into())?, "service")?;
        let client =
            Client::connect_from(node, (node.addresses[0], ON_NODES).into(), service.socket().local_addr()?)?;
        assert_eq!(client.server()?, "service");
        Ok(())
    })
}

#[test]
fn source_ranges_and_the_senders_egress_policy_apply() -> Result<()> {
    shared(|tenant| {
        let [node1, node2] = &tenant.cluster.nodes[..] else { anyhow::bail!("not two nodes") };
        let admitted = [format!("{}/32", node1.addresses[0]), format!("{}/128", node1.addresses[1])];
        let pods = balance_two_pods(tenant, json!({"sourceRanges": admitted}))?;
        let pod = pods.iter().find(|pod| pod.node == "node1").context("no pod on node1")?;
        let own = format!("namespace={:?}", tenant.namespace);
        for (frontend, count) in tenant.frontends().into_iter().zip(1..) {
            Client::connect(node2, frontend)?.socket().send(b"shut out")?;
            wait_for("the drop", || {
                let drops = node2.metric("ulb_dropped_packets_total", &[&own, r#"reason="source_range""#])?;
                ensure!(drops == f64::from(count), "there are {drops}");
                Ok(())
            })?;
            check_reaches(Netns::Pod(node1, pod), frontend, &PODS)?;
        }

        // Most CNIs enforce a NetworkPolicy in this hook.
        let ([pod4, pod6], [vip4, vip6]) = ([pod.addresses[0], pod.addresses[1]], tenant.vips);
        node1.sh(&format!(
            "nft 'table inet {} {{ chain egress_rules {{ type filter hook forward priority 0
                ip saddr {pod4} ip daddr {vip4} drop; ip6 saddr {pod6} ip6 daddr {vip6} drop; }}; }}'",
            tenant.namespace
        ))?;
        for frontend in tenant.frontends() {
            let client = Netns::Pod(node1, pod).enter(|| Client::connect_here(frontend))?;
            assert_eq!(client.try_ask(Duration::from_secs(1))?, None);
            check_reaches(Netns::Host(node1), frontend, &PODS)?;
        }
        Ok(())
    })
}

#[test]
fn each_datagram_of_a_nodes_or_pods_gso_packet_gets_one_proxy_header() -> Result<()> {
    const SEGMENTS: [&[u8]; 3] = [b"one", b"two", b"3"];
    shared(|tenant| {
        let pods = balance_two_pods(tenant, json!({"proxyProtocol": "V2"}))?;
        for (name, netns) in tenant.senders(&pods)? {
            for frontend in tenant.frontends().into_iter().flat_map(|frontend| PODS.map(|_| frontend)) {
                let client = netns.enter(|| Client::connect_here(frontend))?;
                setsockopt(client.socket(), sockopt::UdpGsoSegment, &3)?;
                client.socket().send(&SEGMENTS.concat())?;
                let mut echoed = Vec::new();
                for _ in SEGMENTS {
                    let answer = client.receive(ANSWER_TIMEOUT)?;
                    let answer = answer.with_context(|| format!("{name} got {echoed:?} from {frontend}"))?;
                    // The echo of the header starts with the answer's first carriage return.
                    let start = answer.iter().position(|byte| *byte == b'\r').context("no header came")?;
                    echoed.push(answer[start + 16 + usize::from(answer[start + 15])..].to_vec());
                }
                ensure!(SEGMENTS.iter().all(|it| echoed.contains(&it.to_vec())), "{name} got {echoed:?}");
            }
        }
        Ok(())
    })
}
