//! The rules by which the API server refuses a bad spec. [`crate::validate`] makes the same checks.
//!
//! The API server prices a CEL rule at its worst case, so every list and string that one reads has
//! a bound.

mod bgp;
mod options;
mod own_ports;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

pub use self::bgp::*;
pub use self::options::*;
use crate::{limits, refusal};

const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
/// The longest way to write an IPv6 address.
const ADDRESS_LENGTH: usize = 45;

fn set(schema: &mut Schema, keywords: Value) {
    if let Value::Object(keywords) = keywords {
        schema.ensure_object().extend(keywords);
    }
}

fn rules(schema: &mut Schema, rules: &[(&str, &str)]) {
    if let Value::Array(all) = schema.ensure_object().entry("x-kubernetes-validations").or_insert(json!([])) {
        all.extend(rules.iter().map(|(rule, message)| json!({"rule": rule, "message": message})));
    }
}

pub fn spec_rules(schema: &mut Schema) {
    rules(
        schema,
        &[
            (
                "has(self.addresses) != has(self.addressesFrom)",
                "set exactly one of addresses and addressesFrom",
            ),
            (
                "!has(self.backends.static) || \
                 self.ports.all(p, !has(p.backendPort) || type(p.backendPort) == int)",
                "static backends have no named ports: give each backendPort as a number",
            ),
            (
                "!has(self.announce) || self.announce.mode == 'None' || \
                 !has(self.addressesFrom) || !has(self.addressesFrom.nodes)",
                refusal::ANNOUNCED_NODES,
            ),
            (
                "!has(self.affinity) || self.affinity.by != 'None' || !(has(self.serverInitiated) || \
                 has(self.limits) && has(self.limits.perNode) || has(self.connectionId) || \
                 has(self.affinity.idleTimeout) || has(self.affinity.holdFor))",
                refusal::NO_AFFINITY,
            ),
            (
                "!has(self.affinity) || self.affinity.by != 'None' || \
                 self.algorithm != 'LeastAssociations' && !has(self.affinity.rebalance)",
                refusal::NOTHING_TO_LEVEL,
            ),
            (
                "!has(self.backends.static) || !has(self.affinity) || !has(self.affinity.holdFor)",
                refusal::HELD_SERVERS,
            ),
            ("!has(self.backends.static) || self.delivery != 'Redirect'", refusal::REDIRECTED_SERVERS),
            ("!has(self.snat) || has(self.addresses) && has(self.backends.static)", refusal::SNAT_SOURCES),
            (
                "!has(self.snat) || !has(self.connectionId) && !has(self.serverInitiated) && \
                 (!has(self.affinity) || self.affinity.by == 'AddressAndPort')",
                refusal::SNAT_OPTIONS,
            ),
            (
                "!has(self.snat) || !has(self.addresses) || [true, false].all(v6, \
                 self.addresses.exists(a, a.contains(':') == v6) == self.snat.addresses.exists(r, r.contains(':') == v6))",
                refusal::SNAT_FAMILIES,
            ),
            (
                "!has(self.snat) || !has(self.addresses) || \
                 !self.snat.addresses.exists(r, isCIDR(r) && self.addresses.exists(a, isIP(a) && cidr(r).containsIP(a)))",
                refusal::SNAT_ON_VIP,
            ),
            (
                "!has(self.connectionId) || !has(self.affinity) || self.affinity.by != 'Address' || \
                 !(has(self.connectionId.quic) || has(self.connectionId.wireGuard) || \
                 has(self.connectionId.dtls) && !has(self.connectionId.dtls.serverIdLength))",
                refusal::LEARNED_IDS_AFFINITY,
            ),
            (&server_ids_fit("dtls"), refusal::LONG_SERVER_ID),
            (&server_ids_fit("quicLb"), refusal::LONG_SERVER_ID),
        ],
    );
    own_ports::spec_rules(schema);
}

fn server_ids_fit(protocol: &str) -> String {
    let bounds: Vec<_> = (0..=limits::SERVER_ID_LENGTH).map(|bytes| 1_u64 << (8 * bytes)).collect();
    format!(
        "!has(self.backends.static) || !has(self.connectionId) || !has(self.connectionId.{protocol}) || \
         !has(self.connectionId.{protocol}.serverIdLength) || \
         self.backends.static.all(s, !has(s.serverId) || \
         s.serverId < {bounds:?}[self.connectionId.{protocol}.serverIdLength])"
    )
}

pub fn port_rules(schema: &mut Schema) {
    rules(
        schema,
        &[
            ("!has(self.endPort) || self.endPort >= self.port", refusal::BACKWARD_RANGE),
            ("!has(self.endPort) || !has(self.backendPort)", refusal::MAPPED_RANGE),
        ],
    );
    own_ports::port_rules(schema);
}

pub fn addresses_from_rules(schema: &mut Schema) {
    let rule = "[has(self.nodes), has(self.service), has(self.pool)].exists_one(set, set)";
    rules(schema, &[(rule, refusal::ONE_ADDRESS_SOURCE)]);
}

pub fn pool_rules(schema: &mut Schema) {
    let rule = "!has(self.namespaces) || !has(self.namespaceSelector)";
    rules(schema, &[(rule, "set at most one of namespaces and namespaceSelector")]);
}

