//! `export` and `import`. Only a node that has every association takes part: on another, nothing
//! would keep an imported one up to date.

use std::collections::HashMap;
use std::io::BufRead;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use tracing::info;
use ulb_core::desired::{Affinity, Balancer};
use ulb_core::plan::Family;
use ulb_core::portable::{Association, SnatMapping};
use ulb_layout::table::Value;
use ulb_verbs::answers::Imported;
use ulb_verbs::archive::{self, Entry};
use ulb_verbs::wire::Record;
use ulb_verbs::{Filter, HeldId};

use super::agent::Agent;
use super::associations;
use super::reply::Reply;
use super::roles::{self, Role};
use super::subject::Subject;
use crate::engine::Importer;

/// Small enough that a backend's id is not given to another between its look-up and the merge.
const BATCH: usize = 4096;

pub fn export(agent: &Agent, subject: &Subject, filter: &Filter, reply: &mut Reply) -> Result<()> {
    if !join(agent, subject, reply)? {
        return Ok(());
    }
    associations::walk(agent, subject, filter, |row, backend| {
        let (client, vip, idle_seconds, established) =
            (row.client, row.vip, row.idle_seconds, row.established);
        reply.send(&Record::Entry(Entry {
            client,
            backend: backend.identity.clone(),
            vip,
            idle_seconds,
            established,
            snat: row.snat,
            learned_ids: row.learned_ids,
        }))
    })
}

pub fn import(
    agent: &Agent,
    importer: &Importer,
    subject: &Subject,
    file: impl BufRead,
    reply: &mut Reply,
) -> Result<()> {
    let balancer = &subject.placed.balancer;
    ensure!(
        balancer.affinity != Affinity::None,
        "the balancer keeps no associations: its affinity is by None"
    );
    if !join(agent, subject, reply)? {
        return Ok(());
    }
    let resolver = EntryResolver::new(balancer, agent.inspector.tick());
    let (mut entries, mut counts) = (archive::read_upload(file).peekable(), Imported::default());
    let mut has_ids = false;
    while entries.peek().is_some() {
        let batch = entries.by_ref().take(BATCH).map(|entry| Ok(resolver.association(&entry?)));
        let batch = batch.collect::<Result<Vec<_>>>()?;
        has_ids |= batch.iter().flatten().any(|it| !it.ids.is_empty());
        merge(importer, &batch, &mut counts)?;
    }
    if has_ids {
        importer.wait_for_ids()?;
    }
    info!(namespace = balancer.namespace, name = balancer.name, ?counts, "imported associations on request");
    reply.send(&Record::Imported(counts))
}

/// Returns whether this node takes part, and if so, tells the client.
fn join(agent: &Agent, subject: &Subject, reply: &mut Reply) -> Result<bool> {
    let has_all = roles::role(&agent.inspector, &subject.placed)? != Role::None;
    if has_all {
        reply.send(&Record::HasAll)?;
    }
    Ok(has_all)
}

fn merge(importer: &Importer, batch: &[Option<Association>], counts: &mut Imported) -> Result<()> {
    importer.wait_for_room();
    let id_map = importer.id_map();
    let places = batch.iter().flatten().filter_map(|it| importer.prepare(&id_map, it).transpose());
    let places = places.collect::<Result<Vec<_>>>()?;
    counts.unknown_backend += (batch.len() - places.len()) as u64;
    let mut records = places.clone();
    importer.merge(&mut records)?;
    importer.adopt_ids(&id_map, batch.iter().flatten())?;
    for (offered, held) in places.iter().zip(records) {
        *match held.value {
            Value::FREE => &mut counts.no_room,
            held if held.backend() == offered.value.backend() => &mut counts.imported,
            _ => &mut counts.has_another_backend,
        } += 1;
    }
    Ok(())
}

/// Turns a file's entries into portable associations of one balancer.
struct EntryResolver<'a> {
    balancer: &'a Balancer,
    /// Each backend's identity. A file may give either that or the backend's name.
    identities: HashMap<&'a str, &'a str>,
    now: u32,
}

impl<'a> EntryResolver<'a> {
    fn new(balancer: &'a Balancer, now: u32) -> Self {
        let by_name = balancer.backends.iter().map(|it| (&*it.name, &*it.identity));
        let by_identity = balancer.backends.iter().map(|it| (&*it.identity, &*it.identity));
        Self { balancer, identities: by_name.chain(by_identity).collect(), now }
    }

    /// `None` if the balancer lacks its backend.
    fn association(&self, entry: &Entry) -> Option<Association> {
        let family = Family::of(entry.client.ip());
        let respelt = || self.identities.get(&*entry.backend.parse::<IpAddr>().ok()?.to_string());
        let identity = self.identities.get(&*entry.backend).or_else(respelt)?;
        let port = if self.balancer.affinity == Affinity::Address { 0 } else { entry.client.port() };
        let start_of_range = |vip: SocketAddr| {
            let range = self.balancer.ports.iter().find(|range| range.contains(vip.port()))?;
            Some(SocketAddr::new(vip.ip(), range.first))
        };
        Some(Association {
            group: family.identity(&self.balancer.uid),
            client: SocketAddr::new(entry.client.ip(), port),
            backend: self.balancer.backend_digest(family, identity),
            frontend: entry.vip.and_then(start_of_range),
            tick: self.now.saturating_sub(entry.idle_seconds),
            established: entry.established,
            snat: entry.snat.map(|mapped| SnatMapping { mapped, made_at: 0 }),
            ids: HeldId::collect(&entry.learned_ids),
        })
    }
}
