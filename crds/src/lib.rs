//! ulb's resources, their validation, and what operator and agents tell each other.

#![forbid(unsafe_code)]

mod bgp_peer;
pub mod config;
pub mod endpoints;
mod frontends;
pub mod gateway;
pub mod health;
pub mod pods;
mod pool;
mod reason;
mod refusal;
pub mod report;
mod resolve;
mod schema;
mod spec;
pub mod startup;
mod status;
mod validate;

pub use bgp_peer::{
    Bfd, BgpPeer, BgpPeerSpec, BgpPeerStatus, BgpPeerSummary, BgpSession, BgpSessionState, DefaultGateway,
    GatewayFamily, SecretRef, SessionCounts,
};
pub use frontends::Frontends;
pub use pool::{AddressPool, AddressPoolSpec, AddressPoolStatus, AddressRange, IpFamily};
pub use reason::FaultReason;
pub use resolve::BalancerIdentity;
pub use spec::{
    AddressesFrom, Affinity, AffinityBy, Algorithm, Announce, AnnounceMode, BackendPort, Backends,
    BgpOptions, ClientLimits, Community, ConnectionId, Delivery, Dtls, FromNodes, FromPool, HealthCheck,
    Limits, NodeAddressType, NodeLimits, NodeSelector, NotACommunity, Operator, Payload, Port, ProbeProtocol,
    ProxyProtocol, Quic, QuicLb, Rebalance, ReplyPath, Requirement, ServerInitiated, ServiceRef, Snat,
    StaticBackend, UdpBalancer, UdpBalancerSpec, WeightedServiceRef, WireGuard,
};
pub use status::{BackendCounts, NodeCounts, Summary, UdpBalancerStatus, condition};
pub use validate::{Invalid, is_unicast, validate, validate_bgp_peer};

/// How much a balancer, and a cluster, may hold.
pub mod limits {
    use std::ops::RangeInclusive;
    use std::time::Duration;

    pub const ADDRESSES: usize = 16;
    pub const PORTS: usize = 64;
    pub const STATIC_BACKENDS: usize = 1024;
    pub const SERVICES: usize = 16;
    pub const SOURCE_RANGES: usize = 1024;
    pub const SNAT_RANGES: usize = 8;
    /// The bits past a SNAT range's prefix.
    pub const SNAT_HOST_BITS: u8 = 4;
    pub const BALANCERS: usize = 4096;
    pub const POOL_RANGES: usize = 64;
    pub const POOL_NAMESPACES: usize = 256;
    pub const TARGET_RANGES: usize = 1024;
    /// The pods that have a weight or a server id, or are under `holdFor`. Their list must fit a ConfigMap.
    pub const NAMED_PODS: usize = 2048;
    pub const WEIGHT: u16 = 1000;
    pub const SERVICE_WEIGHT: u32 = 1_000_000;
    /// The longest server id, in bytes.
    pub const SERVER_ID_LENGTH: u8 = 6;
    pub const SERVER_ID: u64 = (1 << (8 * SERVER_ID_LENGTH)) - 1;
    pub const ASSOCIATIONS: u32 = 1 << 25;
    pub const MOVES_PER_SECOND: u32 = 10_000;
    pub const BGP_PEERS: usize = 64;
    pub const COMMUNITIES: usize = 32;
    /// The sessions in a `BgpPeer`'s status.
    pub const LISTED_SESSIONS: usize = 100;
    /// Linux's `TCP_MD5SIG_MAXKEYLEN`, in bytes.
    pub const PASSWORD_LENGTH: usize = 80;
    /// RFC 7607 reserves 0, and RFC 7300 the last number.
    pub(crate) const ASN: RangeInclusive<u32> = 1..=u32::MAX - 1;
    /// `AS_TRANS` of RFC 6793, and the last two-byte number.
    pub(crate) const RESERVED_ASNS: [u32; 2] = [23456, 65535];
    pub(crate) const HOLD_TIME: RangeInclusive<Duration> = Duration::from_secs(3)..=Duration::from_hours(1);
    pub(crate) const RESTART_TIME: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_hours(1);
    pub(crate) const BFD_INTERVAL: RangeInclusive<Duration> =
        Duration::from_millis(50)..=Duration::from_secs(10);
    pub(crate) const CLIENT_PACKETS_PER_SECOND: u32 = 10_000_000;
    pub(crate) const NEW_CLIENTS_PER_SECOND: u32 = 100_000_000;
    pub(crate) const IDLE_TIMEOUT: RangeInclusive<Duration> =
        Duration::from_secs(1)..=Duration::from_hours(8760);
    pub(crate) const HOLD_FOR: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_hours(24);
    pub(crate) const PROBE_INTERVAL: RangeInclusive<Duration> =
        Duration::from_millis(100)..=Duration::from_hours(1);
    pub(crate) const PROBE_TIMEOUT: RangeInclusive<Duration> =
        Duration::from_millis(10)..=Duration::from_mins(1);
    pub(crate) const FAILURE_THRESHOLD: u8 = 100;
    /// The longest `send` or `expect`, in characters as written.
    pub(crate) const PAYLOAD_LENGTH: usize = 1024;
    pub(crate) const SELECTOR_EXPRESSIONS: usize = 64;
    pub(crate) const NAME_LENGTH: usize = 63;
    pub(crate) const OBJECT_NAME_LENGTH: usize = 253;
}
