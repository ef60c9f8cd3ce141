//! Tests that need a cluster to themselves. `ulb_testbed::cluster` says how to write one.

mod crashes;
mod leftovers;
mod node_faults;
mod operator;
mod other_networks;
mod pods;
