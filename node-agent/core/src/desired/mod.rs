//! What this host should do, and the values that pass between the stages that work it out.
//!
//! ```text
//! source ─ Config ─▶ health ─ CheckedConfig ─▶ election ─ Roles ─▶ Desired::join ─▶ planner
//! ```

mod backend_list;
mod balancer;
mod cluster;
mod join;
mod own_ports;
mod pair;
mod routing;
mod split;
mod stages;

pub use self::backend_list::{BackendList, Edit};
pub use self::balancer::{
    Affinity, Algorithm, Backend, BackendState, Balancer, HealthCheck, HealthSettings, Limits, Place,
    PortRange, Probe, ReplyPath, Vip,
};
pub use self::cluster::{Cluster, HandOffKeys};
pub use self::join::Desired;
pub use self::own_ports::{BlockUsage, PortBlocks};
pub use self::pair::paired;
pub use self::routing::{BfdTimers, BgpPeer, Password, PathAttributes, PeerAddress, Routable, Routing};
pub use self::split::{Service, ServiceSet, Split};
pub use self::stages::{BackendHealth, Balancers, CheckedConfig, Config, Homes, Roles};
