//! Between a portable association's mapping and the maps.

use anyhow::Result;
use ulb_core::portable::{Association, IdMap};
use ulb_core::snat::{replaces, takes_port};
use ulb_layout::snat::{Holder, MappingKey, PortKey};
use ulb_layout::table::{Key, Value};

use crate::dataplane::SnatTables;

/// As [`IdMap::to_portable`], with the mapping.
pub fn portable(
    tables: Option<&SnatTables>,
    ids: &IdMap,
    key: &Key<3>,
    value: Value,
) -> Result<Option<Association>> {
    let Some(association) = ids.to_portable(key, value) else { return Ok(None) };
    let mapping = tables.zip(ids.mapping_key(key, value)).map(|(tables, key)| tables.mappings.get(&key));
    let snat =
        mapping.transpose()?.flatten().and_then(|mapping| ids.to_portable_mapping(key.group(), &mapping));
    Ok(Some(Association { snat, ..association }))
}

/// Gives the client the association's mapping, unless the client or the port has one that takes precedence. Call it
/// before the association is merged, or a packet would get a new port in between.
pub fn adopt(tables: Option<&SnatTables>, ids: &IdMap, association: &Association) -> Result<()> {
    let Some((tables, (key, offered))) = tables.zip(ids.to_mapping(association)) else { return Ok(()) };
    let _editing = tables.edit();
    let held = tables.mappings.get(&key)?;
    if held.is_some_and(|it| {
        ids.to_portable_mapping(key.client.group(), &it).is_some() && !replaces(&offered, &it)
    }) {
        return Ok(());
    }
    let port = PortKey { server: key.server, mapped: offered.mapped() };
    let holder = Holder { client: key.client, made_at: offered.made_at, freed_at: 0 };
    if !tables.holders.add(&port, &holder)? {
        let Some(earlier) = tables.holders.get(&port)?.filter(|it| takes_port(&holder, it)) else {
            return Ok(());
        };
        end_mapping(tables, &port, &earlier)?;
        tables.set_holder(&port, Some(&holder))?;
    }
    tables.set_mapping(&key, Some(&offered))
}

/// The holder may have another port by now, which it keeps.
pub(super) fn end_mapping(tables: &SnatTables, port: &PortKey, holder: &Holder) -> Result<()> {
    let key = MappingKey { client: holder.client, server: port.server };
    let leads_here = tables.mappings.get(&key)?.is_some_and(|mapping| mapping.mapped() == port.mapped);
    if leads_here { tables.set_mapping(&key, None) } else { Ok(()) }
}
