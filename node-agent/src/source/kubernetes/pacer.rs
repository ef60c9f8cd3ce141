//! Spaces the configs that add or remove balancers.
//!
//! Each of those costs the election, the heartbeats and the report time for every balancer. So in a burst they come
//! the further apart the more balancers there are, and each carries more changes. `backlog.rs` says which changes wait.

use std::time::{Duration, Instant};

const PAUSE_PER_BALANCER: Duration = Duration::from_micros(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// So many may follow the first without a pause. A single new balancer comes in two, of the cluster's ConfigMap and of its own.
const BURST: u32 = 2;

/// A token bucket.
#[derive(Default)]
pub struct Pacer {
    /// When it is full again, and the pause that a token stands for.
    debt: Option<(Instant, Duration)>,
}

impl Pacer {
    pub fn charge(&mut self, balancers: usize, now: Instant) {
        let pause = LONGEST_PAUSE.min(PAUSE_PER_BALANCER.saturating_mul(balancers as u32));
        let full_at = self.debt.map_or(now, |(full_at, _)| full_at.clamp(now, now + pause * BURST));
        self.debt = Some((full_at + pause, pause));
    }

    /// When the next config may come, if not at once.
    pub fn pause_ends(&self, now: Instant) -> Option<Instant> {
        let (full_at, pause) = self.debt?;
        full_at.checked_sub(pause * BURST).filter(|end| now < *end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_configs_pass_at_once_and_a_burst_is_spaced_by_the_number_of_balancers() {
        for (balancers, pause) in [(100, 30), (1000, 300), (4096, 500)] {
            let (mut pacer, mut now) = (Pacer::default(), Instant::now());
            for _after_a_rest in 0..2 {
                let start = now;
                let times = [(); 5].map(|()| {
                    now = pacer.pause_ends(now).unwrap_or(now);
                    pacer.charge(balancers, now);
                    (now - start).as_millis()
                });
                assert_eq!(times, [0, 0, 0, pause, 2 * pause]);
                now += LONGEST_PAUSE * (BURST + 1);
            }
        }
    }
}
