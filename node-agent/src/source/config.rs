//! Converts a `BalancerConfig`, which both sources produce, into the core's `Balancer`.

use ulb_core::desired::{
    Affinity, Algorithm, Backend, BackendList, BackendState, Balancer, HealthCheck, HealthSettings, Limits,
    Place, PortBlocks, PortRange, Probe, ReplyPath, Service, ServiceSet, Split, Vip,
};

use ulb_crds::config::{
    BackendsConfig, BalancerConfig, HealthCheckConfig, PortConfig, PortTarget, WeightedService,
};
use ulb_crds::{ConnectionId, Dtls, ProbeProtocol, limits};
use ulb_layout::connection_id::{IdFormat, IdProtocol, MAX_SERVER_ID_LENGTH};

const _: () = assert!(
    limits::SERVER_ID_LENGTH == MAX_SERVER_ID_LENGTH
        && limits::ASSOCIATIONS == ulb_layout::MAX_ASSOCIATIONS
        && limits::SNAT_RANGES << limits::SNAT_HOST_BITS == ulb_layout::snat::MAX_ADDRESSES
        && limits::MOVES_PER_SECOND as i64 == *ulb_verbs::Rebalance::RATES.end()
        && limits::PORTS == ulb_layout::MAX_PORTS
        && limits::SERVICES == ServiceSet::CAPACITY
);

/// The balancer with its static backends, if it has any. `node` is `None` on a single host.
pub fn balancer(config: &BalancerConfig, node: Option<&str>) -> Balancer {
    let is_ingress_node =
        node.zip(config.ingress_nodes.as_ref()).is_none_or(|(node, all)| all.contains(node));
    let vips = config.addresses.iter().chain(&config.snat_addresses).map(|&address| {
        let ingress = match config.address_owners.get(&address) {
            Some(owner) => is_ingress_node && Some(owner.as_str()) == node,
            // MetalLB and its like know nothing of the selector, and may bring a Service's address to any node.
            None => {
                is_ingress_node
                    || config.address_service.is_some() && !config.announce && config.routing.is_none()
            }
        };
        Vip { address, ingress }
    });
    let proxy_protocol = config.proxy_protocol.is_some();
    Balancer {
        uid: config.uid.clone(),
        namespace: config.namespace.clone(),
        name: config.name.clone(),
        revision: config.revision.clone(),
        vni: config.vni,
        vips: vips.collect(),
        snat: config.snat_addresses.clone(),
        ports: config.ports.iter().map(port_range).collect(),
        own_ports: config.ports.iter().filter_map(port_blocks).collect(),
        takes_over: config.takes_over.clone(),
        ingress_nodes: config.ingress_nodes.clone(),
        vip_owners: config.address_owners.values().cloned().collect(),
        announce: config.announce,
        force_announce: config.force_announce,
        routing: config.routing.as_ref().map(super::routing::routing),
        bgp_nodes: None,
        has_other_backends: config.has_other_backends,
        algorithm: match config.algorithm {
            ulb_crds::Algorithm::Maglev => Algorithm::Maglev,
            ulb_crds::Algorithm::RoundRobin => Algorithm::RoundRobin,
            ulb_crds::Algorithm::LeastAssociations => Algorithm::LeastAssociations,
        },
        affinity: match config.affinity_by {
            ulb_crds::AffinityBy::AddressAndPort => Affinity::AddressAndPort,
            ulb_crds::AffinityBy::Address => Affinity::Address,
            ulb_crds::AffinityBy::None => Affinity::None,
        },
        affinity_generation: config.affinity_generation.unwrap_or_default().unsigned_abs(),
        source_ranges: config.source_ranges.clone(),
        server_initiated: config.server_initiated.clone(),
        idle_timeout: config.idle_timeout,
        rebalance_rate: config.rebalance.map(|rebalance| rebalance.clients_per_second),
        limits: Limits {
            associations: config.limits.associations,
            new_clients_per_second: config.limits.new_clients_per_second,
            client_packets_per_second: config.client_limits.map(|limits| limits.packets_per_second),
        },
        reply_path: match config.reply_path {
            ulb_crds::ReplyPath::Direct => ReplyPath::Direct,
            ulb_crds::ReplyPath::ViaIngress => ReplyPath::ViaIngress,
        },
        redirects: config.delivery == ulb_crds::Delivery::Redirect,
        proxy_protocol,
        connection_id: connection_id(config.connection_id),
        health_check: config.health_check.as_ref().map(|check| health_check(check, proxy_protocol)),
        health: health(config, node),
        backends: static_backends(config),
        split: split(config),
        awaits_backends: false,
    }
}

