//! A file on its way to the agents.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Seek};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use super::lines::{Entry, write_end, write_entry, write_start};
use super::reader::read;
use crate::snapshot::{MAGIC, SnapshotFile};

/// A copy that was checked to its end, so that a mistake in the last line imports nothing. It is kept
/// in a temporary file, and each clone reads it at its own pace.
#[derive(Clone)]
pub struct Upload {
    copy: Arc<Mutex<File>>,
    offset: u64,
}

impl Upload {
    /// Reads and checks the file. The path `-` means standard input. The names pick one of a snapshot's balancers.
    pub fn of(path: &Path, namespace: Option<&str>, name: Option<&str>) -> Result<Self> {
        let check = |input: &mut dyn Read| {
            let mut bytes = Vec::new();
            input.take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
            if bytes != MAGIC {
                return Self::copy(read(bytes.chain(input)));
            }
            input.read_to_end(&mut bytes)?;
            let snapshot = SnapshotFile::parse(bytes)?;
            if let Some(damage) = &snapshot.damage {
                eprintln!(
                    "warning: importing the snapshot up to its last whole save, because after that {damage}"
                );
            }
            Self::copy(snapshot.entries(namespace, name)?.map(Ok))
        };
        if path == Path::new("-") {
            ensure!(!io::stdin().is_terminal(), "give the file with -f, or pipe it in");
            return check(&mut io::stdin().lock()).context("standard input");
        }
        File::open(path)
            .map_err(Into::into)
            .and_then(|mut file| check(&mut file))
            .with_context(|| path.display().to_string())
    }

    fn copy(entries: impl Iterator<Item = Result<Entry>>) -> Result<Self> {
        let copy =
            tempfile::tempfile().context("can't make a temporary copy: set TMPDIR to a writable folder")?;
        let mut copy = BufWriter::new(copy);
        write_start(&mut copy)?;
        for entry in entries {
            write_entry(&mut copy, &entry?)?;
        }
        write_end(&mut copy)?;
        Ok(Self { copy: Arc::new(Mutex::new(copy.into_inner()?)), offset: 0 })
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut copy = self.copy.lock().unwrap_or_else(PoisonError::into_inner);
        copy.seek(io::SeekFrom::Start(self.offset))?;
        let length = copy.read(buffer)?;
        self.offset += length as u64;
        Ok(length)
    }
}
