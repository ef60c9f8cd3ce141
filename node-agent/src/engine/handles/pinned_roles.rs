//! The roles that an earlier agent left in the maps, which the kernel still acts on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ulb_core::desired::{Config, Homes, Roles};
use ulb_core::portable::{group_identities, seed_of};
use ulb_layout::{Vip, VipFlags};

use crate::clock::tick;
use crate::dataplane::Maps;
use crate::engine::Engine;
use crate::engine::ids::CurrentIds;

pub struct PinnedRoles {
    pub(in crate::engine) maps: Arc<Maps>,
    pub(in crate::engine) ids: CurrentIds,
}

impl Engine {
    /// The addresses for which an earlier agent's programs take packets. Call this before the first plan.
    pub fn served_before(&self) -> Result<BTreeSet<IpAddr>> {
        self.earlier_vips(|_| true)
    }

    /// The addresses that an earlier agent announced, or knew its cluster to announce. That includes maps that
    /// await migration, and addresses that the kernel has yielded since. Call this before the first plan.
    pub fn announced_before(&self) -> Result<BTreeSet<IpAddr>> {
        self.earlier_vips(|vip| vip.flags.intersects(VipFlags::ANNOUNCED | VipFlags::ADMITTED))
    }

    fn earlier_vips(&self, fits: impl Fn(&Vip) -> bool) -> Result<BTreeSet<IpAddr>> {
        let (dataplane, mut addresses) = (&self.reconciler.dataplane, BTreeSet::new());
        for vips in dataplane.old_maps.iter().map(|old| &old.vips).chain([&dataplane.maps.vips]) {
            let found = vips.entries()?.into_iter().filter(|(_, vip)| fits(vip));
            addresses.extend(found.map(|(address, _)| IpAddr::from(address)));
        }
        Ok(addresses)
    }
}

impl PinnedRoles {
    /// Also returns how long ago that agent ended. Call this before the first plan, which restarts the tick.
    pub fn read(&self, config: &Config) -> Result<(Roles, Duration)> {
        let (maps, id_map) = (&self.maps, self.ids.get());
        let last_tick = maps.host.tick();
        let is_announced = |vip: &Vip| vip.is_announced() && vip.yielded_at != last_tick;
        let announced = maps.vips.entries()?.into_iter().filter(|(_, vip)| is_announced(vip));
        let mut roles =
            Roles { announced: announced.map(|(address, _)| address.into()).collect(), ..Roles::default() };

        let nodes = config.cluster.iter().flat_map(|cluster| cluster.nodes.keys());
        let (names, entries): (BTreeMap<_, _>, _) =
            (nodes.map(|node| (seed_of(node), node)).collect(), maps.homes.entries()?);
        for uid in config.balancers.keys().chain(&config.unconfigured) {
            let mut groups =
                group_identities(uid).into_iter().filter_map(|identity| id_map.group_id(identity));
            let Some(entry) = groups.find_map(|group| entries.get(&group)) else { continue };
            let homes = Homes {
                nodes: entry.seeds.iter().filter_map(|seed| Some(String::clone(names.get(seed)?))).collect(),
                announcing: entry.flags.contains(ulb_layout::HomeFlags::ANNOUNCING),
                has_copies: entry.flags.contains(ulb_layout::HomeFlags::HAS_COPIES),
            };
            roles.homes.insert(uid.clone(), Arc::new(homes));
        }
        Ok((roles, Duration::from_secs(tick().saturating_sub(last_tick).into())))
    }
}
