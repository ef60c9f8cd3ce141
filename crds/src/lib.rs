//! The `UdpBalancer` resource, its validation, and what operator and agents tell each other.

pub mod config;
pub mod endpoints;
pub mod report;
mod resolve;
mod schema;
mod spec;
mod status;
mod validate;

pub use resolve::Identity;
pub use spec::{
    AddressesFrom, Affinity, AffinityBy, Algorithm, BackendPort, Backends, FromNodes, NodeSelector, Operator,
    Port, Requirement, ServiceRef, StaticBackend, UdpBalancer, UdpBalancerSpec,
};
pub use status::{BackendCounts, NodeCounts, Summary, UdpBalancerStatus, condition};
pub use validate::{Invalid, is_unicast, validate};

/// How much a balancer, and a cluster, may hold.
pub mod limits {
    pub const ADDRESSES: usize = 16;
    pub const PORTS: usize = 64;
    pub const STATIC_BACKENDS: usize = 1024;
    pub const SOURCE_RANGES: usize = 1024;
    pub const BALANCERS: usize = 4096;
    pub(crate) const SELECTOR_EXPRESSIONS: usize = 64;
    pub(crate) const NAME_LENGTH: usize = 63;
}
