use std::time::{Duration, Instant};

use anyhow::Result;

/// How long anything may take. It is generous, since only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Repeats `check` until it succeeds. After [`DEADLINE`], its last error says what was seen instead.
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Result<T>) -> Result<T> {
    wait_for_within(DEADLINE, what, check)
}

/// [`wait_for`], with a deadline of the caller's.
pub fn wait_for_within<T>(limit: Duration, what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match check() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() >= limit => {
                return Err(error.context(format!("waited {limit:?} for {what}")));
            }
            // Quick conditions are seen quickly, and slow ones cost little CPU.
            Err(_) => std::thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(400)),
            ),
        }
    }
}
