//! The rules for timeouts, connection ids and health checks.

use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::Schema;
use serde_json::json;

use super::{rules, set};
use crate::{QuicLb, limits, refusal};

const DURATION_LENGTH: usize = 32;

pub(super) fn duration(schema: &mut Schema, range: &RangeInclusive<Duration>) {
    set(schema, json!({"maxLength": DURATION_LENGTH}));
    let [least, most] = [*range.start(), *range.end()].map(refusal::written);
    let rule = format!("duration(self) >= duration('{least}') && duration(self) <= duration('{most}')");
    rules(schema, &[(&rule, &refusal::duration(range))]);
}

pub fn idle_timeout(schema: &mut Schema) {
    duration(schema, &limits::IDLE_TIMEOUT);
}

pub fn hold_for(schema: &mut Schema) {
    duration(schema, &limits::HOLD_FOR);
}

pub fn probe_interval(schema: &mut Schema) {
    duration(schema, &limits::PROBE_INTERVAL);
}

pub fn probe_timeout(schema: &mut Schema) {
    duration(schema, &limits::PROBE_TIMEOUT);
}

pub fn payload(schema: &mut Schema) {
    let pattern = r"^([^\\]|\\\\|\\x[0-9a-fA-F]{2})*$";
    set(schema, json!({"maxLength": limits::PAYLOAD_LENGTH, "pattern": pattern}));
}

pub fn connection_id_rules(schema: &mut Schema) {
    rules(
        schema,
        &[(
            "[has(self.dtls), has(self.quic), has(self.quicLb), has(self.wireGuard)].filter(set, set).size() <= 1",
            refusal::TWO_FORMATS,
        )],
    );
}

pub fn dtls_rules(schema: &mut Schema) {
    rules(
        schema,
        &[("!has(self.serverIdLength) || self.serverIdLength <= self.length", refusal::SHORT_DTLS_ID)],
    );
}

pub fn quic_lb_rules(schema: &mut Schema) {
    let rule = format!("self.serverIdLength + self.nonceLength < {}", QuicLb::LONGEST);
    rules(schema, &[(&rule, refusal::LONG_QUIC_ID)]);
}

pub fn health_check_rules(schema: &mut Schema) {
    rules(
        schema,
        &[
            (
                "!has(self.timeout) || duration(self.timeout) <= duration(self.interval)",
                refusal::LONG_TIMEOUT,
            ),
            ("self.protocol != 'Custom' || has(self.send)", refusal::NOTHING_TO_SEND),
            ("self.protocol == 'Custom' || !(has(self.send) || has(self.expect))", refusal::NOT_CUSTOM),
        ],
    );
}
