//! The schema's checks, for specs that have not passed through an API server.

mod bgp;
mod options;
mod own_ports;
mod snat;

use std::collections::HashSet;
use std::fmt::Display;
use std::hash::Hash;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

pub use self::bgp::validate_bgp_peer;
use crate::{AnnounceMode, BackendPort, NodeSelector, Operator, Port, UdpBalancerSpec, limits, refusal};

/// Each may quote a long value.
const MOST_FINDINGS: usize = 100;

/// One thing that is wrong with a spec.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    /// Such as `spec.ports[1].port`.
    pub field: String,
    pub problem: String,
}

/// Finds what is wrong with a spec. Unknown fields and values of the wrong type never get
/// here: deserializing refuses them.
pub fn validate(spec: &UdpBalancerSpec) -> Result<(), Vec<Invalid>> {
    let mut found = Findings::default();
    found.addresses(spec);
    found.ports(spec);
    found.own_ports(spec);
    found.backends(spec);
    if let Some(ranges) = &spec.source_ranges {
        found.ranges(".sourceRanges", ranges, limits::SOURCE_RANGES, refusal::NO_SOURCES);
    }
    found.options(spec);
    if spec.delivery == crate::Delivery::Redirect && spec.backends.statics.is_some() {
        found.add(".delivery", refusal::REDIRECTED_SERVERS);
    }
    if let Some(snat) = &spec.snat {
        found.snat(spec, snat);
    }
    if let Some(selector) = &spec.ingress_node_selector {
        found.selector(".ingressNodeSelector", selector);
    }
    if let Some(announce) = &spec.announce {
        found.announce(announce);
    }
    found.into_result()
}

/// Whether an address may be a VIP or a backend's.
pub fn is_unicast(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some(),
    };
    !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

/// Of any length.
fn is_dns_label(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && text.trim_matches('-') == text
}

#[derive(Default)]
struct Findings(Vec<Invalid>);

impl Findings {
    fn into_result(self) -> Result<(), Vec<Invalid>> {
        if self.0.is_empty() { Ok(()) } else { Err(self.0) }
    }

    fn add(&mut self, field: impl Display, problem: impl Display) {
        if self.0.len() < MOST_FINDINGS {
            self.0.push(Invalid { field: format!("spec{field}"), problem: problem.to_string() });
        }
    }

    fn addresses(&mut self, spec: &UdpBalancerSpec) {
        if spec.addresses.is_some() == spec.addresses_from.is_some() {
            self.add("", "set exactly one of addresses and addressesFrom");
        }
        if let Some(addresses) = &spec.addresses {
            self.length(".addresses", addresses.len(), limits::ADDRESSES);
            let mut seen = HashSet::new();
            for (i, &address) in addresses.iter().enumerate() {
                self.address(&format!(".addresses[{i}]"), address, &mut seen);
            }
        }
        if let Some(from) = &spec.addresses_from {
            if from.nodes.is_some() && spec.announce.as_ref().is_some_and(|it| it.mode != AnnounceMode::None)
            {
                self.add(".announce.mode", refusal::ANNOUNCED_NODES);
            }
            let given = [from.nodes.is_some(), from.service.is_some(), from.pool.is_some()];
            if given.into_iter().filter(|&is_set| is_set).count() != 1 {
                self.add(".addressesFrom", refusal::ONE_ADDRESS_SOURCE);
            }
            if let Some(service) = &from.service {
                self.name(".addressesFrom.service.name", &service.name);
            }
        }
    }

    fn ports(&mut self, spec: &UdpBalancerSpec) {
        self.length(".ports", spec.ports.len(), limits::PORTS);
        let (mut numbers, mut names) = (HashSet::new(), HashSet::new());
        for (i, port) in spec.ports.iter().enumerate() {
            let field = |name| format!(".ports[{i}].{name}");
            self.port(&field("port"), port.port);
            self.unique(&field("port"), port.port, &mut numbers);
            if let Some(name) = &port.name {
                self.name(&field("name"), name);
                self.unique(&field("name"), name.escape_debug().to_string(), &mut names);
            }
            match &port.backend_port {
                Some(BackendPort::Number(number)) => self.port(&field("backendPort"), *number),
                Some(BackendPort::Name(_)) if spec.backends.statics.is_some() => {
                    self.add(field("backendPort"), "static backends have no named ports: give a number");
                }
                Some(BackendPort::Name(name)) => self.name(&field("backendPort"), name),
                None => {}
            }
            if let Some(last) = port.end_port {
                // A list that is too long is refused anyway, and must not take long.
                self.port_range(i, port, last, &spec.ports[..spec.ports.len().min(limits::PORTS)]);
            }
        }
    }

    fn port_range(&mut self, index: usize, port: &Port, last: u16, all: &[Port]) {
        let field = |name| format!(".ports[{index}].{name}");
        if last < port.port {
            self.add(field("endPort"), refusal::BACKWARD_RANGE);
        }
        if port.backend_port.is_some() {
            self.add(field("backendPort"), refusal::MAPPED_RANGE);
        }
        if let Some(other) = all.iter().find(|other| port.port < other.port && other.port <= last) {
            self.add(
                field("endPort"),
                format!("the range overlaps port {}: list each port once", other.port),
            );
        }
    }

