//! The folder on bpffs that keeps the data plane alive without an agent.
//!
//! It holds `links/`, and for each layout version `vN/maps/` and `vN/programs/`.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

/// Long enough for an agent that was just told to stop.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Only one process at a time has it.
pub struct Pins {
    root: PathBuf,
    _lock: File,
}

impl Pins {
    pub fn lock(root: &Path) -> Result<Self> {
        ensure!(
            is_on_bpffs(root)?,
            "{} is not on a BPF file system: run `ulb-agent mount-bpffs`, or give another --pin-dir",
            root.display()
        );
        make_folder(root)?;
        let lock = File::open(root).with_context(|| format!("opening {}", root.display()))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { root: root.to_owned(), _lock: lock }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => {
                    bail!("another ulb-agent is using {}: stop it first", root.display())
                }
                Err(TryLockError::Error(error)) => return Err(error).context("locking the pin folder"),
            }
        }
    }

    pub fn links(&self) -> Result<PathBuf> {
        self.folder("links")
    }

    pub fn maps(&self) -> Result<PathBuf> {
        self.folder(&format!("v{}/maps", ulb_layout::VERSION))
    }

    pub fn programs(&self) -> Result<PathBuf> {
        self.folder(&format!("v{}/programs", ulb_layout::VERSION))
    }

    fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join(name);
        make_folder(&folder)?;
        Ok(folder)
    }

    /// Removes only what ulb pins, since the folder that the user named may hold others' pins.
    pub fn remove(self) -> Result<()> {
        for entry in fs::read_dir(&self.root)? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_version = name.strip_prefix('v').is_some_and(|number| number.parse::<u32>().is_ok());
            if is_version || name == "links" {
                fs::remove_dir_all(&path).with_context(|| format!("removing {}", path.display()))?;
            }
        }
        // This fails where others' pins are left, or the folder is a mount point.
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

fn make_folder(path: &Path) -> Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("can't make {}: the agent must run as root", path.display()))
}

/// Whether the path, or the nearest folder above it that exists, is.
pub fn is_on_bpffs(path: &Path) -> Result<bool> {
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    let file_system = statfs(existing).with_context(|| format!("examining {}", existing.display()))?;
    Ok(file_system.filesystem_type() == BPF_FS_MAGIC)
}

/// Does nothing if one is there already.
pub fn mount_bpffs(path: &Path) -> Result<()> {
    if is_on_bpffs(path)? {
        return Ok(());
    }
    make_folder(path)?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), path, Some("bpf"), flags, Some("mode=700")).with_context(|| {
        format!("can't mount a BPF file system on {}: that takes CAP_SYS_ADMIN", path.display())
    })
}
