//! Keeps the backends' load level. [`ulb_core::level`] makes the decisions.
//!
//! The programs count associations only by group, so every count by backend here comes from a walk over a table.

mod rebalancer;
mod surveyor;

use anyhow::Result;
use ulb_core::level::Census;
use ulb_core::plan::{Family, Placed};
use ulb_layout::Address;

pub(super) use self::rebalancer::Ledger;
pub use self::rebalancer::{Moved, Rebalancer};
pub use self::surveyor::Surveyor;
use crate::dataplane::Maps;

/// Blocks while it walks these families' tables.
fn census(maps: &Maps, families: impl IntoIterator<Item = Family>) -> Result<Census> {
    let mut census = Census::default();
    let mut count = |backend| {
        census.add(backend);
        Ok(())
    };
    for family in families {
        match family {
            Family::V4 => maps.associations_v4.walk(|_, value| count(value.backend()))?,
            Family::V6 => maps.associations_v6.walk(|_, value| count(value.backend()))?,
        }
    }
    Ok(census)
}

/// Whether this node is the one that moves the balancer's clients. Every home has all associations, so one can plan
/// for all.
fn is_first_home(maps: &Maps, placed: &Placed) -> Result<bool> {
    let Some(group) = placed.groups.first() else { return Ok(false) };
    // A single host has neither homes nor VNIs.
    Ok(maps
        .homes
        .get(&group.id)?
        .map_or(placed.balancer.vni == 0, |homes| homes.nodes[0] == Address::default()))
}
