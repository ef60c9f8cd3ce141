//! A Service's backends, merged from its EndpointSlices by the rules of that API.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::discovery::v1 as api;

use crate::config::PortTarget;

/// Names the Service that a slice belongs to.
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// The label and value of the slices that Kubernetes makes from a Service's selector.
const FROM_SELECTOR: (&str, &str) =
    ("endpointslice.kubernetes.io/managed-by", "endpointslice-controller.k8s.io");

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceKey {
    pub namespace: String,
    pub name: String,
}

impl ServiceKey {
    pub fn of_slice(slice: &api::EndpointSlice) -> Option<Self> {
        let name = slice.metadata.labels.as_ref()?.get(SERVICE_LABEL)?.clone();
        Some(Self { namespace: slice.metadata.namespace.clone()?, name })
    }
}

/// The little that ulb needs of an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: ServiceKey,
    pub endpoints: Vec<Endpoint>,
}

/// A pod or an outside server, in one address family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    /// `None` for an outside server.
    pub pod: Option<Arc<Pod>>,
    pub health: EndpointHealth,
    pub terminating: bool,
    /// Whether the listing only repeats a pod's status. Whoever else writes a slice may have reasons of their own.
    pub follows_its_pod: bool,
    /// UDP ports by name, shared by the endpoints of a slice.
    ports: Arc<Vec<(String, u16)>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub uid: String,
    pub name: String,
    pub node: String,
}

/// The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EndpointHealth {
    /// Ready, and not terminating.
    Ready,
    /// Serving, but unready or terminating.
    Draining,
    NotServing,
}

impl EndpointHealth {
    pub fn of(endpoint: &api::Endpoint) -> Self {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let ready = conditions.ready.unwrap_or(true);
        // `publishNotReadyAddresses` forces `ready`, even for a pod that is terminating.
        if ready && conditions.terminating != Some(true) {
            Self::Ready
        } else if conditions.serving.unwrap_or(ready) {
            Self::Draining
        } else {
            Self::NotServing
        }
    }
}

/// What makes two endpoints the same one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EndpointId {
    Pod { uid: String, ipv6: bool },
    Outside(IpAddr),
}

impl Slice {
    /// `None` for a slice that can hold no backend: of no Service, of names, or with no UDP port.
    pub fn new(slice: &api::EndpointSlice) -> Option<Self> {
        let ipv6 = match slice.address_type.as_str() {
            "IPv4" => false,
            "IPv6" => true,
            _ => return None,
        };
        let ports: Arc<Vec<_>> = Arc::new(slice.ports.iter().flatten().filter_map(udp_port).collect());
        if ports.is_empty() {
            return None;
        }
        let (service, labels) = (ServiceKey::of_slice(slice)?, slice.metadata.labels.as_ref()?);
        let follows_pods = labels.get(FROM_SELECTOR.0).is_some_and(|manager| manager == FROM_SELECTOR.1);
        let endpoints = slice.endpoints.iter().filter_map(|it| Endpoint::new(it, &ports, follows_pods));
        Some(Self { service, endpoints: endpoints.filter(|e| e.address.is_ipv6() == ipv6).collect() })
    }
}

fn udp_port(port: &api::EndpointPort) -> Option<(String, u16)> {
    let number = u16::try_from(port.port?).ok().filter(|&number| number != 0)?;
    (port.protocol.as_deref() == Some("UDP")).then(|| (port.name.clone().unwrap_or_default(), number))
}

impl Endpoint {
    fn new(endpoint: &api::Endpoint, ports: &Arc<Vec<(String, u16)>>, follows_its_pod: bool) -> Option<Self> {
        Some(Self {
            // The API gives the further addresses no meaning.
            address: endpoint.addresses.first()?.parse().ok()?,
            pod: Pod::new(endpoint).map(Arc::new),
            health: EndpointHealth::of(endpoint),
            terminating: endpoint.conditions.as_ref().is_some_and(|it| it.terminating == Some(true)),
            follows_its_pod,
            ports: Arc::clone(ports),
        })
    }

    pub fn identity(&self) -> EndpointId {
        match &self.pod {
            Some(pod) => EndpointId::Pod { uid: pod.uid.clone(), ipv6: self.address.is_ipv6() },
            None => EndpointId::Outside(self.address),
        }
    }

    /// Its health if its pod's node vouches for it.
    pub fn health_if_serving(&self) -> EndpointHealth {
        if self.terminating { EndpointHealth::Draining } else { EndpointHealth::Ready }
    }

    /// The endpoint's number for the Service's UDP port of this name, which is empty for an unnamed port.
    pub fn port(&self, name: &str) -> Option<u16> {
        self.ports.iter().find(|(known, _)| known == name).map(|&(_, number)| number)
    }

    /// Its number for one of a balancer's ports.
    pub fn port_for(&self, target: &PortTarget) -> Option<u16> {
        match target {
            PortTarget::SlicePort(name) => self.port(name),
            PortTarget::Number(number) => Some(*number),
        }
    }

    /// Whether a balancer may send to this endpoint. A pod needs no grant, and `None` grants every address.
    pub fn is_granted(&self, outside_ranges: Option<&[IpNet]>) -> bool {
        self.pod.is_some()
            || outside_ranges.is_none_or(|ranges| ranges.iter().any(|range| range.contains(&self.address)))
    }

    /// Joins two listings of one endpoint. Either may be stale, so the one that keeps it in service wins.
    pub fn merge_listing(&mut self, other: &Self) {
        let rank = |e: &Self| (e.health, e.address, Arc::clone(&e.ports));
        let mut other = other.clone();
        if rank(&other) < rank(self) {
            std::mem::swap(self, &mut other);
        }
        for port in other.ports.iter() {
            if self.port(&port.0).is_none() {
                Arc::make_mut(&mut self.ports).push(port.clone());
            }
        }
        // A pod never stops terminating, so there the listing that says so is the newer one.
        self.terminating |= other.terminating;
        if self.terminating {
            self.health = self.health.max(EndpointHealth::Draining);
        }
    }
}

impl Pod {
    fn new(endpoint: &api::Endpoint) -> Option<Self> {
        let target = endpoint.target_ref.as_ref().filter(|target| target.kind.as_deref() == Some("Pod"))?;
        Some(Self {
            uid: target.uid.clone().filter(|uid| !uid.is_empty())?,
            name: target.name.clone().unwrap_or_default(),
            node: endpoint.node_name.clone().filter(|node| !node.is_empty())?,
        })
    }
}

/// The endpoints in the slices of one Service, each once. A dual-stack pod is two of them.
pub fn merge<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> BTreeMap<EndpointId, Endpoint> {
    merge_endpoints(slices.into_iter().flat_map(|slice| &slice.endpoints))
}

pub fn merge_endpoints<'a>(listed: impl Iterator<Item = &'a Endpoint>) -> BTreeMap<EndpointId, Endpoint> {
    let mut merged = BTreeMap::new();
    for endpoint in listed {
        match merged.entry(endpoint.identity()) {
            Entry::Vacant(entry) => drop(entry.insert(endpoint.clone())),
            Entry::Occupied(mut entry) => entry.get_mut().merge_listing(endpoint),
        }
    }
    merged
}

#[cfg(test)]
mod tests;
