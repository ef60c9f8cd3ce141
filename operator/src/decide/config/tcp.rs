//! What kube-proxy serves on a balancer's addresses. Clients may try a TCP port there in vain, since DNS and SIP fall
//! back to TCP on the same number.

use std::collections::HashSet;
use std::net::IpAddr;

use ulb_crds::FaultReason;
use ulb_crds::config::{BalancerConfig, PortTarget};
use ulb_crds::endpoints::ServiceKey;

use crate::decide::fault::Fault;
use crate::world::{BalancerId, Kind, World};

/// The addresses and TCP ports that kube-proxy serves to outside clients.
pub struct ServedTcp(HashSet<(IpAddr, i32)>);

impl ServedTcp {
    pub fn new(world: &World) -> Self {
        let frontends = world.services.values().flat_map(|service| {
            let addresses = service.ingress.iter().chain(&service.external_addresses);
            addresses.flat_map(|&address| service.tcp_ports().map(move |port| (address, port)))
        });
        Self(frontends.collect())
    }

    /// A node's own address is left out, since anything may listen there.
    pub fn check(&self, config: &BalancerConfig, world: &World) -> Option<Fault> {
        let floating = || config.addresses.iter().filter(|it| !config.address_owners.contains_key(it));
        config.weighted_services().iter().find_map(|backend| {
            let service = world.service(&backend.key())?;
            let (port, address) = config.ports.iter().zip(&backend.targets).find_map(|(port, target)| {
                let PortTarget::SlicePort(name) = target else { return None };
                let number = service.ports.iter().find(|it| it.name == *name)?.number;
                service.tcp_ports().find(|&tcp| tcp == number)?;
                Some((port.port, floating().find(|&&address| !self.0.contains(&(address, port.port.into())))?))
            })?;
            let message = format!(
                "Service {}/{} has TCP beside UDP, but nothing serves TCP port {port} of {address}. To serve both, \
                 give the Service type LoadBalancer and loadBalancerClass ulb.dev/ulb, and name it in \
                 spec.addressesFrom.service.",
                backend.namespace, backend.name
            );
            Some(Fault::new(FaultReason::TcpNotServed, message))
        })
    }
}

/// Whether the balancer is a Service's, and kube-proxy has an endpoint for one of its TCP or SCTP ports.
pub fn has_backends(BalancerId { kind, key, .. }: &BalancerId, world: &World) -> bool {
    let service = ServiceKey { namespace: key.namespace.clone(), name: key.name.clone() };
    *kind == Kind::Service && world.slices_of(&service).any(|slice| slice.serves_other_ports)
}
