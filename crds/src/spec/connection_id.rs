//! The formats of connection ids: those that hold a server id, and those that ulb learns.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{limits, schema};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::connection_id_rules)]
pub struct ConnectionId {
    /// The connection ids of DTLS 1.2 (RFC 9146) and DTLS 1.3 (RFC 9147).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dtls: Option<Dtls>,
    /// QUIC's connection ids, which ulb learns from clients' packets. They follow a client through a NAT
    /// rebinding, but not through a migration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quic: Option<Quic>,
    /// QUIC's connection ids, in the plaintext form of QUIC-LB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quic_lb: Option<QuicLb>,
    /// WireGuard's receiver indexes, which ulb learns from clients' packets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wire_guard: Option<WireGuard>,
}

impl ConnectionId {
    /// `None` unless ids hold a server id.
    pub fn server_id_length(self) -> Option<u8> {
        self.dtls.and_then(|dtls| dtls.server_id_length).or(self.quic_lb.map(|quic| quic.server_id_length))
    }

    pub fn is_learned(self) -> bool {
        self.quic.is_some()
            || self.wire_guard.is_some()
            || self.dtls.is_some_and(|it| it.server_id_length.is_none())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::dtls_rules)]
pub struct Dtls {
    /// The length of the servers' connection ids, in bytes.
    #[schemars(with = "i32", range(min = 1, max = u8::MAX))]
    pub length: u8,
    /// How many of its first bytes are the server id, big-endian. If it is unset, ulb learns the ids from
    /// clients' packets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = limits::SERVER_ID_LENGTH))]
    pub server_id_length: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Quic {
    /// The length of the servers' connection ids, in bytes.
    #[schemars(with = "i32", range(min = 1, max = QuicLb::LONGEST))]
    pub length: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WireGuard {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(transform = schema::quic_lb_rules)]
pub struct QuicLb {
    /// The top three bits of the connection id's first byte. Ids with different top bits are ignored.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = QuicLb::LAST_CONFIG_ID))]
    pub config_id: u8,
    /// How many bytes after the first are the server id, big-endian.
    #[schemars(with = "i32", range(min = 1, max = limits::SERVER_ID_LENGTH))]
    pub server_id_length: u8,
    /// How many bytes follow the server id. The two lengths may add up to at most 19.
    #[schemars(with = "i32", range(min = QuicLb::SHORTEST_NONCE, max = QuicLb::LONGEST_NONCE))]
    pub nonce_length: u8,
}

impl QuicLb {
    /// 7 marks an id that can't be routed.
    pub(crate) const LAST_CONFIG_ID: u8 = 6;
    pub(crate) const SHORTEST_NONCE: u8 = 4;
    pub(crate) const LONGEST_NONCE: u8 = 18;
    /// QUIC version 1's limit on a connection id.
    pub(crate) const LONGEST: u8 = 20;

    /// The length of the whole connection id, in bytes.
    pub fn length(self) -> u8 {
        self.server_id_length.saturating_add(self.nonce_length).saturating_add(1)
    }
}
