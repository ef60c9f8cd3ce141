//! Frees the ports of associations that have ended, for whatever reason, and counts the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use ulb_core::portable::IdMap;
use ulb_core::snat::{PortState, Release, Releaser};
use ulb_layout::snat::{Holder, PortKey, SnatPool};
use ulb_layout::{Address, GroupId};

use super::mappings::end_mapping;
use crate::dataplane::{Maps, SnatTables};

/// Of the ports that this node hands out, for the group's busiest backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortUsage {
    /// Those that rest count too.
    pub used: u32,
    pub limit: u32,
}

#[derive(Default)]
pub struct PortSweeper(Releaser);

impl PortSweeper {
    /// `ids` gives the current ids, since a sweep may outlast a backend or an address.
    pub fn sweep(
        &mut self,
        maps: &Maps,
        ids: impl Fn() -> Arc<IdMap>,
    ) -> Result<BTreeMap<GroupId, PortUsage>> {
        let Some(tables) = maps.snat.tables() else { return Ok(BTreeMap::new()) };
        let pools =
            BTreeMap::from_iter(maps.snat.pools.entries()?.into_iter().map(|(key, it)| (key.group(), it)));
        let (mut used, mut total) = (BTreeMap::<(GroupId, Address), u32>::new(), 0);
        for port in tables.holders.keys()? {
            let Some(holder) = self.visit(maps, &tables, &ids(), &port)? else { continue };
            let group = match holder.client.group() {
                0 => ids().group_of_snat_address(port.mapped.address).unwrap_or(0),
                group => group,
            };
            let is_own = |pool: &SnatPool| pool.spans.iter().any(|span| span.contains(port.mapped.port()));
            *used.entry((group, port.server)).or_default() +=
                u32::from(pools.get(&group).is_some_and(is_own));
            total += 1;
        }
        self.0.end_sweep();
        if total == 0 {
            maps.snat.release_if_unused()?;
        }
        let room = tables.holders.length().saturating_sub(total);
        let usage = |(group, pool): (GroupId, SnatPool)| {
            let used =
                used.iter().filter(|((of, _), _)| *of == group).map(|(_, count)| *count).max().unwrap_or(0);
            let ports = pool.addresses * pool.spans.iter().map(|span| u32::from(span.count)).sum::<u32>();
            (group, PortUsage { used, limit: ports.min(used + room) })
        };
        Ok(pools.into_iter().map(usage).collect())
    }

    /// Returns the port's holder, unless the port is free.
    fn visit(
        &mut self,
        maps: &Maps,
        tables: &SnatTables,
        ids: &IdMap,
        port: &PortKey,
    ) -> Result<Option<Holder>> {
        let (_editing, now) = (tables.edit(), maps.host.tick());
        let Some(holder) = tables.holders.get(port)? else { return Ok(None) };
        match self.0.decide(port, &holder, state(maps, tables, ids, port, &holder)?, now) {
            Release::Keep => {}
            Release::Rest => {
                end_mapping(tables, port, &holder)?;
                tables.set_holder(port, Some(&Holder { freed_at: now, ..holder }))?;
            }
            Release::Free => return tables.set_holder(port, None).map(|()| None),
        }
        Ok(Some(holder))
    }
}

pub(super) fn state(
    maps: &Maps,
    tables: &SnatTables,
    ids: &IdMap,
    port: &PortKey,
    holder: &Holder,
) -> Result<PortState> {
    let key = maps.association(&holder.client)?.and_then(|value| ids.mapping_key(&holder.client, value));
    let mapping =
        key.filter(|key| key.server == port.server).map(|key| tables.mappings.get(&key)).transpose()?;
    let mapping = mapping.flatten().filter(|it| ids.to_portable_mapping(holder.client.group(), it).is_some());
    Ok(if mapping.is_some_and(|it| it.mapped() == port.mapped) {
        PortState::InUse
    } else {
        PortState::Unused
    })
}
