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
    room: Room,
}

impl Reload {
    /// Blocks for as long as the kernel verifies the programs.
    pub fn prepare(self) -> Result<Staged> {
        let folder = self.maps.with_file_name(STAGED);
        sys::found(fs::remove_dir_all(&folder))?;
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
        Ok(Staged { programs: programs.map_err(kernel::explain_load_error)?, folder, names, room: self.to })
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
        let (maps, Staged { programs, folder, names, room }) = (&*self.maps, staged);
        let mut copies = Vec::new();
        for id in TableId::ALL.into_iter().filter(|id| names.contains(&TABLES[*id as usize])) {
            copies.push((id, maps.table(id).copy_into(&folder, maps.host.secret())?));
        }
        sync(maps, &mut copies)?;
        for is_v4 in families(&names) {
            maps.learned_ids
                .copy_into(&folder, is_v4, maps, alone, |ids| Merger::merge_ids_by(&programs, ids))?;
        }
        for name in names.iter().filter(|name| !TABLES.contains(name)) {
            map::copy_pinned(&self.pins.maps()?.join(name), &folder.join(name))?;
        }
        // The first pass took long. This one leaves the new programs hardly any outdated value.
        sync(maps, &mut copies)?;

        fs::rename(&folder, folder.with_file_name(COMMITTED)).context("committing the new maps")?;
        recover(&self.pins.maps()?)?;
        maps.reopen(&self.pins.maps()?)?;
        self.adopt(programs)?;
        // Programs that await a migration keep forwarding from their own maps until then.
        if self.old_maps.is_empty() {
            self.links.update_all(&self.programs, mtu).context("moving the hooks to the new programs")?;
        }
        self.empty_spills(&room, copies)?;
        self.merger.merge_deferred_ids(alone)
    }

    /// `replaced` are the copies from the tables that the earlier programs used.
    fn empty_spills(&self, room: &Room, mut replaced: Copies) -> Result<()> {
        let (maps, targets) = (&*self.maps, self.maps.spills.targets());
        let is_resized = |id: &TableId| targets[*id as usize] == Some(room.tables[*id as usize]);
        let resized = Vec::from_iter(TableId::ALL.into_iter().filter(is_resized));
        let wait_for_programs = || resized.first().map_or(Ok(()), |id| maps.spills.point_at(*id));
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
    copies.iter_mut().try_for_each(|(id, copy)| {
        copy.sync(&|group| {
            if *id != TableId::ReplyRecords {
                maps.swept.count(group, true);
            }
        })
    })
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
    Ok(sys::found(fs::remove_dir_all(maps.with_file_name(STAGED))).map(drop)?)
}
