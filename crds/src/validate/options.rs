//! The checks of affinity, limits, connection ids and health checks.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::Findings;
use crate::{
    AffinityBy, Algorithm, ConnectionId, HealthCheck, Limits, ProbeProtocol, QuicLb, UdpBalancerSpec, limits,
    refusal,
};

impl Findings {
    pub(super) fn options(&mut self, spec: &UdpBalancerSpec) {
        self.affinity(spec);
        if let Some(first) = &spec.server_initiated {
            self.ranges(".serverInitiated.to", &first.to, limits::TARGET_RANGES, refusal::NO_TARGETS);
        }
        let Limits { per_node, per_client } = spec.limits.unwrap_or_default();
        if let Some(rate) = per_client.map(|limits| limits.packets_per_second) {
            self.within(".limits.perClient.packetsPerSecond", rate, 1..=limits::CLIENT_PACKETS_PER_SECOND);
        }
        let per_node = per_node.unwrap_or_default();
        if let Some(count) = per_node.associations {
            self.within(".limits.perNode.associations", count, 1..=limits::ASSOCIATIONS);
        }
        if let Some(rate) = per_node.new_clients_per_second {
            self.within(".limits.perNode.newClientsPerSecond", rate, 1..=limits::NEW_CLIENTS_PER_SECOND);
        }
        self.connection_id(spec.connection_id.unwrap_or_default());
        if let Some(check) = &spec.health_check {
            self.health_check(check);
        }
    }

    fn affinity(&mut self, spec: &UdpBalancerSpec) {
        let affinity = &spec.affinity;
        self.duration(".affinity.idleTimeout", affinity.idle_timeout, limits::IDLE_TIMEOUT);
        self.duration(".affinity.holdFor", affinity.hold_for, limits::HOLD_FOR);
        if affinity.hold_for.is_some() && spec.backends.statics.is_some() {
            self.add(".affinity.holdFor", refusal::HELD_SERVERS);
        }
        let needs_associations = affinity.idle_timeout.or(affinity.hold_for).is_some()
            || spec.server_initiated.is_some()
            || spec.limits.is_some_and(|limits| limits.per_node.is_some())
            || spec.connection_id.is_some();
        if affinity.by == AffinityBy::None && needs_associations {
            self.add(".affinity.by", refusal::NO_AFFINITY);
        }
        if let Some(rate) = affinity.rebalance.map(|rebalance| rebalance.clients_per_second) {
            self.within(".affinity.rebalance.clientsPerSecond", rate, 1..=limits::MOVES_PER_SECOND);
        }
        let levels = spec.algorithm == Algorithm::LeastAssociations || affinity.rebalance.is_some();
        if affinity.by == AffinityBy::None && levels {
            self.add(".affinity.by", refusal::NOTHING_TO_LEVEL);
        }
        if affinity.by == AffinityBy::Address && spec.connection_id.is_some_and(ConnectionId::is_learned) {
            self.add(".affinity.by", refusal::LEARNED_IDS_AFFINITY);
        }
    }

    fn connection_id(&mut self, ConnectionId { dtls, quic, quic_lb, wire_guard }: ConnectionId) {
        let formats = [dtls.is_some(), quic.is_some(), quic_lb.is_some(), wire_guard.is_some()];
        if formats.into_iter().filter(|is_set| *is_set).count() > 1 {
            self.add(".connectionId", refusal::TWO_FORMATS);
        }
        if let Some(dtls) = dtls {
            let field = |name| format!(".connectionId.dtls.{name}");
            match dtls.server_id_length {
                None => self.within(&field("length"), dtls.length, 1..=u8::MAX),
                Some(length) => self.within(&field("serverIdLength"), length, 1..=limits::SERVER_ID_LENGTH),
            }
            if dtls.server_id_length.is_some_and(|length| dtls.length < length) {
                self.add(field("length"), refusal::SHORT_DTLS_ID);
            }
        }
        if let Some(quic) = quic {
            self.within(".connectionId.quic.length", quic.length, 1..=QuicLb::LONGEST);
        }
        if let Some(quic) = quic_lb {
            let field = |name| format!(".connectionId.quicLb.{name}");
            self.within(&field("configId"), quic.config_id, 0..=QuicLb::LAST_CONFIG_ID);
            self.within(&field("serverIdLength"), quic.server_id_length, 1..=limits::SERVER_ID_LENGTH);
            self.within(
                &field("nonceLength"),
                quic.nonce_length,
                QuicLb::SHORTEST_NONCE..=QuicLb::LONGEST_NONCE,
            );
            if quic.length() > QuicLb::LONGEST {
                self.add(field("nonceLength"), refusal::LONG_QUIC_ID);
            }
        }
    }

    fn health_check(&mut self, check: &HealthCheck) {
        let field = |name: &str| format!(".healthCheck.{name}");
        if let Some(port) = check.port {
            self.port(&field("port"), port);
        }
        self.duration(&field("interval"), Some(check.interval), limits::PROBE_INTERVAL);
        self.duration(&field("timeout"), check.timeout, limits::PROBE_TIMEOUT);
        if check.timeout.is_some_and(|timeout| timeout > check.interval) {
            self.add(field("timeout"), refusal::LONG_TIMEOUT);
        }
        self.within(&field("failureThreshold"), check.failure_threshold, 1..=limits::FAILURE_THRESHOLD);
        let is_custom = check.protocol == ProbeProtocol::Custom;
        if is_custom && check.send.is_none() {
            self.add(field("protocol"), refusal::NOTHING_TO_SEND);
        }
        for (name, payload) in [("send", &check.send), ("expect", &check.expect)] {
            let Some(payload) = payload else { continue };
            if !is_custom {
                self.add(field(name), refusal::NOT_CUSTOM);
            } else if payload.0.chars().count() > limits::PAYLOAD_LENGTH {
                self.add(field(name), format!("may have at most {} characters", limits::PAYLOAD_LENGTH));
            } else if payload.bytes().is_none() {
                self.add(field(name), r"has a stray backslash: write \\ for one, and \xNN for any byte");
            }
        }
    }

    pub(super) fn duration(
        &mut self,
        field: &str,
        given: Option<kube::core::Duration>,
        range: RangeInclusive<Duration>,
    ) {
        if given.is_some_and(|time| time.is_negative() || !range.contains(&Duration::from(time))) {
            self.add(field, refusal::duration(&range));
        }
    }
}
