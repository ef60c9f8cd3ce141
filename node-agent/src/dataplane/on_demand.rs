//! A large map that exists only while a balancer needs it. The programs reach it through an array of one map.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};

use super::map::Map;
use super::sys;

/// Makes a map of this name and length.
type Make = fn(&str, u32) -> io::Result<OwnedFd>;

pub struct OnDemand {
    pub name: &'static str,
    pub array: &'static str,
    make: Make,
}

impl OnDemand {
    pub const fn new(name: &'static str, array: &'static str, make: Make) -> Self {
        Self { name, array, make }
    }

    /// Call it before the programs are loaded. aya can't pin such an array.
    pub fn pin_array(&self, folder: &Path) -> Result<()> {
        let path = folder.join(self.array);
        if !path.exists() {
            let model = (self.make)(self.name, 1)?;
            sys::pin(sys::create_array_of_maps(self.array, model.as_fd(), 1)?.as_fd(), &path)?;
        }
        Ok(())
    }

    /// The pin comes last, so a map that is pinned is one that the programs reach.
    pub fn create(&self, folder: &Path, length: u32) -> Result<()> {
        let map = (self.make)(self.name, length).with_context(|| format!("making {}", self.name))?;
        Map::<u32, i32>::open(folder, self.array)?.put(&0, &map.as_raw_fd())?;
        let path = folder.join(self.name);
        sys::found(std::fs::remove_file(&path))?;
        sys::pin(map.as_fd(), &path).with_context(|| format!("pinning {}", self.name))
    }

    /// Makes the programs reach the map if it is pinned, and returns whether it is.
    pub fn adopt(&self, folder: &Path) -> Result<bool> {
        let Some(map) = sys::found(sys::open_pin(&folder.join(self.name)))? else { return Ok(false) };
        let array = Map::<u32, i32>::open(folder, self.array)?;
        if array.get(&0)?.is_none() {
            array.put(&0, &map.as_raw_fd())?;
        }
        Ok(true)
    }

    pub fn remove(&self, folder: &Path) -> Result<()> {
        std::fs::remove_file(folder.join(self.name)).with_context(|| format!("removing {}", self.name))?;
        Map::<u32, i32>::open(folder, self.array)?.set(&0, None)
    }
}
