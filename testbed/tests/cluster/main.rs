//! Tests that share one cluster, and run at once. `ulb_testbed::cluster` says how to write one.

mod admission;
mod bystanders;
mod changes;
mod conditions;
mod outside_servers;
mod packets;
mod spreading;
