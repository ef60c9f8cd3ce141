//! The verbs that look into a running agent. `ulb-verbs` defines them, and prints their answers.

mod agent;
mod associations;
mod backends;
pub mod client;
mod closed_ports;
mod dispatch;
mod doctor;
mod explain;
mod id_skew;
mod obstacles;
mod rebalance;
mod reply;
mod roles;
mod routes;
mod server;
mod socket;
mod status;
mod subject;
mod trace;
mod transfer;
mod untranslated;
mod verdict;

pub use self::agent::Agent;
pub use self::dispatch::Verbs;
pub use self::id_skew::follow_id_skews;
pub use self::obstacles::{Obstacles, follow_obstacles};
pub use self::server::serve;
pub use self::untranslated::follow_untranslated;
