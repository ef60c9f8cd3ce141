//! The answer to `rebalance`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Rebalanced {
    /// How many moves it took to level the backends as they were at the start.
    pub planned: u64,
    /// A dry run has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved: Option<u64>,
    pub clients_per_second: u32,
    /// Those that take new clients. The others keep theirs.
    pub backends: Vec<LevelledBackend>,
}

/// One address of a backend, and its associations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct LevelledBackend {
    pub name: String,
    pub address: IpAddr,
    pub before: u64,
    pub target: u64,
}
