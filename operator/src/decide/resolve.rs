//! Fills in what a spec leaves to the cluster: addresses, ingress nodes and the Service's ports.

use std::collections::HashMap;
use std::net::IpAddr;

use ulb_crds::config::{BackendsConfig, BalancerConfig, PortTarget};
use ulb_crds::{BackendPort, Identity, UdpBalancerSpec, limits};

use super::fleet::Fleet;
use super::{Fault, some_of};
use crate::settings::Settings;
use crate::world::{Key, Service, World};

/// A config, and what it lacks. It runs all the same, so that its associations last.
#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub config: BalancerConfig,
    pub address_fault: Option<Fault>,
    pub service_fault: Option<Fault>,
}

pub struct Resolver<'a> {
    world: &'a World,
    settings: &'a Settings,
    fleet: &'a Fleet,
    node_by_address: HashMap<IpAddr, &'a str>,
}

impl<'a> Resolver<'a> {
    pub fn new(world: &'a World, settings: &'a Settings, fleet: &'a Fleet) -> Self {
        let nodes = world.nodes.iter();
        let node_by_address =
            nodes.flat_map(|(key, node)| node.addresses.iter().map(|&a| (a, key.name.as_str()))).collect();
        Self { world, settings, fleet, node_by_address }
    }

    pub fn resolve(&self, identity: Identity<'_>, spec: &UdpBalancerSpec) -> Resolved {
        let mut config = BalancerConfig::from_spec(identity, spec);
        config.ingress_nodes = spec.ingress_node_selector.as_ref().map(|selector| {
            let nodes = self.world.nodes.iter().filter(|(_, node)| selector.matches(&node.labels));
            nodes.map(|(key, _)| key.name.clone()).collect()
        });
        let address_fault = spec.addresses_from.as_ref().and_then(|from| match &from.service {
            Some(service) => self.take_service_addresses(&mut config, &service.name).err(),
            None => self.take_node_addresses(&mut config).err(),
        });
        let service_fault = spec
            .backends
            .service
            .as_ref()
            .and_then(|service| self.name_ports(&mut config, spec, &service.name));
        Resolved { config: self.finish(config), address_fault, service_fault }
    }

    /// An earlier config, less the addresses that their node or Service has since given up.
    pub fn carry_over(&self, last: &BalancerConfig, vni: u32) -> Option<Resolved> {
        let mut config = BalancerConfig { vni, ..last.clone() };
        config.addresses.retain(|address| {
            let lends =
                |name: &str| self.service(&last.namespace, name).is_some_and(|s| s.ingress.contains(address));
            let has = |node: &String| self.node_by_address.get(address) == Some(&node.as_str());
            last.address_service.as_deref().is_none_or(lends)
                && last.address_owners.get(address).is_none_or(has)
        });
        let any_left = !config.addresses.is_empty();
        any_left.then(|| Resolved { config: self.finish(config), address_fault: None, service_fault: None })
    }

    fn finish(&self, mut config: BalancerConfig) -> BalancerConfig {
        let owner = |&address| Some((address, (*self.node_by_address.get(&address)?).to_owned()));
        config.address_owners = config.addresses.iter().filter_map(owner).collect();
        if let BackendsConfig::Service { outside_ranges, .. } = &mut config.backends {
            *outside_ranges =
                self.settings.grant(&config.namespace).map(|grant| grant.static_backends.clone());
        }
        config.with_revision()
    }

