//! The files in the state folder: the snapshot, the one before it, and the next while it is written.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::{error, warn};
use ulb_verbs::snapshot::SnapshotFile;

const CURRENT: &str = "associations";
const PREVIOUS: &str = "associations.previous";
const NEXT: &str = "associations.next";

#[derive(Clone)]
pub struct StateDir(pub PathBuf);

impl StateDir {
    /// The latest snapshot that can be read. Those that can't are set aside.
    pub(super) fn load(&self) -> Option<SnapshotFile> {
        [CURRENT, PREVIOUS].into_iter().find_map(|name| {
            let path = self.0.join(name);
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return None,
                bytes => bytes,
            };
            let parsed = bytes.map_err(Into::into).and_then(SnapshotFile::parse);
            let file = parsed.inspect_err(|why| set_aside(&path, why)).ok()?;
            if let Some(damage) = &file.damage {
                warn!("using {} up to its last whole save, because after that {damage}", path.display());
            }
            Some(file)
        })
    }

    /// It takes the snapshot's place only with [`Self::promote`].
    pub(super) fn create_next(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        self.discard_next()?;
        File::options().write(true).create_new(true).mode(0o600).open(self.0.join(NEXT))
    }

    pub(super) fn discard_next(&self) -> io::Result<()> {
        unless_missing(fs::remove_file(self.0.join(NEXT)))
    }

    pub(super) fn promote(&self) -> io::Result<()> {
        unless_missing(fs::rename(self.0.join(CURRENT), self.0.join(PREVIOUS)))?;
        fs::rename(self.0.join(NEXT), self.0.join(CURRENT))?;
        File::open(&self.0)?.sync_all()
    }

    pub(super) fn has_snapshot(&self) -> bool {
        self.0.join(CURRENT).exists()
    }

    pub fn remove_snapshots(&self) -> Result<()> {
        let paths = [PREVIOUS, CURRENT, NEXT].map(|name| self.0.join(name));
        paths.iter().flat_map(|path| [path.clone(), aside(path)]).try_for_each(|path| {
            unless_missing(fs::remove_file(&path)).with_context(|| format!("can't remove {}", path.display()))
        })
    }
}

fn aside(path: &Path) -> PathBuf {
    path.with_added_extension("unreadable")
}

fn set_aside(path: &Path, why: &anyhow::Error) {
    let outcome = match fs::rename(path, aside(path)) {
        Ok(()) => format!("It is set aside as {}", aside(path).display()),
        Err(error) => format!("It can't be set aside either: {error}"),
    };
    error!("can't restore {}: {why}. {outcome}, and any earlier snapshot is used", path.display());
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
