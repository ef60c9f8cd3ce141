//! Which associations may stay: each group's share of its table, its cap and its idle timeout.

use std::collections::BTreeMap;
use std::time::Duration;

use ulb_layout::table::{Key, Value};

/// A group's limit on associations, and how many it has.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableUsage {
    pub limit: Option<u32>,
    pub associations: u64,
    /// If not, the group has no share, and takes nothing from the others'.
    pub makes_associations: bool,
}

/// For each group of one table, whether it is within its share, which shields its clients from other
/// groups'. Those with no limit share equally what the limits leave. If the limits add up to more than
/// the table, they shrink in proportion.
pub fn within_share(capacity: u32, groups: &[TableUsage]) -> impl Iterator<Item = bool> {
    let capacity = u64::from(capacity);
    let sharing = || groups.iter().filter(|group| group.makes_associations);
    let promised: u64 = sharing().filter_map(|group| group.limit).map(u64::from).sum();
    let unlimited = sharing().filter(|group| group.limit.is_none()).count() as u64;
    // However much is promised to others, a group with no limit keeps a tenth of an equal part.
    let part = (capacity.saturating_sub(promised) / unlimited.max(1))
        .max(capacity / sharing().count().max(1) as u64 / 10);
    let rest = capacity - part * unlimited;
    groups.iter().map(move |group| {
        let share = group.limit.map_or(part, |limit| u64::from(limit) * rest.min(promised) / promised.max(1));
        group.associations <= if group.makes_associations { share } else { 0 }
    })
}

/// Ticks are whole seconds, so an association is never idle early, and at most a second late.
pub fn is_idle(value: Value, timeout: Duration, now: u32) -> bool {
    u64::from(now.saturating_sub(value.tick())) > timeout.as_secs()
}

/// The length of a replicated group's periods, now and before. A copy has the tick of its client's last
/// report, and the client may have sent until the end of that period.
#[derive(Clone, Copy, Debug, Default)]
pub struct Periods {
    shift: u8,
    /// The copies up to the tick `shortened_at` may date from periods this long.
    longest_shift: u8,
    shortened_at: u32,
}

impl Periods {
    /// See [`Key::end_of_period`] for `shift`.
    #[must_use]
    pub fn follow(self, shift: u8, now: u32) -> Self {
        let shortened_at = if shift < self.shift { now } else { self.shortened_at };
        Self { shift, longest_shift: self.longest_shift.max(shift), shortened_at }
    }

    /// The association as it would be if its client had sent for as long as it can have.
    pub fn at_latest(self, key: &Key<3>, value: Value) -> Value {
        let shift = if value.tick() <= self.shortened_at { self.longest_shift } else { self.shift };
        value.seen_at(key.end_of_period(value.tick(), shift))
    }
}

/// The times that the tick has leapt, because the agent was stalled or the clock was set. A client that was seen at
/// the tick before a leap may have sent until its end.
#[derive(Clone, Debug, Default)]
pub struct Leaps {
    last_tick: u32,
    ends: BTreeMap<u32, u32>,
}

impl Leaps {
    const REMEMBERED: usize = 256;

    /// Call this with each tick.
    pub fn follow(&mut self, tick: u32) {
        let before = std::mem::replace(&mut self.last_tick, tick);
        if before != 0 && tick > before + 1 {
            self.ends.insert(before, tick - 1);
        }
        if self.ends.len() > Self::REMEMBERED {
            self.ends.pop_first();
        }
    }

    pub fn at_latest(&self, value: Value) -> Value {
        self.ends.get(&value.tick()).map_or(value, |end| value.seen_at(*end))
    }
}

/// How often to look for idle associations.
pub fn sweep_period(shortest_timeout: Duration) -> Duration {
    (shortest_timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(60))
}

/// Picks the associations that a group has beyond its cap: the unestablished first, then the oldest.
#[derive(Debug)]
pub struct Excess {
    /// Every association that is worth less than this is removed, and `ties` of those that are worth as much.
    worth: u32,
    ties: usize,
}

