//! Which sizes an agent starts with, given what earlier agents left.

use anyhow::Result;
use ulb_core::room::{Demand, Room};
use ulb_layout::table::Geometry;

use super::map::pinned_length;
use super::pins::Pins;
use super::sizes::{Sizes, TABLES};
use super::{load, reload, snat, spills, sys};

/// Returns the room, and whether there were maps to go by. If the pinned maps don't have that room, and are not on
/// their way to it, they are set aside for a migration.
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
            let pinned =
                pinned_length(&folder.join(name))?.map(|length| Geometry::of_table(length).capacity());
            *largest = target.or(pinned).unwrap_or(0).max(*largest);
        }
    }
    let inherited = bounds.after(tables, frontends.unwrap_or(0));
    let room = demand.map_or(inherited, |demand| bounds.wanted(inherited, demand));

    let targets = spills::pinned_targets(&current)?;
    let mut differs = snat::pinned_capacity(&current)?.is_some_and(|pinned| pinned != sizes.snat_ports());
    for (name, length) in sizes.lengths(&room) {
        let target = TABLES.iter().position(|table| *table == name).and_then(|id| targets[id]);
        let coming = target.map(|capacity| Geometry::for_capacity(capacity).buckets());
        differs |= coming.or(pinned_length(&current.join(name))?).is_some_and(|pinned| pinned != length);
    }
    if differs {
        pins.retire_maps()?;
    }
    Ok((room, frontends.is_some()))
}