fn port_range(port: &PortConfig) -> PortRange {
    PortRange { first: port.port, last: *port.range().end() }
}

fn port_blocks(port: &PortConfig) -> Option<PortBlocks> {
    port.blocks().and(port.ports_per_backend).map(|size| PortBlocks { range: port_range(port), size })
}

fn static_backends(config: &BalancerConfig) -> BackendList {
    let BackendsConfig::Static(servers) = &config.backends else { return BackendList::default() };
    let ports = config.ports.iter().map(|port| match port.target {
        PortTarget::Number(number) => Some(number),
        PortTarget::SlicePort(_) => None,
    });
    let backends = servers.iter().map(|server| Backend {
        identity: server.address.to_string(),
        name: server.address.to_string(),
        address: server.address,
        place: Place::Outside,
        state: BackendState::Ready,
        ports: ports.clone().collect(),
        weight: server.weight,
        services: ServiceSet::EMPTY,
        server_id: server.server_id,
        holder: None,
    });
    backends.collect()
}

fn split(config: &BalancerConfig) -> Option<Split> {
    let BackendsConfig::Services { ref services, dropped_weight, drops_unserved, .. } = config.backends
    else {
        return None;
    };
    let service = |WeightedService { namespace, name, weight, .. }: &WeightedService| Service {
        name: if *namespace == config.namespace { name.clone() } else { format!("{namespace}/{name}") },
        weight: *weight,
    };
    Some(Split { services: services.iter().map(service).collect(), dropped_weight, drops_unserved })
}

fn connection_id(ConnectionId { dtls, quic, quic_lb, wire_guard }: ConnectionId) -> Option<IdFormat> {
    let dtls = dtls.map(|Dtls { length, server_id_length }| match server_id_length {
        Some(server_id_length) => {
            IdFormat { protocol: IdProtocol::DTLS, length, server_id_length, config_id: 0 }
        }
        None => IdFormat::learned(IdProtocol::STOCK_DTLS, length),
    });
    let quic = quic.map(|quic| IdFormat::learned(IdProtocol::STOCK_QUIC, quic.length));
    dtls.or(quic).or(wire_guard.map(|_| IdFormat::WIREGUARD)).or(quic_lb.map(|quic| IdFormat {
        protocol: IdProtocol::QUIC_LB,
        length: quic.length(),
        server_id_length: quic.server_id_length,
        config_id: quic.config_id,
    }))
}

fn health(config: &BalancerConfig, node: Option<&str>) -> HealthSettings {
    let verdict = config.health.as_ref();
    HealthSettings {
        probes_servers: node.is_none() || verdict.is_some_and(|verdict| verdict.prober.as_deref() == node),
        hold_for: config.hold_for.unwrap_or_default(),
        declared_failing: verdict.map(|verdict| verdict.failing()).unwrap_or_default(),
    }
}

fn health_check(config: &HealthCheckConfig, proxy_protocol: bool) -> HealthCheck {
    HealthCheck {
        probe: match config.protocol {
            ProbeProtocol::CoapPing => Probe::CoapPing,
            ProbeProtocol::Dns => Probe::Dns,
            ProbeProtocol::Stun => Probe::Stun,
            ProbeProtocol::Custom => {
                Probe::Custom { send: config.send.clone(), expect: config.expect.clone() }
            }
        },
        port: config.port,
        interval: config.interval,
        timeout: config.timeout,
        failure_threshold: config.failure_threshold,
        proxy_protocol,
    }
}
