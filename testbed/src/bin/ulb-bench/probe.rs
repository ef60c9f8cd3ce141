//! How long things take, as seen from outside.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ulb_testbed::{Client, DEADLINE};

const POLL: Duration = Duration::from_millis(2);

/// How many milliseconds pass until `check` succeeds.
pub fn time_until(what: &str, mut check: impl FnMut() -> bool) -> Result<f64> {
    let start = Instant::now();
    while !check() {
        ensure!(start.elapsed() < DEADLINE, "waited {DEADLINE:?} for {what}");
        std::thread::sleep(POLL);
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// In milliseconds: the longest wait between two answers of any client, from before `fault` until a while after
/// all have answers again. Each client sends once per `interval`.
pub fn longest_gap(
    clients: &[Client],
    interval: Duration,
    fault: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    const AFTERMATH: u32 = 500;
    let is_over = AtomicBool::new(false);
    let sockets = Vec::from_iter(clients.iter().map(Client::socket));
    sockets.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
    let probe = || {
        let mut longest = Duration::ZERO;
        // For each client: its last answer, and how many it has had since the fault.
        let mut answers = vec![(Instant::now(), 0); sockets.len()];
        while answers.iter().any(|(_, since_over)| *since_over < AFTERMATH) {
            for socket in &sockets {
                // It fails while the VIP has no MAC address or route, which is part of the gap.
                let _ = socket.send(b"=");
            }
            std::thread::sleep(interval);
            for (socket, (last, since_over)) in sockets.iter().zip(&mut answers) {
                while socket.recv(&mut [0; 128]).is_ok() {
                    longest = longest.max(std::mem::replace(last, Instant::now()).elapsed());
                    *since_over += u32::from(is_over.load(Ordering::Relaxed));
                }
                ensure!(last.elapsed() < DEADLINE, "the VIP did not come back");
            }
        }
        Ok(longest.as_secs_f64() * 1e3)
    };
    std::thread::scope(|scope| {
        let (prober, done) = (scope.spawn(probe), fault());
        is_over.store(true, Ordering::Relaxed);
        done.and(prober.join().expect("the probe does not panic"))
    })
}
