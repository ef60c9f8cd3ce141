//! The messages that the API server's rules and [`crate::validate`] share.

use std::ops::RangeInclusive;
use std::time::Duration;

pub const ANNOUNCED_NODES: &str = "each node already answers for its own addresses: remove announce";
pub const ONE_ADDRESS_SOURCE: &str = "set exactly one of nodes, service and pool";
pub const BACKWARD_RANGE: &str = "endPort is below port: swap them";
pub const MAPPED_RANGE: &str = "a range keeps the port number: remove backendPort or endPort";
pub const OWN_PORTS_NEED_A_RANGE: &str =
    "portsPerBackend divides a range: set endPort above port, or remove it";
pub const LARGE_BLOCK: &str = "portsPerBackend is larger than the range: lower it, or raise endPort";
pub const OWN_PORTS_WITH_SNAT: &str =
    "snat needs an association for each sender, and portsPerBackend keeps none: remove one of them";
pub const PROBED_OWN_PORT: &str = "probes go to the first of ports, which under portsPerBackend only one backend \
                                   has: set healthCheck.port, or list another port first";
pub const SERVER_WITHOUT_BLOCK: &str = "under portsPerBackend, each static backend needs a serverId below the \
                                        number of blocks: number them from 0, or raise endPort";
pub const NO_SOURCES: &str = "an empty list would admit no one: remove the field to admit everyone";
pub const NO_TARGETS: &str = "an empty list would allow nothing: list the clients, or remove serverInitiated";
pub const NO_AFFINITY: &str = "affinity.by None keeps no association, which idleTimeout, holdFor, \
                               serverInitiated, limits.perNode and connectionId all need: remove them, or set another by";
pub const NOTHING_TO_LEVEL: &str = "affinity.by None keeps no association, which LeastAssociations and rebalance need. \
                                    It spreads packets evenly by itself: remove them, or set another by";
pub const NO_SNAT_ADDRESSES: &str = "snat needs an address: list one, or remove snat";
pub const WIDE_SNAT_RANGE: &str = "a range may have at most 16 addresses: lengthen the prefix to /28 or /124";
pub const SNAT_NOT_UNICAST: &str = "must be a range of unicast addresses";
pub const SNAT_SOURCES: &str = "snat needs addresses and static backends: list both, or remove snat";
pub const SNAT_OPTIONS: &str = "snat ties each client's address and port to one server, and hides them from it: \
                                remove snat, or else connectionId, serverInitiated and affinity.by";
pub const SNAT_FAMILIES: &str = "snat needs addresses of the same families as the VIPs: add or remove some";
pub const SNAT_ON_VIP: &str = "a VIP can't be a SNAT address too: give snat others";
pub const KINDS_OF_BACKENDS: &str = "set exactly one of service, services and static";
pub const HELD_SERVERS: &str =
    "holdFor waits for a pod's successor, and static backends have none: remove it";
pub const REDIRECTED_SERVERS: &str =
    "delivery: Redirect is for pods, and static backends are none: remove it";
pub const LONG_SERVER_ID: &str =
    "a serverId does not fit in serverIdLength bytes: lower the one or raise the other";
pub const TWO_FORMATS: &str = "set at most one of dtls, quic, quicLb and wireGuard";
pub const LEARNED_IDS_AFFINITY: &str =
    "ids are learned for each address and port: remove affinity.by, or else connectionId";
pub const SHORT_DTLS_ID: &str =
    "the server id is part of the connection id: raise length to serverIdLength or more";
pub const LONG_QUIC_ID: &str = "serverIdLength and nonceLength may add up to 19 at most: lower one";
pub const LONG_TIMEOUT: &str = "timeout is longer than interval: lower it";
pub const NOTHING_TO_SEND: &str = "Custom needs send";
pub const NOT_CUSTOM: &str = "send and expect are for the protocol Custom: remove them, or use it";
pub const NOT_BGP: &str = "bgp is for the mode Bgp: remove it, or use that mode";
pub const FORCED_ROUTES: &str =
    "force is for the mode Layer2, since a route waits for no other host: remove it";
pub const ONE_PEER_ADDRESS: &str = "set exactly one of address and gateway";
pub const RESERVED_ASN: &str = "23456 and 65535 are reserved: use a private AS number, such as 64512";
pub const OWN_SECRET: &str = "ulb keeps its own copies in the Secret ulb-bgp: give yours another name";
pub const PART_OF_A_SECOND: &str = "BGP counts this time in whole seconds: round it";

pub fn duration(range: &RangeInclusive<Duration>) -> String {
    let [least, most] = [*range.start(), *range.end()].map(written);
    format!("must be a duration from {least} to {most}, in the units h, m, s and ms")
}

/// Writes a duration in its largest whole unit, in a form that both people and CEL read.
pub fn written(time: Duration) -> String {
    match time.as_millis() {
        0 => "0s".to_owned(),
        ms if ms % 3_600_000 == 0 => format!("{}h", ms / 3_600_000),
        ms if ms % 1000 == 0 => format!("{}s", ms / 1000),
        ms => format!("{ms}ms"),
    }
}
