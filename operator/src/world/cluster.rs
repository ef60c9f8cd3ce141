//! What the operator keeps of the objects that others write.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;
use ulb_crds::endpoints::Slice;
use ulb_crds::{UdpBalancer, UdpBalancerSpec, UdpBalancerStatus, is_unicast};

use super::Cached;

/// A balancer whose spec may not decode, so that its status can still say so.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = UdpBalancer)]
pub struct RawBalancer {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Debug, PartialEq)]
pub struct Balancer {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub created: Timestamp,
    /// A valid spec, or what is wrong with it.
    pub spec: Result<UdpBalancerSpec, Vec<String>>,
    pub status: UdpBalancerStatus,
}

impl Cached for Balancer {
    type Object = RawBalancer;

    fn new(RawBalancer { metadata, spec, status }: RawBalancer) -> Option<Self> {
        if metadata.deletion_timestamp.is_some() {
            return None;
        }
        let spec =
            serde_json::from_value(spec).map_err(|error| vec![format!("spec: {error}")]).and_then(|spec| {
                ulb_crds::validate(&spec)
                    .map_err(|found| found.iter().map(ToString::to_string).collect::<Vec<_>>())?;
                Ok(spec)
            });
        Some(Self {
            uid: metadata.uid?,
            resource_version: metadata.resource_version?,
            generation: metadata.generation?,
            created: metadata.creation_timestamp?.0,
            spec,
            status: serde_json::from_value(status).unwrap_or_default(),
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Service {
    pub ports: Vec<ServicePort>,
    pub cluster_addresses: Vec<IpAddr>,
    /// Where packets arrive for a Service of type LoadBalancer.
    pub ingress: Vec<IpAddr>,
}

#[derive(Debug, PartialEq)]
pub struct ServicePort {
    /// Empty for an unnamed port.
    pub name: String,
    pub number: i32,
    pub protocol: String,
}

impl Cached for Service {
    type Object = core::Service;

    fn new(service: core::Service) -> Option<Self> {
        let spec = service.spec?;
        let ports = spec.ports.into_iter().flatten().map(|port| ServicePort {
            name: port.name.unwrap_or_default(),
            number: port.port,
            protocol: port.protocol.unwrap_or_else(|| "TCP".into()),
        });
        let ingress = service.status.and_then(|status| status.load_balancer?.ingress).into_iter().flatten();
        // A proxy's own address is on no packet that reaches a node.
        let ingress = ingress.filter(|point| point.ip_mode.as_deref() != Some("Proxy"));
        Some(Self {
            ports: ports.collect(),
            cluster_addresses: addresses(spec.cluster_ips.into_iter().flatten()),
            ingress: addresses(ingress.filter_map(|point| point.ip)),
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct ServiceRanges(pub Vec<IpNet>);

impl Cached for ServiceRanges {
    type Object = ServiceCIDR;

    fn new(object: ServiceCIDR) -> Option<Self> {
        Some(Self(ranges(object.spec?.cidrs)))
    }
}

impl Cached for Slice {
    type Object = EndpointSlice;

    fn new(slice: EndpointSlice) -> Option<Self> {
        Slice::new(&slice)
    }
}

#[derive(Debug, PartialEq)]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<core::Taint>,
    /// The internal ones first.
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub ready: bool,
    /// Cordoned, or being deleted.
    pub leaving: bool,
}

impl Cached for Node {
    type Object = core::Node;

    fn new(node: core::Node) -> Option<Self> {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let listed = status.addresses.unwrap_or_default();
        let of_type = |kind| listed.iter().filter(move |a| a.type_ == kind).map(|a| a.address.clone());
        Some(Self {
            leaving: spec.unschedulable == Some(true) || node.metadata.deletion_timestamp.is_some(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
            addresses: addresses(of_type("InternalIP").chain(of_type("ExternalIP"))),
            pod_ranges: ranges(spec.pod_cidrs),
            ready: status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "True"),
        })
    }
}

/// Those that are unicast addresses, each once.
fn addresses(texts: impl Iterator<Item = String>) -> Vec<IpAddr> {
    let mut found = Vec::new();
    for address in texts.filter_map(|text| text.parse().ok()) {
        if is_unicast(address) && !found.contains(&address) {
            found.push(address);
        }
    }
    found
}

fn ranges(texts: Option<Vec<String>>) -> Vec<IpNet> {
    texts.iter().flatten().filter_map(|text| text.parse().ok()).collect()
}
