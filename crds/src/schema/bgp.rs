//! The rules for a `BgpPeer`, and for `announce`.

use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::{Schema, json_schema};
use serde_json::json;

use super::options::duration;
use super::{rules, set};
use crate::config::PASSWORD_SECRET;
use crate::{NotACommunity, limits, refusal};

const DNS_SUBDOMAIN: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

pub fn announce_rules(schema: &mut Schema) {
    rules(
        schema,
        &[
            ("self.mode == 'Bgp' || !has(self.bgp)", refusal::NOT_BGP),
            ("!(self.mode in ['Bgp', 'Route']) || !has(self.force) || !self.force", refusal::FORCED_ROUTES),
        ],
    );
}

pub fn peer_names(schema: &mut Schema) {
    let mut item = json_schema!({"type": "string"});
    object_name(&mut item);
    set(schema, json!({"items": item, "minItems": 1, "maxItems": limits::BGP_PEERS}));
}

pub fn communities(schema: &mut Schema) {
    let mut item = json_schema!({"type": "string", "maxLength": "4294967295:4294967295:4294967295".len()});
    let rule = "self.matches('^[0-9]{1,10}(:[0-9]{1,10}){1,2}$') && \
                self.split(':', 3).all(n, int(n) <= (size(self.split(':', 3)) == 2 ? 65535 : 4294967295))";
    rules(&mut item, &[(rule, &NotACommunity.to_string())]);
    set(schema, json!({"items": item, "maxItems": limits::COMMUNITIES}));
}

pub fn bgp_peer_rules(schema: &mut Schema) {
    rules(schema, &[("has(self.address) != has(self.gateway)", refusal::ONE_PEER_ADDRESS)]);
}

pub fn asn(schema: &mut Schema) {
    set(schema, json!({"minimum": limits::ASN.start(), "maximum": limits::ASN.end()}));
    rules(schema, &[(&format!("!(self in {:?})", limits::RESERVED_ASNS), refusal::RESERVED_ASN)]);
}

pub fn secret_name(schema: &mut Schema) {
    object_name(schema);
    rules(schema, &[(&format!("self != '{PASSWORD_SECRET}'"), refusal::OWN_SECRET)]);
}

pub fn hold_time(schema: &mut Schema) {
    seconds(schema, &limits::HOLD_TIME);
}

pub fn restart_time(schema: &mut Schema) {
    seconds(schema, &limits::RESTART_TIME);
}

pub fn bfd_interval(schema: &mut Schema) {
    duration(schema, &limits::BFD_INTERVAL);
}

fn seconds(schema: &mut Schema, range: &RangeInclusive<Duration>) {
    duration(schema, range);
    rules(schema, &[("duration(self).getMilliseconds() % 1000 == 0", refusal::PART_OF_A_SECOND)]);
}

fn object_name(schema: &mut Schema) {
    set(schema, json!({"maxLength": limits::OBJECT_NAME_LENGTH, "pattern": DNS_SUBDOMAIN}));
}
