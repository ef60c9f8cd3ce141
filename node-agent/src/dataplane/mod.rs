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
mod pins;
mod ring;
mod sizes;
mod snat;
mod swept;
mod sys;
mod table;
mod tables;
mod without_btf;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::hook::Hook;
pub use self::host::HostEntry;
pub use self::learned_ids::{IdCursor, IdTables};
pub use self::links::{AttachPoint, Links, Standing};
pub use self::load::{Program, Programs};
pub use self::map::Map;
pub use self::maps::Maps;
pub use self::merger::Merger;
pub use self::old_maps::OldMaps;
pub use self::pins::{Pins, is_on_bpffs, mount_bpffs};
pub use self::ring::{AsyncRing, ChangesRing, HeldHandOff, HeldRing, TraceRing};
pub use self::sizes::Sizes;
pub use self::snat::SnatTables;
pub use self::table::{SweepAction, Table};
pub use self::tables::Tables;

pub struct Dataplane {
    pub programs: Programs,
    pub maps: Arc<Maps>,
    pub links: Links,
    /// The maps to migrate from, the newest first.
    pub old_maps: Vec<OldMaps>,
    pins: Pins,
}

impl Dataplane {
    /// Loads this release's programs over the pinned maps, or over new ones if those are of another size
    /// or layout. Nothing is attached or updated yet.
    pub fn open(pin_dir: &Path, sizes: &Sizes) -> Result<Self> {
        kernel::ensure_usable()?;
        let pins = Pins::lock(pin_dir)?;
        // This fails on the maps of a later release, before anything is changed.
        pins.old_generations()?;
        for (name, length) in sizes.lengths() {
            if map::pinned_length(&pins.maps()?.join(name))?.is_some_and(|pinned| pinned != length) {
                pins.retire_maps()?;
            }
        }
        let old_maps =
            pins.old_generations()?.into_iter().filter_map(|folder| OldMaps::open(folder).transpose());
        let old_maps = old_maps.collect::<Result<_>>()?;
        let programs = load::load(&pins.maps()?, sizes).map_err(kernel::explain_load_error)?;
        let maps = Arc::new(Maps::open(&pins.maps()?)?);
        for (name, program) in programs.by_name() {
            let path = pins.programs()?.join(name);
            let next = path.with_file_name("next");
            sys::found(std::fs::remove_file(&next))?;
            let pinned = sys::pin(program.as_fd(), &next).and_then(|()| std::fs::rename(&next, &path));
            pinned.with_context(|| format!("pinning {}", path.display()))?;
        }
        Ok(Self { programs, maps, links: Links::open(pins.links()?)?, old_maps, pins })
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
        Merger::new(&self.programs)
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
