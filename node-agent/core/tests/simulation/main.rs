//! A seeded simulation of the agents' pure parts. `election`, `announcing`, `routing`, `replication` and `faults`
//! hold the scenarios. They share one simulated cluster, because a node takes a role only once it has caught up.
//! `alone` runs each part without the other.

#![forbid(unsafe_code)]

mod agents;
mod alone;
mod announcing;
mod bfd;
mod bgp;
mod clients;
mod election;
mod faults;
mod kernel;
mod last_used;
mod network;
mod replication;
mod routing;
mod scale;
mod segment;
mod world;
