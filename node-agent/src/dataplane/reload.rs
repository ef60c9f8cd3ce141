//! Giving some maps another size in a running agent.
//!
//! New programs are loaded over new maps of those sizes, and share all other maps with the running programs. So ids,
//! counters and rings stay as they are. The new maps are pinned in `staged/`. Renaming that to `committed/` is the
//! moment from which they count, and they then move on to `maps/`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ulb_core::room::Room;
use ulb_layout::spill::TableId;

use super::load::{self, Programs};
use super::sizes::{Sizes, TABLES};
use super::table_copy::TableCopy;
use super::tables::Exclusive;
use super::{Dataplane, Maps, Merger, kernel, learned_ids, map, sys};

const STAGED: &str = "staged";
const COMMITTED: &str = "committed";

/// What [`Reload::prepare`] needs, so that it can run on another thread.
pub struct Reload {
    maps: PathBuf,
    sizes: Sizes,
    from: Room,
    to: Room,
}

/// Verified programs, and their new maps, which are still empty.
pub struct Staged {
    programs: Programs,
    folder: PathBuf,
    /// The maps that get another size.
    names: Vec<&'static str>,
}

impl Staged {
    pub fn discard(self) -> Result<()> {
        fs::remove_dir_all(&self.folder).context("removing maps that were never used")
    }
}

impl Reload {
    /// Blocks for as long as the kernel verifies the programs.
    pub fn prepare(self) -> Result<Staged> {
        let folder = self.maps.with_file_name(STAGED);
        sys::found(fs::remove_dir_all(&folder)).with_context(|| format!("removing {}", folder.display()))?;
        fs::create_dir(&folder).with_context(|| format!("making {}", folder.display()))?;
        let lengths = self.sizes.lengths(&self.to).into_iter().zip(self.sizes.lengths(&self.from));
        let names = Vec::from_iter(lengths.filter(|(new, old)| new != old).map(|((name, _), _)| name));
        let mut own = names.clone();
        for is_v4 in families(&names) {
            own.push(learned_ids::pin_array(&folder, is_v4)?);
        }
        let pins = Vec::from_iter(own.into_iter().map(|name| (name, folder.join(name))));
        let programs = load::make_maps(&self.maps, &self.sizes, &self.to, &pins).and_then(load::verify_all);
        let programs = programs.inspect_err(|_| drop(fs::remove_dir_all(&folder)));
        Ok(Staged { programs: programs.map_err(kernel::explain_load_error)?, folder, names })
    }
}

/// Whether each of these maps that is an association table is IPv4's.
fn families(names: &[&str]) -> impl Iterator<Item = bool> {
    [true, false].into_iter().zip(TABLES).filter(|(_, table)| names.contains(table)).map(|(is_v4, _)| is_v4)
}

impl Dataplane {
    pub fn reload(&self, to: Room) -> Result<Reload> {
        Ok(Reload { maps: self.pins.maps()?, sizes: self.sizes, from: self.maps.room(), to })
    }

    /// Fills the new maps, and moves every hook to the new programs. `mtu` gives an interface's MTU.
    pub fn switch_to(&mut self, staged: Staged, alone: &Exclusive, mtu: impl Fn(u32) -> u32) -> Result<()> {
        let (maps, Staged { programs, folder, names }) = (&*self.maps, staged);
        let mut copies = Vec::new();
        for id in TableId::ALL.into_iter().filter(|id| names.contains(&TABLES[*id as usize])) {
            copies.push((id, maps.table(id).copy_into(&folder, maps.host.secret())?));
        }
        sync(maps, &mut copies)?;
        let (old_slots, old_ids) = (maps.slots(), maps.learned_ids.tables());
        let copy_ids = |programs: &Programs| {
            families(&names).try_for_each(|is_v4| {
                old_ids.copy(&old_slots, is_v4, |ids| Merger::merge_ids_by(programs, ids))
            })
        };
        families(&names).try_for_each(|is_v4| old_ids.make_successor(&folder, is_v4))?;
        copy_ids(&programs)?;
        for name in names.iter().filter(|name| !TABLES.contains(name)) {
            map::copy_pinned(&self.pins.maps()?.join(name), &folder.join(name))?;
        }
        // The first pass took long. This one leaves the new programs hardly any outdated value.
        sync(maps, &mut copies)?;

        fs::rename(&folder, folder.with_file_name(COMMITTED)).context("committing the new maps")?;
        recover(&self.pins.maps()?)?;
        maps.reopen(&self.pins.maps()?)?;
        self.adopt(programs)?;
        self.move_hooks(mtu)?;
        self.empty_spills(copies)?;
        // The old programs have learned ids until their hooks moved.
        copy_ids(&self.programs)?;
        self.merger.merge_deferred_ids(alone)
    }

