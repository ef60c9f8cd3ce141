//! Telling another node which ports rest, and hearing it from one.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ulb_core::portable::IdMap;
use ulb_core::snat::{PortState, RestingPort};
use ulb_layout::snat::{Holder, PortKey};

use super::sweep::state;
use crate::dataplane::Maps;

/// The resting ports of these SNAT addresses, and those that the next sweeps will put to rest.
pub fn resting_ports(maps: &Maps, ids: &IdMap, addresses: &BTreeSet<IpAddr>) -> Result<Vec<RestingPort>> {
    let Some(tables) = maps.snat.tables() else { return Ok(Vec::new()) };
    let mut resting = Vec::new();
    for port in tables.holders.keys()? {
        let (server, mapped) = (port.server.into(), SocketAddr::from(port.mapped));
        let holder = addresses.contains(&mapped.ip()).then(|| tables.holders.get(&port)).transpose()?;
        match holder.flatten() {
            Some(Holder { freed_at: since @ 1.., .. }) => resting.push(RestingPort { server, mapped, since }),
            Some(holder) if state(maps, &tables, ids, &port, &holder)? == PortState::Unused => {
                resting.push(RestingPort { server, mapped, since: maps.host.tick() });
            }
            _ => {}
        }
    }
    Ok(resting)
}

/// Lets those of the ports rest that are free here.
pub fn rest(maps: &Maps, ports: &[RestingPort]) -> Result<()> {
    let Some(tables) = maps.snat.tables() else { return Ok(()) };
    ports.iter().try_for_each(|it| {
        let port = PortKey { server: it.server.into(), mapped: it.mapped.into() };
        tables
            .holders
            .add(&port, &Holder::resting_since(it.since.clamp(1, maps.host.tick().max(1))))
            .map(drop)
    })
}
