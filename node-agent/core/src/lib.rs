//! The agent's decisions, free of I/O.
//!
//! ```text
//! presence ─▶ config ─▶ health ─▶ election ─▶ desired ─▶ plan ─▶ map writes
//!                                    │                     └─▶ announce
//!                                    └─▶ replication
//! ```
//!
//! [`election`], [`replication`], [`presence`] and [`announce`] don't import one another. What the first
//! three share is in [`peer`].

#![forbid(unsafe_code)]

pub mod announce;
pub mod collections;
pub mod desired;
pub mod election;
pub mod family;
pub mod flaps;
pub mod health;
pub mod hooks;
pub mod id_skew;
pub mod image;
pub mod level;
pub mod network;
pub mod peer;
pub mod picks;
pub mod plan;
pub mod pod_veths;
pub mod portable;
pub mod presence;
pub mod programmed;
pub mod replication;
pub mod retakes;
pub mod room;
pub mod snapshots;
pub mod snat;
pub mod stagger;
pub mod upkeep;
pub mod xdp;
