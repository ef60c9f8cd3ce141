//! The objects that the benchmarks make. Services have no selector: the benchmark writes their
//! EndpointSlices, so that it knows the moment of a change.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ulb_testbed::cluster::{PORT, Pod, manifests};

pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
pub const BALANCERS: &str = "/apis/ulb.dev/v1alpha1/namespaces/default/udpbalancers";
/// Where the endpoints of [`slice_without_pods`] are. No pod runs there, and no packet goes there.
pub const POD_RANGE: Ipv4Addr = Ipv4Addr::new(10, 244, 128, 0);

/// The ports of every Service and balancer.
#[derive(Clone, Copy)]
pub enum Port {
    Echo,
    /// Takes packets, and answers none.
    Sink,
}

impl Port {
    pub fn number(self) -> u16 {
        PORT + self as u16
    }

    pub fn node_port(self, service: usize) -> u16 {
        30_000 + 2 * service as u16 + self as u16
    }
}

pub struct Endpoint {
    pub address: IpAddr,
    pub pod: String,
    pub uid: String,
    pub node: String,
    pub ready: bool,
}

impl Endpoint {
    pub fn of(pod: &Pod, ready: bool) -> Result<Self> {
        let address = *pod.addresses.iter().find(|address| address.is_ipv4()).context("a pod has no IPv4")?;
        Ok(Self { address, pod: pod.name.clone(), uid: pod.uid.clone(), node: pod.node.clone(), ready })
    }
}

fn ports() -> Value {
    json!([{"name": "echo", "protocol": "UDP", "port": Port::Echo.number()},
           {"name": "sink", "protocol": "UDP", "port": Port::Sink.number()}])
}

pub fn service(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"ports": ports()}})
}

pub fn node_port_service(name: &str, number: usize) -> Value {
    let mut service = service(name);
    service["spec"]["type"] = "NodePort".into();
    for port in [Port::Echo, Port::Sink] {
        service["spec"]["ports"][port as usize]["nodePort"] = port.node_port(number).into();
    }
    service
}

/// For a Service or a slice whose rules would take the CPU that is being measured.
pub fn hidden_from_kube_proxy(mut object: Value) -> Value {
    object["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"] = "none".into();
    object
}

pub fn slice(service: &str, endpoints: &[Endpoint]) -> Value {
    let endpoint = |Endpoint { address, pod, uid, node, ready }: &Endpoint| {
        json!({"addresses": [address], "nodeName": node, "conditions": {"ready": ready, "serving": ready},
               "targetRef": {"kind": "Pod", "namespace": "default", "name": pod, "uid": uid}})
    };
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": ports(),
        "endpoints": endpoints.iter().map(endpoint).collect::<Vec<_>>(),
    })
}

/// The slice with this number, among slices that each name `count` pods that don't exist.
pub fn slice_without_pods(service: &str, number: u32, count: u32) -> Value {
    let endpoint = |index| {
        let address = Ipv4Addr::from_bits(POD_RANGE.to_bits() + 1 + number * count + index);
        let pod = format!("{service}-{index}");
        Endpoint { address: address.into(), uid: pod.clone(), pod, node: "node2".into(), ready: true }
    };
    slice(service, &(0..count).map(endpoint).collect::<Vec<_>>())
}

/// A balancer over the Service of the same name.
pub fn balancer(name: &str, vip: Ipv4Addr) -> Value {
    let ports = [Port::Echo, Port::Sink].map(|port| json!({"port": port.number()}));
    manifests::balancer(name, &[vip.into()], json!({"ports": ports, "backends": {"service": {"name": name}}}))
}
