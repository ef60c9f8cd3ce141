//! Counting drops, tracing packets, and reporting changed associations to the agent.

use ulb_decide::{PacketContext, Verdict};
use ulb_layout::table::Value;
use ulb_layout::{
    BackendId, Decision, DropReason, Endpoint, Flow, FrontendId, GroupId, TableUpdate, TraceEvent,
    UpdateFlags,
};

use crate::maps::{self, HostRef, counters};
use crate::switches;
use crate::verifier::{Done, non_null};

/// `flow` is called only while someone traces.
#[inline(always)]
pub fn trace(
    host: HostRef,
    decision: Decision,
    flow: impl FnOnce() -> Flow,
    frontend: FrontendId,
    backend: BackendId,
) {
    if host.trace_mask().wants(decision.code()) {
        ulb_trace(&mut flow(), decision.code(), frontend, backend);
    }
}

/// As [`trace`], for a packet that has a context. It needs no room on the stack.
#[inline(always)]
pub fn trace_packet(host: HostRef, decision: Decision, packet: &mut PacketContext) {
    if host.trace_mask().wants(decision.code()) {
        ulb_trace(&mut packet.flow, decision.code(), packet.frontend, packet.backend);
    }
}

/// Counts and traces a drop.
#[inline(always)]
pub fn drop(packet: &mut PacketContext, reason: DropReason) -> Verdict {
    ulb_count_drop(&mut packet.flow, reason as u32, packet.frontend, packet.backend);
    Verdict::Drop
}

/// `reason` is a [`DropReason`] as a number, since the verifier does not know an enum's range.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_count_drop(
    flow: &mut Flow,
    reason: u32,
    frontend: FrontendId,
    backend: BackendId,
) -> Done {
    let (Some(flow), Some(host)) = (non_null(flow), HostRef::get()) else { return Done::Done };
    let reason = reason.min(DropReason::ALL.len() as u32 - 1);
    counters::count_drop(group_of(frontend), reason);
    let code = DropReason::ALL[0].code() + reason;
    if host.trace_mask().wants(code) {
        ulb_trace(flow, code, frontend, backend);
    }
    Done::Done
}

#[inline(always)]
fn group_of(frontend: FrontendId) -> GroupId {
    maps::FRONTENDS.get(frontend.into()).map_or(0, |frontend| frontend.group)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_trace(flow: &mut Flow, code: u32, frontend: FrontendId, backend: BackendId) -> Done {
    let (Some(flow), Some(host)) = (non_null(flow), HostRef::get()) else { return Done::Done };
    let (group, [first, second]) = (group_of(frontend), host.traced_groups());
    let is_wanted = first == 0 || group != 0 && (group == first || group == second);
    // The budget is read first, so that once it is spent, no CPU writes to its cache line.
    if !is_wanted || host.trace_budget().load() as i64 <= 0 {
        return Done::Done;
    }
    host.trace_budget().add(-1_i64 as u64);
    let Some(mut entry) = maps::TRACE.reserve::<TraceEvent>(0) else { return Done::Done };
    // A copy of the flow would take room on the stack, so its ends are written straight into the ring.
    let (blank, code) = (Endpoint::default(), code as u16);
    let event = entry.write(TraceEvent { source: blank, destination: blank, group, frontend, backend, code });
    event.source = flow.source;
    event.destination = flow.destination;
    entry.submit(0);
    Done::Done
}

/// Tells the agent that a packet changed an association from `old`, if the change is worth replicating.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_report(change: &mut TableUpdate, old: u64) -> Done {
    let (Some(change), Some(host), old) = (non_null(change), HostRef::get(), Value(old)) else {
        return Done::Done;
    };
    let Some(frontend) = maps::frontend(change.value.frontend()) else { return Done::Done };
    if !host.is_reporting() {
        return Done::Done;
    }
    let flags = if change.key.is_news(old, change.value, frontend.period_shift) {
        change.flags & UpdateFlags::SWITCHED
    } else if old.frontend() != frontend.id && switches::is_first_in_tick(&change.key, change.value.tick()) {
        UpdateFlags::SWITCHED
    } else {
        return Done::Done;
    };
    let Some(mut entry) = maps::CHANGES.reserve::<TableUpdate>(0) else {
        host.lost_changes().add(1);
        return Done::Done;
    };
    entry.write(TableUpdate { previous: old.backend(), flags, ..TableUpdate::new(change.key, change.value) });
    entry.submit(0);
    Done::Done
}