    fn backends(&mut self, spec: &UdpBalancerSpec) {
        let backends = &spec.backends;
        let given = [backends.service.is_some(), backends.services.is_some(), backends.statics.is_some()];
        if given.into_iter().filter(|is_given| *is_given).count() != 1 {
            self.add(".backends", refusal::KINDS_OF_BACKENDS);
        }
        if let Some(service) = &backends.service {
            self.name(".backends.service.name", &service.name);
        }
        if let Some(services) = &backends.services {
            self.length(".backends.services", services.len(), limits::SERVICES);
            let mut names = HashSet::new();
            for (i, service) in services.iter().enumerate() {
                let field = |name| format!(".backends.services[{i}].{name}");
                self.name(&field("name"), &service.name);
                self.unique(&field("name"), service.name.escape_debug().to_string(), &mut names);
                self.within(&field("weight"), service.weight, 0..=limits::SERVICE_WEIGHT);
            }
        }
        if let Some(servers) = &backends.statics {
            self.length(".backends.static", servers.len(), limits::STATIC_BACKENDS);
            let (mut seen, mut ids) = (HashSet::new(), [HashSet::new(), HashSet::new()]);
            let id_length = spec.connection_id.and_then(|format| format.server_id_length());
            for (i, server) in servers.iter().enumerate() {
                let field = |name| format!(".backends.static[{i}].{name}");
                self.address(&field("address"), server.address, &mut seen);
                self.within(&field("weight"), server.weight, 0..=limits::WEIGHT);
                let Some(id) = server.server_id else { continue };
                self.within(&field("serverId"), id, 0..=limits::SERVER_ID);
                self.unique(&field("serverId"), id, &mut ids[usize::from(server.address.is_ipv6())]);
                if id_length.is_some_and(|length| !crate::pods::fits(id, length)) {
                    self.add(field("serverId"), refusal::LONG_SERVER_ID);
                }
            }
        }
    }

    fn ranges(&mut self, field: &str, ranges: &[IpNet], most: usize, if_empty: &str) {
        if ranges.is_empty() {
            self.add(field, if_empty);
        }
        self.at_most(field, ranges.len(), most);
        for (i, range) in ranges.iter().enumerate() {
            let field = format!("{field}[{i}]");
            if range.addr().to_canonical() != range.addr() {
                self.add(field, format!("{range} is IPv4 written as IPv6: write it as IPv4"));
            } else if range.trunc() != *range {
                let (network, host) = (range.trunc(), IpNet::from(range.addr()));
                self.add(
                    field,
                    format!("{range} has bits set past its prefix length: write {network} or {host}"),
                );
            }
        }
    }

    fn selector(&mut self, field: &str, selector: &NodeSelector) {
        let field = &format!("{field}.matchExpressions");
        self.at_most(field, selector.match_expressions.len(), limits::SELECTOR_EXPRESSIONS);
        for (i, requirement) in selector.match_expressions.iter().enumerate() {
            if matches!(requirement.operator, Operator::In | Operator::NotIn) == requirement.values.is_empty()
            {
                self.add(
                    format!("{field}[{i}]"),
                    "In and NotIn need values, and Exists and DoesNotExist take none",
                );
            }
        }
    }

    fn address(&mut self, field: &str, address: IpAddr, seen: &mut HashSet<IpAddr>) {
        if !is_unicast(address) {
            let kinds = "unspecified, loopback, link-local, multicast, broadcast or IPv4-mapped";
            self.add(field, format!("{address} must be a unicast address: not {kinds}"));
        }
        self.unique(field, address, seen);
    }

    fn port(&mut self, field: &str, port: u16) {
        self.within(field, port, 1..=u16::MAX);
    }

    fn within<T: Display + PartialOrd>(&mut self, field: &str, value: T, range: RangeInclusive<T>) {
        if !range.contains(&value) {
            self.add(field, format!("must be from {} to {}", range.start(), range.end()));
        }
    }

    fn name(&mut self, field: &str, name: &str) {
        if name.len() > limits::NAME_LENGTH || !is_dns_label(name) {
            let most = limits::NAME_LENGTH;
            self.add(
                field,
                format!("{name:?} must be 1 to {most} lower-case letters, digits and inner hyphens"),
            );
        }
    }

    fn unique<T: Display + Eq + Hash>(&mut self, field: &str, value: T, seen: &mut HashSet<T>) {
        if let Some(value) = seen.replace(value) {
            self.add(field, format!("{value} is listed twice: remove one"));
        }
    }

    fn length(&mut self, field: &str, length: usize, most: usize) {
        if length == 0 {
            self.add(field, "needs at least one item");
        }
        self.at_most(field, length, most);
    }

    fn at_most(&mut self, field: &str, length: usize, most: usize) {
        if length > most {
            self.add(field, format!("has {length} items, and may have at most {most}"));
        }
    }
}
