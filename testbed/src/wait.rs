use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long anything may take. It is generous, since only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Repeats `check` until it succeeds. After [`DEADLINE`], its last error says what was seen instead.
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Result<T>) -> Result<T> {
    wait_for_within(DEADLINE, what, check)
}

/// Repeats `check` until it returns true. Unlike in [`wait_for`], an error ends the wait, so a check
/// that sends datagrams fails the test if one is lost.
pub fn wait_until(what: &str, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || match check() {
        Ok(false) => anyhow::bail!("it has not happened"),
        done => Ok(done),
    })?
    .map(drop)
    .with_context(|| format!("while waiting for {what}"))
}

/// [`wait_for`], with a deadline of the caller's.
pub fn wait_for_within<T>(limit: Duration, what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        // This thread may stall, so the last look must begin after the limit.
        let is_last = start.elapsed() >= limit;
        match check() {
            Ok(value) => return Ok(value),
            Err(error) if is_last => {
                return Err(error.context(format!("waited {limit:?} for {what}")));
            }
            // Quick conditions are seen quickly, and slow ones cost little CPU.
            Err(_) => std::thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(400)),
            ),
        }
    }
}
