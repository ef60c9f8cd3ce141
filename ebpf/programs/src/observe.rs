//! Counting and tracing. Call these before the packet is rewritten.

use ulb_layout::{BackendId, Decision, DropReason, FrontendId, PoolCounters, PoolId, TraceEvent};

use crate::maps::{self, Host};
use crate::opaque::opaque;
use crate::packet::{End, Packet};

#[inline(always)]
pub fn count_pool(pool: PoolId, count: impl FnOnce(&mut PoolCounters)) {
    if let Some(counters) = maps::POOL_COUNTERS.get_ptr_mut(pool.into()) {
        // SAFETY: this CPU's own copy, and no other program runs on it meanwhile.
        count(unsafe { &mut *counters });
    }
}

/// A packet that goes to a backend, or comes from one.
#[inline(always)]
pub fn carried<const F: usize>(
    host: Host,
    packet: Packet<F>,
    decision: Decision,
    frontend: FrontendId,
    backend: BackendId,
) {
    if let Some(counters) = maps::BACKEND_COUNTERS.get_ptr_mut(backend.into()) {
        // SAFETY: this CPU's own copy, and no other program runs on it meanwhile.
        let counters = unsafe { &mut *counters };
        if decision == Decision::Replied {
            counters.packets_from += 1;
            counters.bytes_from += u64::from(packet.length());
        } else {
            counters.packets_to += 1;
            counters.bytes_to += u64::from(packet.length());
        }
    }
    trace(host, packet, decision, frontend, backend);
}

/// A packet for a local pod. A hand-off is not `first_seen`: its ingress node has counted it.
#[inline(always)]
pub fn delivered<const F: usize>(
    host: Host,
    packet: Packet<F>,
    frontend: FrontendId,
    backend: BackendId,
    first_seen: bool,
) {
    if first_seen {
        carried(host, packet, Decision::Delivered, frontend, backend);
    } else {
        trace(host, packet, Decision::Delivered, frontend, backend);
    }
}

#[inline(always)]
pub fn trace<const F: usize>(
    host: Host,
    packet: Packet<F>,
    decision: Decision,
    frontend: FrontendId,
    backend: BackendId,
) {
    if host.trace_mask & decision.bit() != 0 {
        emit(host, packet, decision.code(), frontend, backend);
    }
}

#[inline(never)]
pub fn dropped<const F: usize>(
    packet: Packet<F>,
    reason: DropReason,
    frontend: FrontendId,
    backend: BackendId,
) {
    count_pool(pool_of(frontend), |pool| {
        // The mask shows the verifier a bound that the compiler knows and would leave out.
        pool.drops[opaque(reason as u32) as usize & 15] += 1;
    });
    if let Some(host) = Host::get()
        && host.trace_mask & reason.bit() != 0
    {
        emit(host, packet, reason.code(), frontend, backend);
    }
}

const _: () = assert!(DropReason::ALL.len() <= 16);

#[inline(always)]
fn pool_of(frontend: FrontendId) -> PoolId {
    maps::FRONTENDS.get(frontend.into()).map_or(0, |frontend| frontend.pool)
}

#[inline(never)]
fn emit<const F: usize>(host: Host, packet: Packet<F>, code: u32, frontend: FrontendId, backend: BackendId) {
    let (pool, [first, second]) = (pool_of(frontend), host.trace.pools);
    let wanted = first == 0 || pool != 0 && (pool == first || pool == second);
    // The load spares a spent budget's cache line the writes of every CPU.
    if !wanted || host.trace_budget().load() as i64 <= 0 {
        return;
    }
    host.trace_budget().add(-1_i64 as u64);
    if let Some(mut entry) = maps::TRACE.reserve::<TraceEvent>(0) {
        let (source, destination) = (packet.endpoint(End::Source), packet.endpoint(End::Destination));
        entry.write(TraceEvent { source, destination, pool, frontend, backend, code: code as u16 });
        entry.submit(0);
    }
}