    fn service(&self, namespace: &str, name: &str) -> Option<&'a Service> {
        self.world.services.get(&Key::new(namespace, name))
    }

    fn take_service_addresses(&self, config: &mut BalancerConfig, name: &str) -> Result<(), Fault> {
        config.address_service = Some(name.to_owned());
        let service = self.service(&config.namespace, name);
        config.addresses = service.iter().flat_map(|s| &s.ingress).take(limits::ADDRESSES).copied().collect();
        let problem = match service {
            None => "does not exist. Create it with type LoadBalancer, or correct spec.addressesFrom",
            Some(_) if config.addresses.is_empty() => {
                "has no address in status.loadBalancer. Check that its type is LoadBalancer and that MetalLB or \
                 the cloud has served it. Behind a host name or a proxy, use addressesFrom.nodes"
            }
            Some(_) => return Ok(()),
        };
        Err(Fault::new("NoAddresses", format!("Service {}/{name} {problem}.", config.namespace)))
    }

    fn take_node_addresses(&self, config: &mut BalancerConfig) -> Result<(), Fault> {
        for (Key { name, .. }, node) in self.world.nodes.iter() {
            if self.fleet.contains(name)
                && config.ingress_nodes.as_ref().is_none_or(|nodes| nodes.contains(name))
            {
                let first = |ipv6| node.addresses.iter().find(|address| address.is_ipv6() == ipv6);
                // Nodes behind one NAT share an address, which must be listed once.
                let is_own = |address: &&IpAddr| self.node_by_address.get(*address) == Some(&name.as_str());
                config.addresses.extend([false, true].into_iter().filter_map(first).filter(is_own));
            }
        }
        if config.addresses.is_empty() {
            let message = "No node with an agent and an address matches. Label a node to match \
                           spec.ingressNodeSelector, or change it.";
            return Err(Fault::new("NoAddresses", message));
        }
        Ok(())
    }

    /// EndpointSlices know a port by the Service's name for it.
    fn name_ports(&self, config: &mut BalancerConfig, spec: &UdpBalancerSpec, name: &str) -> Option<Fault> {
        let key = Key::new(&config.namespace, name);
        let service = self.world.services.get(&key);
        let mut fault = None;
        for (resolved, port) in config.ports.iter_mut().zip(&spec.ports) {
            let target = match service {
                Some(service) if port.end_port.is_some() => range_start(&key, service, port.port),
                _ => slice_port(&key, service, &port.backend_port_or_default()),
            };
            resolved.target = target.unwrap_or_else(|found| {
                fault.get_or_insert(found);
                PortTarget::missing()
            });
        }
        fault
    }
}

/// A range needs no port of the Service's, but agents keep no EndpointSlice that has no UDP port.
fn range_start(key: &Key, service: &Service, first: u16) -> Result<PortTarget, Fault> {
    if service.ports.iter().any(|port| port.protocol == "UDP") {
        return Ok(PortTarget::Number(first));
    }
    let message =
        format!("Service {key} has no UDP port. Give it any one, such as {first}, with protocol: UDP.");
    Err(Fault::new("PortNotFound", message))
}

fn slice_port(key: &Key, service: Option<&Service>, wanted: &BackendPort) -> Result<PortTarget, Fault> {
    let Some(service) = service else {
        let message =
            format!("Service {key} does not exist. Create it, or correct spec.backends.service.name.");
        return Err(Fault::new("ServiceNotFound", message));
    };
    let matching = service.ports.iter().filter(|port| match wanted {
        BackendPort::Number(number) => port.number == i32::from(*number),
        BackendPort::Name(name) => port.name == *name,
    });
    let message = match matching.max_by_key(|port| port.protocol == "UDP") {
        Some(port) if port.protocol == "UDP" => return Ok(PortTarget::SlicePort(port.name.clone())),
        Some(port) => format!(
            "Service {key} has port {wanted} only for {}. Give it that port with protocol: UDP.",
            port.protocol
        ),
        None => {
            let udp =
                service.ports.iter().filter(|port| port.protocol == "UDP").map(|port| match &*port.name {
                    "" => port.number.to_string(),
                    name => format!("{} ({name})", port.number),
                });
            let remedy = match some_of(udp, ", ").as_str() {
                "" => String::new(),
                ports => format!(", or set backendPort to one of its UDP ports: {ports}"),
            };
            format!("Service {key} has no port {wanted}. Add it with protocol: UDP{remedy}.")
        }
    };
    Err(Fault::new("PortNotFound", message))
}
