//! The roles that an earlier agent left in the maps, which the kernel is still playing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ulb_core::desired::{Desired, Homes, Roles};
use ulb_core::portable::{pool_identities, seed_of};
use ulb_layout::Vip;

use super::store::tick;
use crate::engine::Inspector;

/// With how long ago that agent ended. Call it before the first plan, which starts the tick again.
pub fn read(inspector: &Inspector, desired: &Desired) -> Result<(Roles, Duration)> {
    let (maps, dictionary) = (inspector.maps(), inspector.dictionary());
    let last_tick = maps.host.tick();
    let is_announced = |vip: &Vip| vip.flags & Vip::ANNOUNCED != 0 && vip.yielded_at != last_tick;
    let announced = maps.vips.entries()?.into_iter().filter(|(_, vip)| is_announced(vip));
    let mut roles =
        Roles { announced: announced.map(|(address, _)| address.into()).collect(), ..Roles::default() };

    let nodes = desired.cluster.iter().flat_map(|cluster| cluster.nodes.keys());
    let (names, entries): (BTreeMap<_, _>, _) =
        (nodes.map(|node| (seed_of(node), node)).collect(), maps.homes.entries()?);
    for uid in desired.balancers.keys().chain(&desired.frozen) {
        let mut pools = pool_identities(uid).into_iter().filter_map(|identity| dictionary.pool_id(identity));
        let Some(entry) = pools.find_map(|pool| entries.get(&pool)) else { continue };
        let homes = Homes {
            nodes: entry.seeds.iter().filter_map(|seed| Some(String::clone(names.get(seed)?))).collect(),
            announcing: entry.flags & ulb_layout::Homes::ANNOUNCING != 0,
            has_copies: entry.flags & ulb_layout::Homes::HAS_COPIES != 0,
        };
        roles.homes.insert(uid.clone(), Arc::new(homes));
    }
    Ok((roles, Duration::from_secs(tick().saturating_sub(last_tick).into())))
}
