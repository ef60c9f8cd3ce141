//! Every kind of packet, on every kind of network.

mod churn;
mod owners;
mod packets;
mod stand;
mod uplinks;
