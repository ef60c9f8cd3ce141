//! Rate limits that need no agent.

use aya_ebpf::helpers::bpf_ktime_get_ns;

use crate::atomic::Word;

#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { bpf_ktime_get_ns() }
}

/// Admits one event each `interval` on average, and at once as many as `burst` has room for.
/// `clock` runs ahead of the real one by an interval for each event.
#[inline(always)]
pub fn admits(clock: Word, interval: u64, burst: u64) -> bool {
    let (now, due) = (nanoseconds(), clock.load());
    if due < now && clock.swap_if(due, now + interval) {
        return true;
    }
    let admitted = due < now + burst;
    if admitted {
        clock.add(interval);
    }
    admitted
}
