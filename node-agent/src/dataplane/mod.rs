//! The kernel's side of the agent: programs, maps and links, all pinned. It decides nothing.

mod client_rates;
mod counters;
mod hook;
mod host;
pub mod kernel;
mod learned_ids;
mod links;
mod load;
mod map;
mod maps;
mod merger;
mod old_maps;
mod on_demand;
mod own_clients;
mod pins;
mod reload;
mod ring;
mod sizes;
mod snat;
mod spills;
mod start;
mod swept;
mod sys;
mod table;
mod table_copy;
mod tables;
mod without_btf;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ulb_core::room::Demand;

pub use self::hook::Hook;
pub use self::host::HostEntry;
pub use self::learned_ids::{IdCursor, IdTables};
pub use self::links::{AttachPoint, Links, Standing};
pub use self::load::{CurrentPrograms, Program, Programs};
pub use self::map::Map;
pub use self::maps::Maps;
pub use self::merger::Merger;
pub use self::old_maps::OldMaps;
pub use self::pins::{Pins, is_on_bpffs, mount_bpffs};
pub use self::reload::Staged;
pub use self::ring::{AsyncRing, ChangesRing, HeldHandOff, HeldRing, TraceRing};
pub use self::sizes::Sizes;
pub use self::snat::{SnatMaps, SnatTables};
pub use self::table::{SweepAction, Table};
pub use self::tables::{Slots, Tables};

pub struct Dataplane {
    pub programs: CurrentPrograms,
    pub maps: Arc<Maps>,
    pub links: Links,
    /// The maps to migrate from, the newest first.
    pub old_maps: Vec<OldMaps>,
    pins: Pins,
    sizes: Sizes,
    merger: Merger,
}

impl Dataplane {
    /// Loads this release's programs over maps of the full sizes: the pinned ones, or new ones if those are of another
    /// size or layout. Nothing is attached or updated yet.
    pub fn open(pin_dir: &Path, sizes: &Sizes) -> Result<Self> {
        Self::open_for(pin_dir, sizes, Some(&Demand::BOUNDLESS))
    }

    /// The same, over maps that are as large as what they hold and `demand` need.
    ///
    /// The programs are not loaded if there is neither a demand nor an earlier agent's maps to go by. [`Self::reload`]
    /// loads them then.
    pub fn open_for(pin_dir: &Path, sizes: &Sizes, demand: Option<&Demand>) -> Result<Self> {
        kernel::ensure_usable()?;
        let pins = Pins::lock(pin_dir)?;
        let (room, is_inherited) = start::settle_room(&pins, sizes, demand)?;
        let old_maps =
            pins.old_generations()?.into_iter().filter_map(|folder| OldMaps::open(folder).transpose());
        let old_maps = old_maps.collect::<Result<_>>()?;
        let object = load::make_maps(&pins.maps()?, sizes, &room, &[]).map_err(kernel::explain_load_error)?;
        let maps = Arc::new(Maps::open(&pins.maps()?, sizes)?);
        maps.spills.recover(&maps)?;
        let (links, merger) = (Links::open(pins.links()?)?, Merger::new(Arc::clone(&maps)));
        let programs = CurrentPrograms::default();
        let mut dataplane = Self { programs, maps, links, old_maps, pins, sizes: *sizes, merger };
        if is_inherited || demand.is_some() {
            dataplane.adopt(load::verify_all(object).map_err(kernel::explain_load_error)?)?;
        }
        Ok(dataplane)
    }

    fn adopt(&mut self, programs: Programs) -> Result<()> {
        self.merger.follow(&programs)?;
        for (name, program) in self.programs.0.insert(programs).by_name() {
            let path = self.pins.programs()?.join(name);
            let next = path.with_file_name("next");
            sys::found(std::fs::remove_file(&next))?;
            let pinned = sys::pin(program.as_fd(), &next).and_then(|()| std::fs::rename(&next, &path));
            pinned.with_context(|| format!("pinning {}", path.display()))?;
        }
        Ok(())
    }

    pub fn trace_ring(&self) -> Result<TraceRing> {
        TraceRing::open(&self.pins.maps()?.join("TRACE"))
    }

    pub fn changes_ring(&self) -> Result<ChangesRing> {
        ChangesRing::open(&self.pins.maps()?.join("CHANGES"))
    }

    pub fn held_ring(&self) -> Result<HeldRing> {
        HeldRing::open(&self.pins.maps()?.join("HELD"))
    }

    pub fn merger(&self) -> Result<Merger> {
        Ok(self.merger.clone())
    }
}

/// Detaches every program, and removes every pin.
pub fn remove(pins: Pins) -> Result<()> {
    let mut links = Links::open(pins.links()?)?;
    for place in links.places().collect::<Vec<_>>() {
        links
            .remove(place)
            .with_context(|| format!("detaching {} from interface {}", place.0.name(), place.1))?;
    }
    pins.remove()
}