    /// Goes on with a switch that an earlier agent has committed. Call this before anything walks the tables, since
    /// entries may exist twice.
    pub fn finish_switch(&mut self, mtu: impl Fn(u32) -> u32) -> Result<()> {
        if self.resized().is_empty() {
            return Ok(());
        }
        self.move_hooks(mtu)?;
        self.empty_spills(Vec::new())
    }

    fn move_hooks(&mut self, mtu: impl Fn(u32) -> u32) -> Result<()> {
        // Programs that await a migration keep forwarding from their own maps until then.
        if self.old_maps.is_empty() {
            self.links.update_all(&self.programs, mtu).context("moving the hooks to the new programs")?;
        }
        Ok(())
    }

    /// The tables that have their target's size, and still have a spill table.
    fn resized(&self) -> Vec<TableId> {
        let (targets, room) = (self.maps.spills.targets(), self.maps.room());
        let is_resized = |id: &TableId| targets[*id as usize] == Some(room.tables[*id as usize]);
        TableId::ALL.into_iter().filter(is_resized).collect()
    }

    /// `replaced` are the copies from the tables that the earlier programs used.
    fn empty_spills(&self, mut replaced: Copies) -> Result<()> {
        let maps = &*self.maps;
        // A spill table that would crowd its table stays open until the next size is there.
        TableId::ALL.into_iter().try_for_each(|id| maps.raise_target(id))?;
        let (resized, targets) = (self.resized(), maps.spills.targets());
        let spilling = TableId::ALL.into_iter().find(|id| targets[*id as usize].is_some());
        let wait_for_programs = || spilling.map_or(Ok(()), |id| maps.spills.point_at(id));
        resized.iter().try_for_each(|id| maps.spills.close(*id))?;
        wait_for_programs()?;
        sync(maps, &mut replaced)?;
        drop(replaced);

        let copy = |id: &TableId| Ok((*id, maps.table(*id).copy_from_spill(maps.host.secret())?));
        let mut copies = resized.iter().map(copy).collect::<Result<Copies>>()?;
        sync(maps, &mut copies)?;
        // A program that missed an entry just before it was copied must still find it in the spill table.
        wait_for_programs()?;
        sync(maps, &mut copies)?;
        resized.iter().try_for_each(|id| maps.spills.end(maps, *id))
    }
}

type Copies = Vec<(TableId, Box<dyn TableCopy>)>;

fn sync(maps: &Maps, copies: &mut Copies) -> Result<()> {
    let synced = copies.iter_mut().try_for_each(|(id, copy)| {
        copy.sync(&|group| {
            if *id != TableId::ReplyRecords {
                maps.swept.count(group, true);
            }
        })
    });
    maps.snat.note_copy();
    synced
}

/// Completes a commit, and drops maps that were only staged.
pub(super) fn recover(maps: &Path) -> Result<()> {
    let committed = maps.with_file_name(COMMITTED);
    if let Some(pins) = sys::found(fs::read_dir(&committed))? {
        for pin in pins.collect::<Result<Vec<_>, _>>()? {
            fs::rename(pin.path(), maps.join(pin.file_name())).context("moving a new map into place")?;
        }
        fs::remove_dir(&committed)?;
    }
    // If this fails, the next resize says so.
    _ = fs::remove_dir_all(maps.with_file_name(STAGED));
    Ok(())
}
