//! What an agent tells the operator: an annotation on a Lease of its own, written on change only.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
/// Marks the Leases that are reports, with the value `true`.
pub const LABEL: &str = "ulb.dev/report";
/// Holds the JSON of a [`NodeReport`].
pub const ANNOTATION: &str = "ulb.dev/report";

pub fn lease_name(node: &str) -> String {
    format!("ulb-agent-{node}")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub version: u32,
    pub node: String,
    pub uplinks: Vec<UplinkReport>,
    /// Why the node as a whole does not forward, if so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The revision in the maps, by VNI, which keeps thousands of balancers within an annotation.
    pub programmed: BTreeMap<u32, String>,
    /// Why a balancer is not programmed, by VNI.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failed: BTreeMap<u32, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UplinkReport {
    pub name: String,
    /// `native` or `generic`.
    pub xdp_mode: String,
    /// Why the mode is not native.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}
