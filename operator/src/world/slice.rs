//! What the operator keeps of an EndpointSlice.

use k8s_openapi::api::discovery::v1::EndpointSlice;
use ulb_crds::endpoints::{EndpointHealth, ServiceKey, Slice};

use super::cache::Cached;

#[derive(Debug, PartialEq)]
pub struct CachedSlice {
    pub service: ServiceKey,
    /// `None` if it has no UDP port, as most slices of a cluster don't.
    pub udp: Option<Slice>,
    /// The nodes with an endpoint that serves, in any protocol. `externalTrafficPolicy: Local` needs them.
    pub nodes: Vec<(EndpointHealth, String)>,
    /// Whether it has a TCP or SCTP port, and an endpoint that serves.
    pub serves_other_ports: bool,
}

impl Cached for CachedSlice {
    type Object = EndpointSlice;

    fn new(slice: EndpointSlice) -> Option<Self> {
        let (service, udp) = (ServiceKey::of_slice(&slice)?, Slice::new(&slice));
        let serves_other_ports =
            slice.ports.iter().flatten().any(|port| port.protocol.as_deref() != Some("UDP"))
                && slice.endpoints.iter().any(|it| EndpointHealth::of(it) != EndpointHealth::NotServing);
        let endpoints = slice.endpoints.into_iter();
        let mut nodes: Vec<_> =
            endpoints.filter_map(|it| Some((EndpointHealth::of(&it), it.node_name?))).collect();
        nodes.retain(|(health, _)| *health != EndpointHealth::NotServing);
        nodes.sort_unstable();
        nodes.dedup();
        nodes.shrink_to_fit();
        Some(Self { service, udp, nodes, serves_other_ports })
    }
}
