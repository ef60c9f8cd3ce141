//! From a valid spec to the config that agents read. The operator and standalone mode share this.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::time::Duration;

use siphasher::sip::SipHasher13;

use crate::config::{
    self, BackendsConfig, BalancerConfig, HealthCheckConfig, PortConfig, PortTarget, StaticConfig,
    WeightedService,
};
use crate::pods::Pods;
use crate::{BackendPort, Backends, HealthCheck, Payload, StaticBackend, UdpBalancerSpec};

/// Which balancer a config is for.
#[derive(Clone, Copy, Debug)]
pub struct BalancerIdentity<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub generation: i64,
    pub vni: u32,
}

impl BalancerConfig {
    /// The whole config of a spec that has `addresses`, static backends and no node selector.
    pub fn from_spec(identity: BalancerIdentity<'_>, spec: &UdpBalancerSpec) -> Self {
        Self::draft(identity, spec).with_revision()
    }

    /// All that a valid spec says by itself. The result has no revision yet.
    ///
    /// The rest depends on a cluster, so the operator fills it in: the addresses of `addressesFrom`, the
    /// ingress nodes, the pods, and the Service's name for each port that is given by number.
    pub fn draft(identity: BalancerIdentity<'_>, spec: &UdpBalancerSpec) -> Self {
        let ports = spec.ports.iter().map(|port| PortConfig {
            port: port.port,
            end_port: port.end_port,
            ports_per_backend: port.ports_per_backend,
            target: match port.backend_port_or_default() {
                BackendPort::Number(number) => PortTarget::Number(number),
                BackendPort::Name(name) => PortTarget::SlicePort(name),
            },
        });
        let ports: Vec<_> = ports.collect();
        let backends = backends(&spec.backends, identity.namespace, &ports);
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
            takes_over: None,
            ports,
            backends,
            algorithm: spec.algorithm,
            affinity_by: spec.affinity.by,
            affinity_generation: None,
            source_ranges: spec.source_ranges.clone(),
            ingress_nodes: None,
            announce: spec.announces(),
            force_announce: spec.announce.as_ref().is_some_and(|announce| announce.force),
            routing: spec.announce.as_ref().and_then(crate::Announce::routing),
            has_other_backends: false,
            server_initiated: spec.server_initiated.iter().flat_map(|given| &given.to).copied().collect(),
            idle_timeout: spec.affinity.idle_timeout.map(Duration::from),
            hold_for: spec.affinity.hold_for.map(Duration::from).filter(|time| !time.is_zero()),
            rebalance: spec.affinity.rebalance,
            limits: spec.limits.and_then(|limits| limits.per_node).unwrap_or_default(),
            client_limits: spec.limits.and_then(|limits| limits.per_client),
            reply_path: spec.reply_path,
            delivery: spec.delivery,
            snat_addresses: spec.snat.iter().flat_map(crate::Snat::each_address).collect(),
            proxy_protocol: spec.proxy_protocol,
            connection_id: spec.connection_id.unwrap_or_default(),
            health_check: spec.health_check.as_ref().map(health_check),
            health: None,
            pods: Pods::default(),
        }
    }

    /// Finishes a draft, and sets `revision` from the other fields.
    #[must_use]
    pub fn with_revision(mut self) -> Self {
        for port in &mut self.ports {
            port.end_port = port.end_port.filter(|&last| last > port.port);
        }
        self.revision.clear();
        let (health, pods) = (self.health.take(), std::mem::take(&mut self.pods));
        let mut digest = SipHasher13::new();
        digest.write(&serde_json::to_vec(&self).expect("every map in a config has keys that JSON can hold"));
        self.revision = format!("{:016x}", digest.finish());
        Self { health, pods, ..self }
    }
}

fn backends(backends: &Backends, namespace: &str, ports: &[PortConfig]) -> BackendsConfig {
    if let Some(service) = &backends.service {
        return BackendsConfig::Service { name: service.name.clone(), outside_ranges: None };
    }
    if let Some(services) = &backends.services {
        let services = services.iter().map(|service| WeightedService {
            namespace: namespace.to_owned(),
            name: service.name.clone(),
            weight: service.weight,
            targets: ports.iter().map(|port| port.target.clone()).collect(),
        });
        return BackendsConfig::Services {
            services: services.collect(),
            dropped_weight: 0,
            drops_unserved: false,
            outside_ranges: None,
        };
    }
    let server = |&StaticBackend { address, weight, server_id }| StaticConfig { address, weight, server_id };
    BackendsConfig::Static(backends.statics.iter().flatten().map(server).collect())
}

fn health_check(check: &HealthCheck) -> HealthCheckConfig {
    let bytes = |payload: &Option<Payload>| payload.as_ref().and_then(Payload::bytes).unwrap_or_default();
    HealthCheckConfig {
        protocol: check.protocol,
        port: check.port,
        interval: check.interval.into(),
        timeout: check.timeout_or_default(),
        failure_threshold: check.failure_threshold,
        send: bytes(&check.send),
        expect: bytes(&check.expect),
    }
}
