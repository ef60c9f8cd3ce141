//! Reads a snapshot, up to its last whole save.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use ulb_layout::learned_ids::LearnedIds;

use super::{END, LAG, MAGIC, NAMES, Names, RECORDS, Record, SavedBackend, VERSION};
use crate::HeldId;
use crate::archive::Entry;
use crate::text::plain;

#[derive(Debug, Default)]
pub struct SnapshotFile {
    /// Why the saves after the last whole one can't be read. A power cut during a save leaves this.
    pub damage: Option<String>,
    /// Of the last whole save.
    pub tick: u32,
    backends: BTreeMap<u32, SavedBackend>,
    vips: BTreeMap<u32, SocketAddr>,
    records: Vec<Bytes>,
}

pub struct SavedAssociation<'a> {
    pub client: SocketAddr,
    pub backend: &'a SavedBackend,
    pub vip: Option<SocketAddr>,
    pub tick: u32,
    pub established: bool,
    /// See [`Record::snat`].
    pub snat: Option<(SocketAddr, u32)>,
    pub ids: LearnedIds,
}

#[derive(Default)]
struct Save {
    names: Vec<Names>,
    records: Vec<Bytes>,
    tick: u32,
}

impl SnapshotFile {
    /// Fails unless at least the first save is whole.
    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        let (mut input, mut file) = (Bytes::from(bytes), Self::default());
        take_version(&mut input)?;
        file.apply(take_save(&mut input)?);
        while !input.is_empty() && file.damage.is_none() {
            match take_save(&mut input) {
                Ok(save) => file.apply(save),
                Err(damage) => file.damage = Some(damage.to_string()),
            }
        }
        Ok(file)
    }

    fn apply(&mut self, save: Save) {
        for Names { backends, vips } in save.names {
            self.vips.extend(vips);
            for (number, backend) in backends {
                self.backends.remove(&number);
                self.backends.extend(backend.map(|backend| (number, backend)));
            }
        }
        self.records.extend(save.records);
        self.tick = save.tick;
    }

    pub fn backends(&self) -> impl Iterator<Item = &SavedBackend> {
        self.backends.values()
    }

    /// The latest first. Of a client's several, that one counts.
    pub fn associations(&self) -> impl Iterator<Item = SavedAssociation<'_>> {
        let records = self.records.iter().rev().flat_map(|frame| records(frame).map_while(Result::ok));
        records.filter_map(|Record { client, backend, vip, tick, established, snat, ids }| {
            let (backend, vip) = (self.backends.get(&backend)?, self.vips.get(&vip).copied());
            Some(SavedAssociation { client, backend, vip, tick, established, snat, ids })
        })
    }

    /// As `export` would print them, with the least idle time that each can have. If the file has only one balancer, it need not be the named one.
    pub fn entries(
        &self,
        namespace: Option<&str>,
        name: Option<&str>,
    ) -> Result<impl Iterator<Item = Entry>> {
        let full_name = |it: &SavedBackend| format!("{}/{}", it.namespace, it.balancer);
        let fits = |it: &&SavedBackend| {
            namespace.is_none_or(|namespace| namespace == it.namespace)
                && name.is_none_or(|name| name == it.balancer || name == full_name(it))
        };
        let uid = only_uid(self.backends()).or_else(|| only_uid(self.backends().filter(fits)));
        let uid = uid.with_context(|| {
            let all = Vec::from_iter(BTreeSet::from_iter(self.backends().map(full_name)));
            plain(&format!("name one of the snapshot's balancers, which are: [{}]", all.join(", ")))
        })?;
        let mut seen = HashSet::new();
        let latest =
            self.associations().filter(move |it| it.backend.balancer_uid == uid && seen.insert(it.client));
        Ok(latest.map(|it| Entry {
            client: it.client,
            backend: it.backend.identity.clone(),
            vip: it.vip,
            idle_seconds: self.tick.saturating_sub(it.tick).saturating_sub(LAG),
            established: it.established,
            snat: it.snat.map(|(mapped, _)| mapped),
            // The file does not say how long ids are, and zeroes at the end change nothing.
            learned_ids: HeldId::list(it.ids, 8),
        }))
    }
}

fn only_uid<'a>(mut backends: impl Iterator<Item = &'a SavedBackend>) -> Option<&'a str> {
    let first = &backends.next()?.balancer_uid;
    backends.all(|it| it.balancer_uid == *first).then_some(first)
}

fn take_version(input: &mut Bytes) -> Result<()> {
    let line = input.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
    let digits = line.strip_prefix(MAGIC).and_then(|rest| str::from_utf8(rest.strip_suffix(b"\n")?).ok());
    let version: u32 = digits.and_then(|it| it.parse().ok()).context("it lacks a snapshot's first line")?;
    ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}: upgrade ulb");
    input.advance(line.len());
    Ok(())
}

fn take_save(input: &mut Bytes) -> Result<Save> {
    let mut save = Save::default();
    loop {
        let (kind, mut content) = take_frame(input)?;
        match kind {
            NAMES => save.names.push(serde_json::from_slice(&content).context(CORRUPT)?),
            RECORDS if records(&content).all(|record| record.is_ok()) => save.records.push(content),
            END => return Ok(Save { tick: content.try_get_u32().context(CORRUPT)?, ..save }),
            _ => bail!(CORRUPT),
        }
    }
}

const CORRUPT: &str = "it is corrupt";

fn take_frame(input: &mut Bytes) -> Result<(u8, Bytes)> {
    const HEAD: usize = 1 + size_of::<u32>();
    let length = input.get(1..HEAD).map(|mut length| HEAD + length.get_u32() as usize);
    let length =
        length.filter(|length| length + size_of::<u32>() <= input.len()).context("it is cut short")?;
    let frame = input.split_to(length);
    ensure!(input.get_u32() == crc32fast::hash(&frame), CORRUPT);
    Ok((frame[0], frame.slice(HEAD..)))
}

fn records(mut frame: &[u8]) -> impl Iterator<Item = Result<Record>> {
    std::iter::from_fn(move || (!frame.is_empty()).then(|| Record::take(&mut frame)))
}
