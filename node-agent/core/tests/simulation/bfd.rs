//! Two BFD sessions, joined by a link that loses, delays, repeats and reorders packets.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use ulb_core::announce::bfd::{BfdState, ControlPacket, NotUp, Session};
use ulb_core::desired::BfdTimers;
use ulb_layout::mix;

const SEEDS: u64 = 200;
const LONGEST_INTERVAL: u64 = 1500;
/// Enough for a stale session to time out, and for a new one to come up and change its timers.
const SETTLE: Duration = Duration::from_secs(20);

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[derive(Clone, Copy)]
struct Link {
    lost_percent: u64,
    most_lost_in_a_row: u32,
    repeated_percent: u64,
    longest_delay: u64,
}

impl Link {
    /// Never bad enough to end a session that follows the RFC.
    const GOOD: Self =
        Self { lost_percent: 20, most_lost_in_a_row: 1, repeated_percent: 5, longest_delay: 10 };
    const BAD: Self =
        Self { lost_percent: 40, most_lost_in_a_row: 9, repeated_percent: 20, longest_delay: 900 };
    const CUT: Self = Self { lost_percent: 100, most_lost_in_a_row: u32::MAX, ..Self::GOOD };
}

struct End {
    session: Session,
    timers: BfdTimers,
    /// What its packets meet.
    link: Link,
    lost_in_a_row: u32,
}

struct Pair {
    seed: u64,
    dice: u64,
    now: Instant,
    ends: Vec<End>,
    /// By arrival and a unique number: the receiver, and the packet.
    in_flight: BTreeMap<(Instant, u64), (usize, [u8; ControlPacket::LENGTH])>,
}

impl Pair {
    fn up(seed: u64) -> Self {
        let (now, in_flight) = (Instant::now(), BTreeMap::new());
        let mut pair = Self { seed, dice: seed << 32, now, ends: Vec::new(), in_flight };
        pair.ends = vec![pair.new_end(), pair.new_end()];
        pair.run(SETTLE);
        pair.assert_states([BfdState::Up; 2]);
        pair
    }

    fn roll(&mut self, sides: u64) -> u64 {
        self.dice += 1;
        mix(self.dice) % sides
    }

    fn any_timers(&mut self) -> BfdTimers {
        let interval = [50, 100, 300, LONGEST_INTERVAL][self.roll(4) as usize];
        BfdTimers { interval: ms(interval), multiplier: 3 + self.roll(3) as u8 }
    }

    fn new_end(&mut self) -> End {
        let (timers, discriminator) = (self.any_timers(), 1 + self.roll(u32::MAX.into()) as u32);
        let session = Session::new(NonZeroU32::new(discriminator).unwrap(), timers, self.roll(u64::MAX));
        End { session, timers, link: Link::GOOD, lost_in_a_row: 0 }
    }

    fn edit_timers(&mut self) {
        let (side, timers) = (self.roll(2) as usize, self.any_timers());
        self.ends[side].timers = timers;
        self.ends[side].session.set_timers(timers);
    }

    /// Wakes the sessions only when they ask for it, or when a packet comes.
    fn run(&mut self, time: Duration) {
        let until = self.now + time;
        loop {
            for side in 0..2 {
                while let Some(packet) = self.ends[side].session.poll(self.now) {
                    self.send(side, packet);
                }
            }
            let arrival = self.in_flight.keys().next().map(|(at, _)| *at);
            let next = self.ends.iter().filter_map(|end| end.session.next_due()).chain(arrival).min();
            let Some(next) = next.filter(|next| *next <= until) else { break };
            self.now = next;
            if arrival == Some(next) {
                let (_, (to, bytes)) = self.in_flight.pop_first().unwrap();
                self.ends[to].session.receive(&ControlPacket::decode(&bytes).unwrap(), next);
            }
        }
        self.now = until;
    }

    fn send(&mut self, from: usize, packet: ControlPacket) {
        assert!(!(packet.is_poll && packet.is_final), "seed {}", self.seed);
        assert!(packet.state == BfdState::Up || packet.desired_min_tx >= ms(1000), "seed {}", self.seed);
        let End { link, lost_in_a_row, .. } = self.ends[from];
        let is_lost = self.roll(100) < link.lost_percent && lost_in_a_row < link.most_lost_in_a_row;
        self.ends[from].lost_in_a_row = if is_lost { lost_in_a_row + 1 } else { 0 };
        let copies = if is_lost { 0 } else { 1 + u64::from(self.roll(100) < link.repeated_percent) };
        for _ in 0..copies {
            let arrival = self.now + ms(1 + self.roll(link.longest_delay));
            self.in_flight.insert((arrival, self.dice), (1 - from, packet.encode()));
        }
    }

