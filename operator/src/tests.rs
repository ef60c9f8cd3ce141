//! Scenarios: these objects in, that config and status out.

mod addresses;
mod backends;
mod bgp_peers;
mod cleanup;
mod conflicts;
mod gateways;
mod health;
mod keys;
mod learned_ids;
mod ledger;
mod obstacles;
mod pods;
mod policy;
mod pool_holders;
mod pools;
mod redirect;
mod routes;
mod routing;
mod scene;
mod services;
mod sharing;
mod snat;
mod startup;
mod status;
mod weights;
mod writes;
