//! The paths through a cluster.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Check, Endpoint, FROM_RAW_FRAMES, FROM_SOCKETS, Netns, PORTS, Path};
use crate::Undo;
use crate::cluster::{Addresses, Node, Outside, Pod, Tenant, manifests};

/// A tenant's balancer `echo`, with the VIPs, the ports and the one backend that the checks need.
pub struct ClusterPaths<'a> {
    tenant: &'a Tenant,
    second_vips: Addresses,
    backend_node: &'a Node,
    backend: Backend,
    mtu: usize,
    proxy_protocol: bool,
}

enum Backend {
    Pod(Pod),
    HostNetwork { _mirror: Undo },
    Server(Outside),
}

impl<'a> ClusterPaths<'a> {
    pub fn to_pod(tenant: &'a Tenant, node: &str) -> Result<Self> {
        Self::to_pod_with(tenant, node, json!({}))
    }

    /// `fields` go into the balancer's spec.
    pub fn to_pod_with(tenant: &'a Tenant, node: &str, fields: Value) -> Result<Self> {
        let (mut pods, second_vips) = balance_pods(tenant, &[manifests::pod("backend", node)], fields)?;
        let pod = pods.remove(0);
        let backend_node = tenant.cluster.node_of(&pod)?;
        // Starting a capture turns checksum offload off on the link into the pod.
        backend_node.capture(&pod)?;
        let mtu = tenant.cluster.layout.pod_mtu().into();
        Ok(Self { tenant, second_vips, backend_node, backend: Backend::Pod(pod), mtu, proxy_protocol: false })
    }

    pub fn to_host_network_pod(tenant: &'a Tenant, node: &'a Node) -> Result<Self> {
        let mut pod = manifests::pod("backend", node.name());
        pod["spec"]["hostNetwork"] = true.into();
        let (_, second_vips) = balance_pods(tenant, &[pod], json!({}))?;
        let _mirror = Netns::mirror_after_hooks(node)?;
        let mtu = tenant.cluster.layout.mtu.into();
        Ok(Self {
            tenant,
            second_vips,
            backend_node: node,
            backend: Backend::HostNetwork { _mirror },
            mtu,
            proxy_protocol: false,
        })
    }

    pub fn to_outside_server(tenant: &'a Tenant, node: &'a Node) -> Result<Self> {
        let server = tenant.cluster.outside_host("server")?;
        server.answer_through(node, &tenant.client)?;
        let [ipv4, ipv6] = node.addresses;
        server.sh(&format!("ip route add default via {ipv4}; ip route add default via {ipv6}"))?;
        let servers = server.addresses.map(|address| json!({"address": address}));
        let ingress = json!({"matchLabels": {"kubernetes.io/hostname": node.name()}});
        let second_vips = tenant.more_vips();
        apply_balancer(
            tenant,
            second_vips,
            json!({"backends": {"static": servers}, "ingressNodeSelector": ingress}),
        )?;
        let mtu = tenant.cluster.layout.mtu.into();
        Ok(Self {
            tenant,
            second_vips,
            backend_node: node,
            backend: Backend::Server(server),
            mtu,
            proxy_protocol: false,
        })
    }

    /// Runs the checks in both families, with the client's packets arriving at `ingress`.
    pub fn failures(&self, ingress: &Node, offload: bool, checks: &[&[Check]]) -> Result<Vec<String>> {
        let tenant = self.tenant;
        tenant.wait_for_homes("echo")?;
        tenant.client.route_through(ingress)?;
        let mut failures = Vec::new();
        for family in 0..2 {
            let backend = match &self.backend {
                Backend::Pod(pod) => {
                    Endpoint { netns: Netns::Pod(self.backend_node, pod), address: pod.addresses[family] }
                }
                // The pod has only its node's addresses.
                Backend::HostNetwork { .. } if family == 0 && tenant.cluster.layout.ipv6_nodes => continue,
                Backend::HostNetwork { .. } => Endpoint {
                    netns: Netns::HostNetwork(self.backend_node),
                    address: self.backend_node.addresses[family],
                },
                Backend::Server(server) => {
                    Endpoint { netns: Netns::Host(server), address: server.addresses[family] }
                }
            };
            let path = Path {
                client: Endpoint {
                    netns: Netns::Host(&tenant.client),
                    address: tenant.client.addresses[family],
                },
                vips: [tenant.vips[family], self.second_vips[family]],
                ingress_node: ingress,
                backend_node: self.backend_node,
                backend,
                gateway: &tenant.cluster.control,
                mtu: self.mtu,
                offload,
                proxy_protocol: self.proxy_protocol,
                snat: false,
            };
            failures.extend(
                path.failures(checks)?.iter().map(|failure| format!("by {}: {failure}", ingress.name())),
            );
        }
        Ok(failures)
    }

