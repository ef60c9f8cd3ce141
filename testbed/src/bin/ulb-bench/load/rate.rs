//! The highest rate that a route carries with next to no loss, by bisection as in RFC 2544. The generator has a
//! core of its own, so it does not wait for the route.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;

use super::Route;
use crate::cpu::Core;

const TRIAL: Duration = Duration::from_millis(100);
/// Real-time threads are throttled if they never rest, and the last packets need time to arrive.
const REST: Duration = Duration::from_millis(30);
const TOLERATED_LOSS: f64 = 0.001;
/// A virtual machine's core can stall for longer than a ring lasts, whatever the rate.
const TRIES: u32 = 3;
/// In packets a second.
const BOUNDS: [f64; 2] = [20e3, 2560e3];
/// These bring the bounds within 2% of each other.
const STEPS: u32 = 8;

/// In packets a second, as they were sent. 0 if no rate passed.
pub fn highest_rate(generators_core: Core, route: &Route) -> Result<f64> {
    let ([mut low, mut high], mut best) = (BOUNDS, 0.0_f64);
    for _ in 0..STEPS {
        let rate = (low * high).sqrt();
        match (0..TRIES).find_map(|_| trial(generators_core, route, rate).transpose()).transpose()? {
            Some(reached) => (low, best) = (rate, best.max(reached)),
            None => high = rate,
        }
    }
    Ok(best)
}

/// The rate that the generator reached, unless too much was lost.
fn trial(core: Core, route: &Route, rate: f64) -> Result<Option<f64>> {
    let (before, generator, mut sent) = ((route.arrived)()?, &route.generator, 0_u32);
    core.run(|| {
        let (start, mut clients) = (Instant::now(), generator.random_clients());
        while start.elapsed() < TRIAL {
            if f64::from(sent) <= start.elapsed().as_secs_f64() * rate {
                match generator.send(clients.next().unwrap_or_default()) {
                    // The ring is full, so the packet is lost.
                    Ok(()) | Err(Errno::ENOBUFS) => sent += 1,
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    })?;
    std::thread::sleep(REST);
    let lost = 1.0 - ((route.arrived)()? - before) as f64 / f64::from(sent);
    Ok((lost < TOLERATED_LOSS).then(|| f64::from(sent) / TRIAL.as_secs_f64()))
}
