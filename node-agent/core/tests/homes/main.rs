//! Elections and replication, in a seeded simulation of the agents' pure parts.

mod elections;
mod kernel;
mod links;
mod messages;
mod network;
mod replication;
mod world;
