//! Carrying associations and reply records over from earlier maps, while those still forward.

use std::sync::Arc;

use anyhow::Result;
use ulb_core::portable::Dictionary;
use ulb_layout::Record;
use ulb_layout::table::{Key, Value};

use crate::dataplane::{Merger, Predecessor};

const BATCH: usize = 4096;

pub struct Succession<'a> {
    old: &'a mut Predecessor,
    translator: Translator<'a>,
    lost_changes: u64,
}

struct Translator<'a> {
    old: Dictionary,
    new: Arc<Dictionary>,
    /// The old maps' tick, which stands still, and the real one.
    ticks: (u32, u32),
    merger: &'a Merger,
    requests: Vec<Record>,
}

impl<'a> Succession<'a> {
    /// Copies all that the old maps hold. The new ones must have their config.
    pub fn begin(
        old: &'a mut Predecessor,
        new: Arc<Dictionary>,
        merger: &'a Merger,
        now: u32,
    ) -> Result<Self> {
        old.host.start_reporting();
        while old.changes.pop().is_some() {}
        let words = Dictionary::new(old.tables.pools()?.iter().map(|(id, image)| (*id, image)));
        let translator =
            Translator { old: words, new, ticks: (old.host.tick(), now), merger, requests: Vec::new() };
        let mut succession = Self { lost_changes: old.host.lost_changes(), old, translator };
        succession.copy_associations()?;
        succession.copy_reply_records()?;
        succession.follow_changes()?;
        Ok(succession)
    }

    /// Copies what came since, once the old programs are detached.
    pub fn finish(mut self) -> Result<()> {
        self.follow_changes()?;
        if self.old.host.lost_changes() != self.lost_changes {
            self.copy_associations()?;
        }
        Ok(())
    }

    fn copy_associations(&mut self) -> Result<()> {
        self.old.tables.walk_associations(|key, value| self.translator.association(key, value))?;
        self.translator.flush()
    }

    fn copy_reply_records(&mut self) -> Result<()> {
        self.old.tables.reply_records.walk(|key, value| self.translator.reply_record(key, value))?;
        self.translator.flush()
    }

    fn follow_changes(&mut self) -> Result<()> {
        while let Some(change) = self.old.changes.pop() {
            self.translator.association(&change.key, change.value)?;
        }
        self.translator.flush()
    }
}

impl Translator<'_> {
    fn association(&mut self, key: &Key<3>, value: Value) -> Result<()> {
        let placed = self
            .old
            .describe(key, self.aged(value))
            .and_then(|association| self.new.place(&association).ok());
        self.push(placed.map(|(key, value)| Record::new(key, value, 0)))
    }

    fn reply_record(&mut self, key: &Key<3>, value: Value) -> Result<()> {
        let value = self.old.reply_record_in(&self.new, self.aged(value));
        self.push(value.map(|value| Record::new(*key, value, Record::REPLY_RECORD)))
    }

    fn aged(&self, value: Value) -> Value {
        if value.tick() == self.ticks.0 { value.seen_at(self.ticks.1) } else { value }
    }

    fn push(&mut self, request: Option<Record>) -> Result<()> {
        self.requests.extend(request);
        if self.requests.len() < BATCH { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        self.merger.merge(&mut self.requests)?;
        self.requests.clear();
        Ok(())
    }
}
