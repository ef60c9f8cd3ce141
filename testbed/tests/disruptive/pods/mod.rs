//! What becomes of clients as pods come and go, and pods that speak first.

mod hold_for;
mod life_cycle;
mod reply_sources;
pub mod speaking_first;

use std::net::{Ipv6Addr, TcpListener, UdpSocket};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Outside, PORT, Pod, Tenant, manifests};
use ulb_testbed::{Clients, EchoServer, wait_for};

const PROBE_PORT: u16 = 8080;

/// A pod whose sockets are the test's, so that the test decides when it speaks, and when it fails.
pub struct ControlledPod {
    pub pod: Pod,
    server: Option<EchoServer>,
    /// The pod is ready while this is open.
    probed: Option<TcpListener>,
}

impl ControlledPod {
    /// One on each node, behind the balancer `echo`, whose spec gets `fields`.
    fn on_each_node(tenant: &Tenant, fields: Value) -> Result<Vec<Self>> {
        let nodes = &tenant.cluster.nodes;
        let mut objects: Vec<_> = nodes.iter().map(|node| Self::manifest(node.name())).collect();
        objects.extend([manifests::service("echo"), tenant.balancer(fields)]);
        tenant.apply(&objects)?;
        let pods = wait_for("the pods' addresses", || {
            let pods = tenant.cluster.pods(&tenant.namespace, "app=echo")?;
            ensure!(pods.iter().all(|pod| pod.addresses.len() == 2), "there are {pods:?}");
            Ok(pods)
        })?;
        let controlled = pods.iter().map(|pod| Self::take_over(tenant, pod)).collect();
        tenant.wait_for_pods(pods.len())?;
        tenant.wait_until_serving("echo", &pods)?;
        controlled
    }

    fn manifest(node: &str) -> Value {
        let mut pod = manifests::pod(&format!("on-{node}"), node);
        pod["spec"]["terminationGracePeriodSeconds"] = json!(600);
        let container = &mut pod["spec"]["containers"][0];
        container["args"] = json!([]);
        container["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 600}}});
        container["readinessProbe"] =
            json!({"tcpSocket": {"port": PROBE_PORT}, "periodSeconds": 1, "failureThreshold": 1});
        pod
    }

    fn take_over(tenant: &Tenant, pod: &Pod) -> Result<Self> {
        let bind = || Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, PORT))?);
        let server = EchoServer::on_socket(tenant.cluster.node_of(pod)?.enter_pod(pod, bind)?, &pod.name)?;
        let mut controlled = Self { pod: pod.clone(), server: Some(server), probed: None };
        controlled.pass_probes(tenant)?;
        Ok(controlled)
    }

    fn pass_probes(&mut self, tenant: &Tenant) -> Result<()> {
        let listen = || Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, PROBE_PORT))?);
        let listener = tenant.cluster.node_of(&self.pod)?.enter_pod(&self.pod, listen)?;
        // Nothing accepts, so each probe stays in the queue.
        nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
        self.probed = Some(listener);
        Ok(())
    }

    pub fn socket(&self) -> Result<&UdpSocket> {
        Ok(self.server.as_ref().context("its port is closed")?.socket())
    }
}

/// Runs a test with [`ControlledPod::on_each_node`], and then cuts the pods' long grace period short.
pub fn with_controlled_pods(
    tenant: &Tenant,
    fields: Value,
    test: impl FnOnce(&mut [ControlledPod]) -> Result<()>,
) -> Result<()> {
    test(&mut ControlledPod::on_each_node(tenant, fields)?)?;
    tenant.kubectl("delete pods --all --force --wait=false").map(drop)
}

/// Clients that have their pods, and their hosts. Round robin would not pick the same pods again for
/// them in this order, so a lost association shows.
fn clients_through_each_node(tenant: &Tenant) -> Result<(Vec<Outside>, Clients)> {
    let (mut hosts, mut clients) = (Vec::new(), Vec::new());
    for node in &tenant.cluster.nodes {
        let host = tenant.cluster.outside_host(&format!("via-{}", node.name()))?;
        host.route_through(node)?;
        clients.extend(tenant.clients_on(&host, 6)?);
        hosts.push(host);
    }
    let clients = Clients::from_iter(clients);
    clients.associate_in_reverse()?;
    Ok((hosts, clients))
}

/// Each node's sum of the balancer's series that have this name and this label.
fn metric(tenant: &Tenant, name: &str, label: &str) -> Result<Vec<f64>> {
    let namespace = format!("\"{}\"", tenant.namespace);
    tenant.cluster.nodes.iter().map(|node| node.metric(name, &[&namespace, label])).collect()
}

fn drops(tenant: &Tenant, reason: &str) -> Result<f64> {
    Ok(metric(tenant, "ulb_dropped_packets_total", &format!("reason=\"{reason}\""))?.iter().sum())
}

/// Waits until every node has this many pods in this state, in both families.
fn wait_for_backends(tenant: &Tenant, state: &str, pods: u8) -> Result<()> {
    wait_for(&format!("{pods} pods to be {state} on every node"), || {
        let counts = metric(tenant, "ulb_backends", &format!("state=\"{state}\""))?;
        ensure!(
            counts.iter().all(|&count| count == f64::from(2 * pods)),
            "the nodes count {counts:?} addresses"
        );
        Ok(())
    })
}
