//! `delivery: Redirect`, on each pod network and as pods are replaced.

use std::net::{Ipv6Addr, UdpSocket};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, Node, PORT, Pod, PodNetwork, Tenant, alone, check_reaches, manifests};
use ulb_testbed::paths::{self, Check, ClusterPaths, LOW_BACKEND_MTU, NEXT_HOPS, Netns, WITH_PROXY_HEADER};
use ulb_testbed::{ANSWER_TIMEOUT, Capture, Client, EchoServer, Signal, wait_for};

const NATIVE: &[&str] = &["agent.xdpMode=native"];
const NO_XDP: &[&str] = &["agent.xdpMode=off"];

fn on(
    pod_network: PodNetwork,
    values: &'static [&str],
    test: impl FnOnce(&Tenant) -> Result<()>,
) -> Result<()> {
    alone(&Layout { pod_network, values, ..Layout::TWO_NODES }, |tenant| {
        tenant.discard_cluster();
        test(tenant)
    })
}

fn redirect_to_pod(tenant: &Tenant) -> Result<ClusterPaths<'_>> {
    let to_pod = ClusterPaths::to_pod_with(tenant, "node2", json!({"delivery": "Redirect"}))?;
    tenant.wait_until_serving("echo", &tenant.wait_for_pods(1)?)?;
    Ok(to_pod)
}

fn check_every_path(tenant: &Tenant, more: &[Check]) -> Result<()> {
    check_outside_clients(redirect_to_pod(tenant)?, more)?;
    check_own_clients(tenant)
}

fn check_outside_clients(mut to_pod: ClusterPaths, more: &[Check]) -> Result<()> {
    paths::ensure_no_failures(&to_pod.failures_of_all_checks(&[more, paths::UNTRACKED].concat())?)?;
    to_pod.use_proxy_protocol()?;
    for offload in [false, true] {
        paths::ensure_no_failures(&to_pod.failures_through_each_node(offload, &[WITH_PROXY_HEADER])?)?;
    }
    to_pod.ensure_untracked()
}

fn serve_echo_port(tenant: &Tenant) -> Result<Vec<Pod>> {
    tenant.apply(&[manifests::service("echo"), tenant.balancer(json!({"delivery": "Redirect"}))])?;
    let pods = tenant.wait_for_pods(1)?;
    tenant.wait_until_serving("echo", &pods)?;
    for node in &tenant.cluster.nodes {
        tenant.client.route_through(node)?;
        tenant.clients(1)?.wait_until_answered()?;
    }
    Ok(pods)
}

fn check_own_clients(tenant: &Tenant) -> Result<()> {
    let pods = [serve_echo_port(tenant)?.remove(0), tenant.start_sender("node1")?];
    tenant.check_own_clients(&pods, &["backend"])
}

