//! The agent's I/O. [`ulb_core`] makes the decisions, and [`commands`] puts the parts together.
//!
//! ```text
//! source ─▶ health ─▶ election ─▶ desired state ─▶ engine ─▶ dataplane
//!   ▲                    │                           └─▶ announce
//!   │                    └─▶ replication ◀──▶ other agents
//!   └── presence ◀──▶ other agents
//! ```

#![deny(unsafe_code)]

mod announce;
mod channel;
mod check;
pub mod cli;
mod clock;
mod cluster;
pub mod commands;
pub mod dataplane;
mod election;
pub mod engine;
mod health;
mod heap;
mod http;
pub mod inspect;
mod listen;
pub mod logging;
mod metrics;
pub mod netlink;
mod pair;
mod peer;
mod presence;
mod replication;
mod snapshots;
pub mod source;
mod thread;
