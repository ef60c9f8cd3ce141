//! A look at ulb's maps that does not take the agent's word for them.

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::net::IpAddr;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, HashMap, Map, MapData, MapType};
use ulb_layout::spill::{Spill, TableId};
use ulb_layout::table::Geometry;
use ulb_layout::{Address, Frontend, GroupId, HomeFlags, HomeSet, MAX_HOMES};

use crate::mapping::Mapping;
use crate::{Host, wait_for};

/// One node's view of a backend group's homes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct HomesView {
    /// A digest of each home's name.
    pub nodes: Vec<u32>,
    pub announced: bool,
}

fn pin_of(map: &str) -> String {
    format!("/sys/fs/bpf/ulb/v{}/maps/{map}", ulb_layout::VERSION)
}

impl Host {
    fn map(&self, name: &str) -> Result<MapData> {
        MapData::from_pin(self.path(&pin_of(name))).with_context(|| format!("open {name} on {}", self.name()))
    }

    /// Fails while the agent is giving a table or the config maps another size.
    pub fn ensure_not_resizing(&self) -> Result<()> {
        let pins = [pin_of("SPILL_V4"), pin_of("SPILL_V6"), pin_of("SPILL_RECORDS"), pin_of("../staged")];
        pins.iter().find(|pin| self.path(pin).exists()).map_or(Ok(()), |pin| bail!("there is {pin}"))
    }

    /// Makes the IPv4 table's resize look as if the table had its new size, and the agent had died while emptying the spill table.
    pub fn close_ipv4_spill(&self) -> Result<()> {
        let mut spills: Array<_, [u32; size_of::<Spill>() / 4]> =
            Map::Array(self.map("SPILLS")?).try_into()?;
        let (id, target) = (TableId::AssociationsV4 as u32, self.table_capacity("ASSOCIATIONS_V4")?);
        let closed = Spill { is_open: 0, target, ..bytemuck::cast(spills.get(&id, 0)?) };
        Ok(spills.set(id, bytemuck::cast::<_, [u32; size_of::<Spill>() / 4]>(closed), 0)?)
    }

    /// How many entries one of ulb's pinned maps has room for.
    pub fn map_length(&self, name: &str) -> Result<u32> {
        Ok(self.map(name)?.info()?.max_entries())
    }

    /// How many associations or reply records one of ulb's tables has room for at present.
    pub fn table_capacity(&self, name: &str) -> Result<u32> {
        Ok(Geometry::of_table(self.map_length(name)?).capacity())
    }

    /// How many entries one of ulb's pinned maps has. In an array, zeroes are no entry.
    pub fn map_entries(&self, name: &str) -> Result<usize> {
        wait_for("the maps to have their size", || self.ensure_not_resizing())?;
        let map = self.map(name)?;
        if map.info()?.map_type()? == MapType::Array {
            let mapping = Mapping::new(&map)?;
            let unused = vec![0; mapping.stride];
            return Ok(mapping.copy().chunks(mapping.stride).filter(|entry| **entry != *unused).count());
        }
        let dump =
            self.run(Command::new("bpftool").args(["--json", "map", "dump", "pinned", &pin_of(name)]))?;
        Ok(serde_json::from_str::<Vec<serde_json::Value>>(&dump)?.len())
    }

    /// Waits until this host's kernel has so many homes for the VIP.
    pub fn wait_for_homes(&self, vip: IpAddr, count: usize) -> Result<()> {
        wait_for(&format!("{} to have {count} homes for {vip}", self.name()), || {
            let views = self.homes_of(vip)?;
            ensure!(!views.is_empty() && views.iter().all(|it| it.nodes.len() == count), "it has {views:?}");
            Ok(())
        })
    }

    /// What this node takes for the homes of each backend group that has this VIP.
    pub(crate) fn homes_of(&self, vip: IpAddr) -> Result<Vec<HomesView>> {
        let groups = self.frontends_of(vip)?.into_iter().map(|frontend| frontend.group);
        let entries: HashMap<_, GroupId, [u32; size_of::<HomeSet>() / 4]> =
            Map::HashMap(self.map("HOMES")?).try_into()?;
        let homes = |group| {
            let entry = entries.get(&group, 0).with_context(|| format!("{} has no homes", self.name()))?;
            let seeds = &entry[offset_of!(HomeSet, seeds) / 4..][..MAX_HOMES];
            Ok(HomesView {
                nodes: seeds.iter().copied().filter(|seed| *seed != 0).collect(),
                announced: entry[offset_of!(HomeSet, flags) / 4] & HomeFlags::ANNOUNCING.bits() != 0,
            })
        };
        BTreeSet::from_iter(groups).into_iter().map(homes).collect()
    }

    pub(crate) fn frontends_of(&self, vip: IpAddr) -> Result<Vec<Frontend>> {
        let words = Mapping::new(&self.map("FRONTENDS")?)?.copy();
        let frontends: &[Frontend] = bytemuck::cast_slice(&words);
        Ok(frontends.iter().copied().filter(|it| it.address == Address::from(vip)).collect())
    }

    /// Fills one of ulb's pinned arrays with zeroes, as if all its entries had been evicted.
    pub fn wipe_array(&self, name: &str) -> Result<()> {
        wait_for("the maps to have their size", || self.ensure_not_resizing())?;
        Mapping::new(&self.map(name)?)?.wipe();
        Ok(())
    }

    /// Waits until the kernel programs are asked for no event.
    pub fn wait_until_tracing_is_off(&self) -> Result<()> {
        let entries: Array<_, [u8; size_of::<ulb_layout::Host>()]> =
            Map::Array(self.map("HOST")?).try_into()?;
        wait_for("tracing to be off", || {
            let entry = entries.get(&0, 0)?;
            let mask = &entry[offset_of!(ulb_layout::Host, trace_mask)..][..4];
            ensure!(mask == [0; 4], "the mask is {mask:?}");
            Ok(())
        })
    }
}
