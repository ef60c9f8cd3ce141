//! Rate limits that need no agent.

use crate::atomic::Word;
use crate::helpers::nanoseconds;

pub const SECOND: u64 = 1_000_000_000;

/// Admits one event each `interval` on average, in bursts of up to `burst / interval`. This is the generic
/// cell rate algorithm: each event moves `clock` ahead of the real time by one interval.
#[inline(always)]
pub fn admits(clock: Word, interval: u64, burst: u64) -> bool {
    let (now, due) = (nanoseconds(), clock.load());
    if due < now && clock.compare_and_swap(due, now + interval) {
        return true;
    }
    let admitted = due < now + burst;
    if admitted {
        clock.add(interval);
    }
    admitted
}