fn wait_for_fallback(tenant: &Tenant, words: &str) -> Result<()> {
    wait_for("the condition to name the pod", || {
        let condition = tenant.wait_for_condition("echo", "NodesFit", "False")?;
        let message = condition["message"].as_str().context("it has no message")?;
        ensure!(message.contains("node node2, redirect: pod ") && message.contains(words), "{message}");
        Ok(())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn on_a_bridge() -> Result<()> {
    on(PodNetwork::Bridge, NATIVE, |tenant| check_every_path(tenant, NEXT_HOPS))
}

#[test]
#[ignore = "slow: make test-slow"]
fn on_routed_veths() -> Result<()> {
    on(PodNetwork::RoutedVeths, &[], |tenant| check_every_path(tenant, NEXT_HOPS))
}

#[test]
#[ignore = "slow: make test-slow"]
fn as_aws_vpc_cni_without_xdp() -> Result<()> {
    on(PodNetwork::NodeSubnet, NO_XDP, |tenant| check_every_path(tenant, NEXT_HOPS))
}

#[test]
#[ignore = "slow: make test-slow"]
fn as_cilium() -> Result<()> {
    on(PodNetwork::Redirected, &[], |tenant| check_every_path(tenant, &[]))
}

#[test]
#[ignore = "slow: make test-slow"]
fn behind_an_overlay() -> Result<()> {
    on(PodNetwork::Overlay, &[], |tenant| {
        let to_pod = redirect_to_pod(tenant)?;
        paths::ensure_no_failures(&to_pod.failures_through_each_node(false, &[LOW_BACKEND_MTU])?)?;
        tenant.client.interface("eth0").set("mtu 1450")?;
        // A node's own fragments are larger than the pods' MTU, and would rightly get "too big".
        check_outside_clients(to_pod, &[])
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn without_veths_pods_get_their_packets_by_the_stack() -> Result<()> {
    on(PodNetwork::RedirectedWithoutVeths, &[], |tenant| {
        paths::ensure_no_failures(&redirect_to_pod(tenant)?.failures_of_all_checks(&[])?)?;
        wait_for_fallback(tenant, "pod backend of")
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn behind_a_masquerade_pods_get_their_packets_by_the_stack() -> Result<()> {
    on(PodNetwork::Masqueraded, &[], |tenant| {
        tenant.apply(&[manifests::pod("backend", "node2")])?;
        serve_echo_port(tenant)?;
        for frontend in tenant.frontends() {
            check_reaches(Netns::Host(&tenant.client), frontend, &["backend"])?;
        }
        wait_for_fallback(tenant, "pod backend of")
    })
}

/// Has each client send, and then sends to the pod's own addresses by the same way. Only the latter may arrive.
fn ensure_unreached(tenant: &Tenant, clients: &[Client], pod: &Pod, socket: &UdpSocket) -> Result<()> {
    for (client, address) in clients.iter().zip(&pod.addresses) {
        client.socket().send(b"for the old pod")?;
        // In fragments, it takes TC's path.
        client.socket().send(&[b'!'; 2000])?;
        Client::connect(&tenant.client, (*address, PORT).into())?.socket().send(b"direct")?;
        let mut payload = [0; 32];
        let length = socket.recv(&mut payload).with_context(|| format!("reach {address}"))?;
        assert_eq!(String::from_utf8_lossy(&payload[..length]), "direct");
    }
    Ok(())
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_redirect_outlasts_a_resize_but_never_passes_to_the_heir_of_an_address_or_interface_index() -> Result<()>
{
    on(PodNetwork::Bridge, NATIVE, |tenant| {
        let (cluster, node) = (&tenant.cluster, &tenant.cluster.nodes[1]);
        tenant.apply(&[manifests::pod("backend", node.name())])?;
        let old = serve_echo_port(tenant)?.remove(0);
        let connect = |frontend| Client::connect(&tenant.client, frontend);
        let clients = tenant.frontends().into_iter().map(connect).collect::<Result<Vec<_>>>()?;
        for client in &clients {
            assert_eq!(client.server()?, "backend");
        }
        let explained = tenant.ask_agents(&format!("explain echo --client {}", clients[0].address()))?;
        assert!(json!(explained).to_string().contains("by redirect"), "{explained:?}");

        let index = node.sh(&format!("cat /sys/class/net/{}/ifindex", node.veth_of(&old)?.name()))?;
        let (index, agent) = (index.trim().parse()?, cluster.agent_on(1)?);
        node.signal(&agent, Signal::SIGSTOP)?;
        tenant.kubectl("delete pod backend --grace-period=1")?;
        node.reuse_addresses_of(&old)?;
        let mut other = manifests::pod("other", node.name());
        other["metadata"]["labels"]["app"] = "other".into();
        other["spec"]["containers"][0]["args"] = json!([]);
        tenant.apply(&[other])?;
        let other = wait_for("the new pod's addresses", || {
            let pods = cluster.pods(&tenant.namespace, "app=other")?;
            pods.into_iter().find(|pod| pod.addresses.len() == 2).context("it has none")
        })?;
        assert_eq!(other.addresses, old.addresses);
        let socket = node.enter_pod(&other, || Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, PORT))?))?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        for (pod, via) in other.addresses.iter().zip(node.addresses) {
            tenant.client.sh(&format!("ip route replace {pod} via {via}"))?;
        }
        ensure_unreached(tenant, &clients, &other, &socket)?;

        let heir = cluster.lab().host("heir")?;
        node.interface("heir").wire_to_at(index, &heir.interface("eth0"))?;
        let capture = Capture::start(&heir)?;
        ensure_unreached(tenant, &clients, &other, &socket)?;

        node.signal(&agent, Signal::SIGCONT)?;
        ensure_unreached(tenant, &clients, &other, &socket)?;
        tenant.apply(&[manifests::pod("successor", node.name())])?;
        let successors = tenant.wait_for_pods(1)?;
        tenant.wait_until_serving("echo", &successors)?;
        let mut seen = capture.take()?;
        seen.retain(|datagram| datagram.destination.port() == PORT);
        assert!(seen.is_empty(), "{seen:?}");
        assert_eq!(tenant.clients(1)?.servers()?, ["successor"; 2]);

        check_change_of_delivery(tenant, node)?;
        check_resize(tenant, node)?;
        check_return_behind_a_new_veth(tenant, node, &successors[0])
    })
}

/// Whether the node has a conntrack entry for the client.
fn is_tracked(node: &Node, client: &Client) -> Result<bool> {
    let (address, port) = (client.address().ip(), client.address().port());
    Ok(!node
        .sh(&format!("conntrack --dump --proto udp --orig-src {address} --orig-port-src {port}"))?
        .is_empty())
}

fn check_change_of_delivery(tenant: &Tenant, node: &Node) -> Result<()> {
    for delivery in ["Stack", "Redirect"] {
        tenant.apply(&[tenant.balancer(json!({"delivery": delivery}))])?;
        wait_for(&format!("delivery by {delivery}"), || {
            let client = Client::connect(&tenant.client, tenant.frontends()[0])?;
            ensure!(client.server()? == "successor", "another pod answers");
            ensure!(is_tracked(node, &client)? == (delivery == "Stack"), "it is the other");
            Ok(())
        })?;
    }
    Ok(())
}

/// Adds more frontends than the small config maps are for.
fn check_resize(tenant: &Tenant, node: &Node) -> Result<()> {
    let resized_nodes = || {
        let is_large = |line: &&str| line.contains("resized the maps") && !line.contains("backends=1024");
        tenant.cluster.ulb_logs().lines().filter(is_large).count()
    };
    assert_eq!(resized_nodes(), 0, "{}", tenant.cluster.ulb_logs());
    let client = Client::connect(&tenant.client, tenant.frontends()[0])?;
    let ports = Vec::from_iter((PORT..PORT + 50).map(|port| json!({"port": port})));
    for name in ["a", "b", "c"] {
        tenant.apply(&[manifests::balancer(name, &tenant.more_vips(), json!({"ports": ports}))])?;
    }
    wait_for("both nodes to resize their maps", || {
        assert_eq!(client.server().ok().as_deref(), Some("successor"));
        ensure!(resized_nodes() >= 2, "they have not");
        Ok(())
    })?;
    for name in ["a", "b", "c"] {
        tenant.delete(name)?;
    }
    assert_eq!(client.server()?, "successor");
    assert!(!is_tracked(node, &client)?);
    Ok(())
}

/// The pod stays ready for Kubernetes while it loses its veth, and another namespace takes its IPv4 address.
fn check_return_behind_a_new_veth(tenant: &Tenant, node: &Node, pod: &Pod) -> Result<()> {
    node.unplug(pod)?;
    wait_for("the backend to go", || {
        ensure!(node.backends_in_state(&tenant.namespace, "ready")? == 0, "it is ready");
        Ok(())
    })?;
    let (sandbox, start, address) = (tenant.cluster.lab().host("sandbox")?, Instant::now(), pod.addresses[0]);
    let _server = EchoServer::on_socket(sandbox.udp_socket((Ipv6Addr::UNSPECIFIED, PORT).into())?, "anew")?;
    node.interface("anew").wire_to(&sandbox.interface("eth0"))?;
    let gateway = ipnet::IpNet::new(address, 24)?.hosts().next().context("the range is empty")?;
    sandbox.sh(&format!("ip address add {address}/24 dev eth0; ip route add default via {gateway}"))?;
    node.interface("anew").set("master cni0")?;
    node.sh(&format!("ip neighbour flush to {address}"))?;
    // The agent looks for its pods' addresses when an interface comes or goes.
    node.interface("nudge").wire_to(&sandbox.interface("eth1"))?;

    let client = Client::connect(&tenant.client, tenant.frontends()[0])?;
    client.wait_until_answered()?;
    assert!(start.elapsed().as_secs() >= 10, "the agent did not wait for Kubernetes");
    assert!(is_tracked(node, &client)?, "the packet has skipped netfilter");
    wait_for_fallback(tenant, "is behind a new veth")
}