    /// [`Self::failures`], with each node in turn as the ingress.
    pub fn failures_through_each_node(&self, offload: bool, checks: &[&[Check]]) -> Result<Vec<String>> {
        let failures =
            self.tenant.cluster.nodes.iter().map(|ingress| self.failures(ingress, offload, checks));
        Ok(failures.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Runs the usual checks and `more` through each node, and again with offload where that matters.
    pub fn failures_of_all_checks(&self, more: &[Check]) -> Result<Vec<String>> {
        let finished = self.failures_through_each_node(false, &[FROM_SOCKETS, FROM_RAW_FRAMES, more])?;
        Ok([finished, self.failures_through_each_node(true, &[FROM_SOCKETS])?].concat())
    }

    /// Gives a balancer of pods this `replyPath`.
    pub fn set_reply_path(&self, path: &str) -> Result<()> {
        apply_balancer(self.tenant, self.second_vips, json!({"replyPath": path}))
    }

    /// Fails if the pod's node tracks any flow from the client to the pod.
    pub fn ensure_untracked(&self) -> Result<()> {
        let Backend::Pod(pod) = &self.backend else { return Ok(()) };
        for (client, pod) in self.tenant.client.addresses.iter().zip(&pod.addresses) {
            let flows =
                self.backend_node.sh(&format!("conntrack --dump --orig-src {client} --orig-dst {pod}"))?;
            ensure!(flows.is_empty(), "conntrack has {flows}");
        }
        Ok(())
    }

    /// Gives a balancer of pods `proxyProtocol: V2`, and the default `replyPath`. It keeps its `delivery`.
    pub fn use_proxy_protocol(&mut self) -> Result<()> {
        self.proxy_protocol = true;
        let delivery = self.tenant.object("echo")?["spec"]["delivery"].take();
        apply_balancer(self.tenant, self.second_vips, json!({"proxyProtocol": "V2", "delivery": delivery}))?;
        self.tenant.wait_until_ready("echo")
    }
}

/// Makes the pods, and a balancer of [`PORTS`] with these `fields`. Returns the pods once they are ready,
/// and the second VIPs.
pub fn balance_pods(tenant: &Tenant, pods: &[Value], fields: Value) -> Result<(Vec<Pod>, Addresses)> {
    let mut service = manifests::service("echo");
    service["spec"]["ports"] = [PORTS[0], PORTS[2]]
        .iter()
        .map(|(_, port)| json!({"name": format!("p{port}"), "protocol": "UDP", "port": port}))
        .collect();
    tenant.apply(&[pods, &[service]].concat())?;
    let second_vips = tenant.more_vips();
    apply_balancer(tenant, second_vips, fields)?;
    let pods = tenant.wait_for_pods(pods.len())?;
    tenant.cluster.wait_until_listening(&pods)?;
    Ok((pods, second_vips))
}

fn apply_balancer(tenant: &Tenant, second_vips: Addresses, mut fields: Value) -> Result<()> {
    fields["addresses"] = json!([tenant.vips, second_vips].concat());
    fields["ports"] = PORTS.iter().map(|(port, to)| json!({"port": port, "backendPort": to})).collect();
    tenant.apply(&[tenant.balancer(fields)])
}