/// The operator reads the ranges, since only it can tell which overlap.
pub fn pool_ranges(schema: &mut Schema) {
    let item = json!({"type": "string", "maxLength": 2 * ADDRESS_LENGTH + " - ".len()});
    set(schema, json!({"items": item, "minItems": 1, "maxItems": limits::POOL_RANGES}));
}

pub fn pool_namespaces(schema: &mut Schema) {
    let mut item = json_schema!({"type": "string"});
    dns_label(&mut item);
    set(schema, json!({"items": item, "minItems": 1, "maxItems": limits::POOL_NAMESPACES}));
}

pub fn backends_rules(schema: &mut Schema) {
    let rule = "[has(self.service), has(self.services), has(self.static)].exists_one(given, given)";
    rules(schema, &[(rule, refusal::KINDS_OF_BACKENDS)]);
}

pub fn requirement_rules(schema: &mut Schema) {
    rules(
        schema,
        &[(
            "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "In and NotIn need values, and Exists and DoesNotExist take none",
        )],
    );
}

pub fn address(schema: &mut Schema) {
    schema.remove("format");
    set(schema, json!({"type": "string", "maxLength": ADDRESS_LENGTH}));
    rules(
        schema,
        &[
            ("isIP(self)", "must be an IPv4 or IPv6 address with no prefix length, such as 203.0.113.10"),
            (
                "!isIP(self) || ip(self).isGlobalUnicast()",
                "must be a unicast address: not unspecified, loopback, link-local, multicast or broadcast",
            ),
        ],
    );
}

pub fn addresses(schema: &mut Schema) {
    let mut item = Schema::default();
    address(&mut item);
    set(schema, json!({"items": item, "minItems": 1, "maxItems": limits::ADDRESSES}));
    rules(
        schema,
        &[(
            // Kubernetes 1.31 can't bound the cost of `==` between two addresses, and would refuse the CRD.
            "self.all(a, !isIP(a) || self.exists_one(b, isIP(b) \
             && cidr(a + (a.contains(':') ? '/128' : '/32')).containsIP(b)))",
            "an address is listed twice: remove one",
        )],
    );
}

pub fn port(schema: &mut Schema) {
    set(schema, json!({"format": "int32", "minimum": 1, "maximum": u16::MAX}));
}

pub fn ports(schema: &mut Schema) {
    keyed_list(schema, "port", limits::PORTS);
    rules(
        schema,
        &[
            (
                "self.all(a, !has(a.name) || self.exists_one(b, has(b.name) && a.name == b.name))",
                "two ports have the same name: rename one",
            ),
            (
                "self.all(a, !has(a.endPort) || !self.exists(b, a.port < b.port && b.port <= a.endPort))",
                "a range overlaps another entry: list each port once",
            ),
        ],
    );
}

/// Each keyword here applies only to values of its own type.
pub fn backend_port(_: &mut SchemaGenerator) -> Schema {
    let mut schema = json_schema!({"x-kubernetes-int-or-string": true, "minimum": 1, "maximum": u16::MAX});
    dns_label(&mut schema);
    schema
}

pub fn dns_label(schema: &mut Schema) {
    set(schema, json!({"maxLength": limits::NAME_LENGTH, "pattern": DNS_LABEL}));
}

pub fn services(schema: &mut Schema) {
    keyed_list(schema, "name", limits::SERVICES);
}

pub fn static_backends(schema: &mut Schema) {
    keyed_list(schema, "address", limits::STATIC_BACKENDS);
}

/// A list that is not empty, and has each value of the field `key` once.
fn keyed_list(schema: &mut Schema, key: &str, most: usize) {
    set(
        schema,
        json!({
            "minItems": 1,
            "maxItems": most,
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": [key],
        }),
    );
}

pub fn source_ranges(schema: &mut Schema) {
    ranges(schema, limits::SOURCE_RANGES, refusal::NO_SOURCES);
}

pub fn target_ranges(schema: &mut Schema) {
    ranges(schema, limits::TARGET_RANGES, refusal::NO_TARGETS);
}

pub fn snat_ranges(schema: &mut Schema) {
    ranges(schema, limits::SNAT_RANGES, refusal::NO_SNAT_ADDRESSES);
    let bits = limits::SNAT_HOST_BITS;
    let is_narrow =
        format!("self.all(r, !isCIDR(r) || cidr(r).prefixLength() >= (r.contains(':') ? 128 : 32) - {bits})");
    let is_unicast = "self.all(r, !isCIDR(r) || cidr(r).masked().ip().isGlobalUnicast())";
    rules(schema, &[(&is_narrow, refusal::WIDE_SNAT_RANGE), (is_unicast, refusal::SNAT_NOT_UNICAST)]);
}

fn ranges(schema: &mut Schema, most: usize, if_empty: &str) {
    let mut item = json_schema!({"type": "string", "maxLength": ADDRESS_LENGTH + "/128".len()});
    rules(
        &mut item,
        &[
            ("isCIDR(self)", "must be a CIDR range, such as 100.64.0.0/10 or 192.0.2.1/32"),
            (
                "!isCIDR(self) || cidr(self.split('/')[0] + (self.contains(':') ? '/128' : '/32'))\
                 .containsIP(cidr(self).masked().ip())",
                "has bits set past its prefix length: clear them, or lengthen the prefix",
            ),
        ],
    );
    set(schema, json!({"items": item, "maxItems": most}));
    rules(schema, &[("size(self) > 0", if_empty)]);
}
