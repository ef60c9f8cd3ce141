//! XDP's cache of SNAT's two hash maps. See [`ulb_layout::snat::cache`].

use ulb_layout::snat::cache::{AssociationCopy, CachedPort, epoch_of, line_of_holder, line_of_mapping};
use ulb_layout::snat::{Mapping, MappingKey, PortKey};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Address, Backend, Endpoint, FrontendId};

use super::line::{Entry, Line};
use super::{address_of, holder, lookup};
use crate::maps::snat;
use crate::table::{TableKind, ulb_find};

pub type MappingLine<const F: usize> = Line<F, false>;
pub type HolderLine<const F: usize> = Line<F, true>;

/// The line for the client's mapping, which the CPU starts to fetch.
#[inline(always)]
pub fn line_of<const F: usize>(client: &Key<F>) -> Option<MappingLine<F>> {
    Line::at(line_of_mapping(&client.widen())).map(Line::prefetched)
}

/// As [`lookup`], but `None` also if the line lacks the mapping.
#[inline(always)]
pub fn mapped<const F: usize>(line: MappingLine<F>, client: &Key<F>, backend: &Backend) -> Option<Endpoint> {
    let port = Some(CachedPort(line.get(client)?.answer)).filter(|port| port.server() == backend.address)?;
    Some(Endpoint::new(*address_of(backend.group, port.address())?, port.port()))
}

/// As [`lookup`], and the line has the mapping afterwards.
#[inline(never)]
pub fn fetch_mapping<const F: usize>(
    line: MappingLine<F>,
    client: &Key<F>,
    server: &Address,
) -> Option<&'static Mapping> {
    let locked = line.lock();
    let mapping = lookup(&MappingKey { client: client.widen(), server: *server });
    if let Some(locked) = locked {
        let port = mapping.map(|mapping| CachedPort::new(*server, mapping.frontend, mapping.port));
        locked.unlock(client, port.map(|port| Entry { answer: port.0, copy: AssociationCopy(0) }));
    }
    mapping
}

/// The line for the port's holder, which the CPU starts to fetch.
#[inline(always)]
pub fn line_of_port<const F: usize>(port: &PortKey) -> Option<HolderLine<F>> {
    Line::at(line_of_holder(port)).map(Line::prefetched)
}

/// The association of the client that has this port, without its tick. `address` stands for the port's SNAT address.
#[inline(always)]
pub fn association<const F: usize>(
    line: HolderLine<F>,
    port: &PortKey,
    address: FrontendId,
) -> Option<(Key<F>, Value)> {
    let Entry { answer: client, copy } =
        line.get(&CachedPort::new(port.server, address, port.mapped.port()).0)?;
    Some((client, copy.at(snat::epoch(epoch_of(&client))?.load())?))
}

/// Gives the cache what [`association`] lacks. `None` if it lacks nothing, or that can't be had.
#[inline(always)]
pub fn fetch_association<const F: usize>(port: &PortKey, address: FrontendId) -> Option<()> {
    let line = line_of_port::<F>(port)?;
    if association(line, port, address).is_some() {
        return None;
    }
    let locked = line.lock()?;
    let key = CachedPort::new(port.server, address, port.mapped.port()).0;
    let client = match locked.get(&key) {
        Some(outdated) => Some(outdated.answer),
        None => holder(port).map(|holder| holder.client.narrow()),
    };
    let entry = client.and_then(|client| Some(Entry { answer: client, copy: copy_association(&client)? }));
    locked.unlock(&key, entry);
    entry.map(drop)
}

#[inline(always)]
fn copy_association<const F: usize>(client: &Key<F>) -> Option<AssociationCopy> {
    // Unlike a load, this comes before the table's loads on any CPU.
    let epoch = snat::epoch(epoch_of(client))?.add(0);
    let association = Value(ulb_find(&mut client.widen(), TableKind::Associations));
    (association != Value::FREE).then(|| AssociationCopy::new(association, epoch))
}

/// Call it after each change of an association. The fast path of a balancer without SNAT need not: the agent empties the
/// cache before a balancer gets SNAT back.
#[inline(always)]
pub fn note_change<const F: usize>(client: &Key<F>, old: Value, new: Value) {
    if AssociationCopy::is_outdated_by(old, new)
        && let Some(epoch) = snat::epoch(epoch_of(client))
    {
        epoch.add(1);
    }
}