impl Excess {
    /// `worths` are the [`Value::worth`] of all that the group has. `None` if it is within its cap.
    pub fn of(mut worths: Vec<u32>, cap: u32) -> Option<Self> {
        let excess = worths.len().checked_sub(cap as usize).filter(|excess| *excess > 0)?;
        let (less, &mut worth, _) = worths.select_nth_unstable(excess - 1);
        Some(Self { worth, ties: 1 + less.iter().filter(|less| **less == worth).count() })
    }

    /// Whether to remove this association. Call it once for each.
    pub fn takes(&mut self, value: Value) -> bool {
        let is_tie = value.worth() == self.worth && self.ties > 0;
        self.ties -= usize::from(is_tie);
        is_tie || value.worth() < self.worth
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_that_was_seen_just_before_a_leap_may_have_sent_during_it() {
        let mut leaps = Leaps::default();
        [100, 101, 160, 161, 170].into_iter().for_each(|tick| leaps.follow(tick));
        let latest =
            [100, 101, 160, 161, 170].map(|tick| leaps.at_latest(Value::new(1, 1, tick, true)).tick());
        assert_eq!(latest, [100, 159, 160, 169, 170]);
    }

    fn shielded(groups: &[(Option<u32>, u64)]) -> Vec<bool> {
        within_share(1000, &Vec::from_iter(groups.iter().copied().map(usage))).collect()
    }

    fn usage((limit, associations): (Option<u32>, u64)) -> TableUsage {
        TableUsage { limit, associations, makes_associations: true }
    }

    #[test]
    fn groups_that_make_no_associations_have_no_share_and_shrink_nobodys() {
        let mut groups = [(None, 500), (None, 501), (None, 1), (None, 0), (Some(900), 0)].map(usage);
        groups[2..].iter_mut().for_each(|group| group.makes_associations = false);
        assert_eq!(Vec::from_iter(within_share(1000, &groups)), [true, false, false, true, true]);
    }

    #[test]
    fn groups_with_no_limit_share_what_the_limits_leave() {
        assert_eq!(shielded(&[(Some(600), 600), (None, 200), (None, 201)]), [true, true, false]);
        assert_eq!(shielded(&[(Some(600), 601), (None, 0)]), [false, true]);
    }

    #[test]
    fn limits_beyond_the_table_shrink_in_proportion_and_leave_others_some_room() {
        assert_eq!(shielded(&[(Some(3000), 750), (Some(1000), 251)]), [true, false]);
        assert_eq!(shielded(&[(Some(5000), 951), (None, 50)]), [false, true]);
    }

    #[test]
    fn the_excess_is_exactly_the_unestablished_and_then_the_oldest() {
        let values = [(9, false), (1, true), (5, true), (5, true), (5, true), (8, true)]
            .map(|(tick, established)| Value::new(1, 1, tick, established));
        let taken = |cap| {
            let mut excess = Excess::of(values.map(Value::worth).into(), cap);
            values.map(|value| excess.as_mut().is_some_and(|excess| excess.takes(value)))
        };
        assert_eq!(taken(6), [false; 6]);
        assert_eq!(taken(5), [true, false, false, false, false, false]);
        assert_eq!(taken(2), [true, true, true, true, false, false]);
    }

    #[test]
    fn a_copy_is_as_young_as_the_end_of_the_period_in_which_it_was_reported() {
        let key = Key::association(1, ulb_layout::Address::from_v4_word(7), ulb_layout::Port::new(7));
        let start = key.end_of_period(1000, 6) + 1;
        let latest = |periods: Periods, tick| periods.at_latest(&key, Value::new(1, 1, tick, true)).tick();
        let long = Periods::default().follow(6, 900);
        let short = long.follow(1, start + 1).follow(1, start + 50);
        assert_eq!(latest(Periods::default(), start), start, "a single host has no copies");
        assert_eq!([latest(long, start), latest(short, start)], [start + 63; 2]);
        assert_eq!(latest(short, start + 2), start + 3);
    }

    #[test]
    fn an_association_is_idle_only_after_the_whole_timeout() {
        let idle_at = |now| is_idle(Value::new(1, 1, 100, true), Duration::from_secs(30), now);
        assert_eq!([90, 130, 131].map(idle_at), [false, false, true]);
    }
}
