//! Tests that need a cluster to themselves. `ulb_testbed::cluster` says how to write one.

#![forbid(unsafe_code)]

mod bgp;
mod check;
mod churn;
mod crashes;
mod failover;
mod large_cluster;
mod leftovers;
mod level;
mod node_faults;
mod operator;
mod other_networks;
mod outages;
mod own_ports;
mod path_mtu;
mod pod_networks;
mod pods;
mod redirect;
mod routing;
mod silent_node;
mod take_over;