    fn failures(&self) -> [u64; 2] {
        [0, 1].map(|side| self.ends[side].session.failures())
    }

    #[track_caller]
    fn assert_states(&self, expected: [BfdState; 2]) {
        assert_eq!([0, 1].map(|side| self.ends[side].session.state()), expected, "seed {}", self.seed);
    }

    /// Cuts the first end's packets, and expects the second to notice in the time that their timers give.
    #[track_caller]
    fn assert_detects_a_cut(&mut self) {
        let interval = self.ends[0].timers.interval.max(self.ends[1].timers.interval);
        self.ends[0].link = Link::CUT;
        self.run(interval * self.ends[0].timers.multiplier.into() + ms(Link::GOOD.longest_delay));
        assert_eq!(self.ends[1].session.why_not_up(), Some(NotUp::Silence), "seed {}", self.seed);
    }
}

#[test]
fn edits_of_the_timers_end_no_session_and_take_effect() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        let before = pair.failures();
        for _ in 0..50 {
            pair.edit_timers();
            let pause = pair.roll(1000);
            pair.run(ms(pause));
        }
        pair.run(SETTLE);
        assert_eq!(pair.failures(), before, "seed {}", pair.seed);
        pair.assert_detects_a_cut();
    }
}

#[test]
fn a_cut_in_one_direction_fails_both_ends_once() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        let before = pair.failures();
        pair.assert_detects_a_cut();
        pair.run(SETTLE);
        pair.assert_states([BfdState::Init, BfdState::Down]);
        assert_eq!(pair.ends[0].session.why_not_up(), Some(NotUp::NotHeard));
        assert_eq!(pair.failures(), before.map(|count| count + 1), "seed {}", pair.seed);
    }
}

#[test]
fn a_restart_is_a_failure_unless_it_follows_admin_down() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        let (before, is_planned) = (pair.failures()[1], pair.seed % 2 == 0);
        if is_planned {
            for _ in 0..2 {
                pair.ends[0].session.close();
                pair.run(ms(20));
            }
            pair.assert_states([BfdState::AdminDown, BfdState::Down]);
            assert_eq!(pair.ends[1].session.why_not_up(), Some(NotUp::RemoteAdminDown));
        }
        pair.ends[0].link = Link::CUT;
        let pause = pair.roll(10_000);
        pair.run(ms(pause));
        // Each side's failure is counted once, so the new session must meet no stale packet.
        pair.ends[0] = pair.new_end();
        pair.ends[0].link = Link { repeated_percent: 0, longest_delay: 1, ..Link::GOOD };
        pair.ends[1].link = pair.ends[0].link;
        pair.run(SETTLE);
        pair.assert_states([BfdState::Up; 2]);
        assert_eq!(pair.failures()[1] - before, u64::from(!is_planned), "seed {}", pair.seed);
    }
}

#[test]
fn after_any_faults_a_session_comes_up_and_stays_up_with_the_last_timers() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        for _ in 0..40 {
            let side = pair.roll(2) as usize;
            match pair.roll(6) {
                0 => pair.ends[side] = End { link: Link::BAD, ..pair.new_end() },
                1 => pair.ends[side].session.close(),
                2 => pair.edit_timers(),
                link => pair.ends[side].link = [Link::GOOD, Link::BAD, Link::CUT][link as usize - 3],
            }
            let pause = pair.roll(3000);
            pair.run(ms(pause));
        }
        for side in 0..2 {
            if pair.ends[side].session.state() == BfdState::AdminDown {
                pair.ends[side] = pair.new_end();
            }
            pair.ends[side].link = Link::GOOD;
        }
        pair.run(SETTLE);
        let before = pair.failures();
        pair.run(SETTLE);
        pair.assert_states([BfdState::Up; 2]);
        assert_eq!(pair.failures(), before, "seed {}", pair.seed);
        pair.assert_detects_a_cut();
    }
}
