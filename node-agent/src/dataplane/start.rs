//! Which sizes an agent starts with, given what earlier agents left.

use std::path::Path;

use anyhow::Result;
use ulb_core::room::{Demand, Room};
use ulb_layout::table::Geometry;

use super::map::pinned_length;
use super::pins::Pins;
use super::sizes::{Sizes, TABLES};
use super::{load, reload, snat, spills, sys};

/// Returns the room, and whether there were maps to go by. If the pinned maps don't have that room, and are not on
/// their way to it, they are set aside for a migration. A table that is on its way counts with its present size,
/// since there may be no memory for the next.
pub(super) fn settle_room(pins: &Pins, sizes: &Sizes, demand: Option<&Demand>) -> Result<(Room, bool)> {
    // This fails on the maps of a later release, before anything is changed.
    let old = pins.old_generations()?;
    let (current, bounds) = (pins.maps()?, sizes.bounds());
    reload::recover(&current)?;
    sys::found(std::fs::remove_dir_all(current.with_file_name(load::FRAGMENTS)))?;

    let (mut tables, mut frontends) = ([0; 3], None);
    for folder in old.iter().map(|folder| folder.join("maps")).chain([current.clone()]) {
        frontends = frontends.max(pinned_length(&folder.join("FRONTENDS"))?);
        for ((largest, name), target) in tables.iter_mut().zip(TABLES).zip(spills::pinned_targets(&folder)?) {
            *largest = target.or(pinned_capacity(&folder.join(name))?).unwrap_or(0).max(*largest);
        }
    }
    let inherited = bounds.after(tables, frontends.unwrap_or(0));
    let mut room = demand.map_or(inherited, |demand| bounds.wanted(inherited, demand));

    let targets = spills::pinned_targets(&current)?;
    let mut differs = snat::pinned_capacity(&current)?.is_some_and(|pinned| pinned != sizes.snat_ports());
    for (name, length) in sizes.lengths(&room) {
        let target = TABLES.iter().position(|table| *table == name).and_then(|id| targets[id]);
        let coming = target.map(|capacity| Geometry::for_capacity(capacity).buckets());
        differs |= coming.or(pinned_length(&current.join(name))?).is_some_and(|pinned| pinned != length);
    }
    if differs {
        pins.retire_maps()?;
    } else {
        for (capacity, name) in room.tables.iter_mut().zip(TABLES) {
            *capacity = pinned_capacity(&current.join(name))?.unwrap_or(*capacity);
        }
    }
    Ok((room, frontends.is_some()))
}

fn pinned_capacity(table: &Path) -> Result<Option<u32>> {
    Ok(pinned_length(table)?.map(|length| Geometry::of_table(length).capacity()))
}
