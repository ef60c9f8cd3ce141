//! From a valid spec to the config that agents read. The operator and standalone mode share this.

use std::collections::BTreeMap;
use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use crate::config::{self, BackendsConfig, BalancerConfig, PortConfig, PortTarget, StaticConfig};
use crate::{BackendPort, UdpBalancerSpec};

/// Which balancer a config is for.
#[derive(Clone, Copy, Debug)]
pub struct Identity<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub generation: i64,
    pub vni: u32,
}

impl BalancerConfig {
    /// All that a valid spec says by itself, which is all there is to one with `addresses`, static
    /// backends and no node selector.
    ///
    /// The rest takes a cluster, so the operator fills it in: the addresses of `addressesFrom`, the
    /// ingress nodes, and the Service's name for each port that is given by number.
    pub fn from_spec(identity: Identity<'_>, spec: &UdpBalancerSpec) -> Self {
        let ports = spec.ports.iter().map(|port| PortConfig {
            port: port.port,
            target: match port.backend_port_or_default() {
                BackendPort::Number(number) => PortTarget::Number(number),
                BackendPort::Name(name) => PortTarget::SlicePort(name),
            },
        });
        let servers = spec.backends.statics.iter().flatten();
        let backends = match &spec.backends.service {
            Some(service) => BackendsConfig::Service { name: service.name.clone(), outside_ranges: None },
            None => BackendsConfig::Static(
                servers.map(|server| StaticConfig { address: server.address }).collect(),
            ),
        };
        Self {
            version: config::VERSION,
            uid: identity.uid.to_owned(),
            namespace: identity.namespace.to_owned(),
            name: identity.name.to_owned(),
            generation: identity.generation,
            revision: String::new(),
            vni: identity.vni,
            addresses: spec.addresses.clone().unwrap_or_default(),
            address_owners: BTreeMap::new(),
            address_service: None,
            ports: ports.collect(),
            backends,
            algorithm: spec.algorithm,
            affinity_by: spec.affinity.by,
            source_ranges: spec.source_ranges.clone(),
            ingress_nodes: None,
        }
        .with_revision()
    }

    /// Sets `revision` from the other fields.
    #[must_use]
    pub fn with_revision(mut self) -> Self {
        self.revision.clear();
        let mut digest = SipHasher13::new();
        digest.write(&serde_json::to_vec(&self).expect("every map in a config has keys that JSON can hold"));
        self.revision = format!("{:016x}", digest.finish());
        self
    }
}
