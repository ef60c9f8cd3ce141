//! Writes a snapshot, one save after the other.

use std::collections::HashMap;
use std::io::{self, Write};
use std::mem::take;
use std::net::SocketAddr;

use super::{END, MAGIC, NAMES, Names, RECORDS, Record, SavedBackend, VERSION};

const FRAME_BYTES: usize = 1 << 18;

/// After an error, start another file.
pub struct SnapshotWriter<W> {
    out: W,
    length: u64,
    /// The length at the end of the last save.
    saved_length: u64,
    vips: HashMap<SocketAddr, u32>,
    /// These two have yet to be written.
    names: Names,
    records: Vec<u8>,
}

impl<W: Write> SnapshotWriter<W> {
    pub fn start(mut out: W) -> io::Result<Self> {
        let line = [MAGIC, format!("{VERSION}\n").as_bytes()].concat();
        out.write_all(&line)?;
        let (vips, names, records) = Default::default();
        Ok(Self { out, length: line.len() as u64, saved_length: 0, vips, names, records })
    }

    pub fn out(&self) -> &W {
        &self.out
    }

    /// In bytes.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Says what a number stands for from now on. `None` ends the backend's associations.
    pub fn name_backend(&mut self, number: u32, backend: Option<SavedBackend>) {
        self.names.backends.insert(number, backend);
    }

    pub fn number_vip(&mut self, vip: SocketAddr) -> u32 {
        let next = self.vips.len() as u32 + 1;
        *self.vips.entry(vip).or_insert_with(|| {
            self.names.vips.insert(next, vip);
            next
        })
    }

    pub fn add(&mut self, record: &Record) -> io::Result<()> {
        record.put(&mut self.records);
        if self.records.len() < FRAME_BYTES { Ok(()) } else { self.write_records() }
    }

    /// Returns whether there was anything to save. If not, nothing is written.
    pub fn end_save(&mut self, tick: u32) -> io::Result<bool> {
        self.write_records()?;
        let names = take(&mut self.names);
        if !names.backends.is_empty() || !names.vips.is_empty() {
            self.write_frame(NAMES, &serde_json::to_vec(&names)?)?;
        }
        if self.length == self.saved_length {
            return Ok(false);
        }
        self.write_frame(END, &tick.to_be_bytes())?;
        self.saved_length = self.length;
        Ok(true)
    }

    fn write_records(&mut self) -> io::Result<()> {
        let records = take(&mut self.records);
        if records.is_empty() { Ok(()) } else { self.write_frame(RECORDS, &records) }
    }

    fn write_frame(&mut self, kind: u8, content: &[u8]) -> io::Result<()> {
        let mut frame = [&[kind][..], &(content.len() as u32).to_be_bytes(), content].concat();
        frame.extend(crc32fast::hash(&frame).to_be_bytes());
        self.length += frame.len() as u64;
        self.out.write_all(&frame)
    }
}
