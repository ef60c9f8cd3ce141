//! Picking a backend from a group's lookup table, which the agent fills by Maglev or by weight.

use ulb_layout::{BackendId, Endpoint, Frontend, GroupId, PageKey};

use crate::loads::ulb_pick_least;
use crate::maps::{self, counters};
use crate::rate::{self, SECOND};

#[inline(always)]
pub fn for_client(frontend: &Frontend, client: &Endpoint) -> Option<BackendId> {
    let (id, port) = (frontend.group, frontend.client_port(client.port()));
    let group = maps::GROUPS.get(id.into())?;
    if group.scheduler.is_least_associations()
        && let Some(least) = maps::backend_of(id, ulb_pick_least(id))
    {
        return Some(least.id);
    }
    let take_turn = || Some(maps::word(&maps::TURNS, id)?.add(1));
    at(id, group.pick_index(client.address, port, take_turn)?)
}

/// Each CPU goes through the table by itself, so that no cache line is shared.
#[inline(always)]
pub fn for_packet(id: GroupId) -> Option<BackendId> {
    let picks = maps::GROUPS.get(id.into())?.picks;
    at(id, counters::advance_turn(id, 1).checked_rem(picks.into())? as usize)
}

/// Undoes [`for_packet`] for a packet that XDP leaves to TC, which picks again. Otherwise only the
/// backends that XDP can send to would get their share.
#[inline(always)]
pub fn undo_for_packet(id: GroupId) {
    counters::advance_turn(id, -1);
}

/// Applies `newClientsPerSecond`. A second's worth of clients may come at once.
#[inline(always)]
pub fn admit_new_client(id: GroupId) -> bool {
    let interval = maps::GROUPS.get(id.into()).map_or(0, |group| group.admission_interval);
    interval == 0
        || maps::word(&maps::ADMISSIONS, id).is_some_and(|clock| rate::admits(clock, interval.into(), SECOND))
}

#[inline(always)]
fn at(id: GroupId, index: usize) -> Option<BackendId> {
    let backend = maps::page_entry(PageKey::of_pick(id, index))?;
    Some(maps::backend_of(id, backend)?.id)
}
