//! The kernel's side of the agent: programs, maps and links, all pinned. It decides nothing.

mod host;
mod links;
mod load;
mod map;
mod maps;
mod pins;
mod sizes;
mod sys;
mod table;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::host::HostEntry;
pub use self::links::{Hook, Links, Place};
pub use self::load::{Program, Programs, TraceRing};
pub use self::map::Map;
pub use self::maps::Maps;
pub use self::pins::{Pins, is_on_bpffs, mount_bpffs};
pub use self::sizes::Sizes;
pub use self::table::{Table, Verdict};

pub struct Dataplane {
    pub programs: Programs,
    pub maps: Arc<Maps>,
    pub links: Links,
    pins: Pins,
}

impl Dataplane {
    /// Loads this release's programs over whatever maps are pinned. Nothing is attached or updated yet.
    pub fn open(pin_dir: &Path, sizes: &Sizes) -> Result<Self> {
        let pins = Pins::lock(pin_dir)?;
        let programs = load::load(&pins.maps()?, sizes)?;
        let maps = Arc::new(Maps::open(&pins.maps()?)?);
        for (name, program) in programs.by_name() {
            let path = pins.programs()?.join(name);
            sys::found(std::fs::remove_file(&path))?;
            sys::pin(program.as_fd(), &path).with_context(|| format!("pinning {}", path.display()))?;
        }
        Ok(Self { programs, maps, links: Links::open(pins.links()?)?, pins })
    }

    pub fn trace_ring(&self) -> Result<TraceRing> {
        TraceRing::open(&self.pins.maps()?)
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
