//! Finds what has changed since the last save, by comparing walks over the tables. That sees replicated and imported
//! associations too, which the programs don't report, and costs the packet path nothing.

use ulb_layout::table::{Key, Value};
use ulb_layout::{Port, mix};

use crate::portable::SnatMapping;

/// An active client is saved again once in this many ticks, as a power of two. A million then write 120 kB a second.
pub const PERIOD_SHIFT: u8 = 8;
const LEAST_BLOAT: u64 = 1 << 20;

/// Changes when an association must be saved again. `backend` is its backend's number in the file.
pub fn fingerprint(key: &Key<3>, value: Value, backend: u32, snat: Option<SnatMapping>) -> u32 {
    let period = key.end_of_period(value.tick(), PERIOD_SHIFT);
    let state = u64::from(backend) << 32 | u64::from(period) << 1 | u64::from(value.established());
    let mapped = snat.map_or(0, |it| {
        Key::association(0, it.mapped.ip().into(), Port::new(it.mapped.port())).client_hash()
    });
    mix(key.client_hash() ^ mix(state ^ mapped)) as u32
}

/// Whether a file that began with `first_save` bytes should be written anew.
pub fn is_bloated(length: u64, first_save: u64) -> bool {
    length > 2 * first_save + LEAST_BLOAT
}

/// The slot and fingerprint of each saved association, in the order of the walk.
#[derive(Default)]
pub struct Marks {
    last: Vec<(u32, u32)>,
    /// The first of `last` that the walk has not passed.
    cursor: usize,
    next: Vec<(u32, u32)>,
}

impl Marks {
    /// Returns whether the slot's association has yet to be saved. Slots must ascend.
    pub fn note(&mut self, slot: u32, fingerprint: u32) -> bool {
        while self.last.get(self.cursor).is_some_and(|(saved, _)| *saved < slot) {
            self.cursor += 1;
        }
        self.next.push((slot, fingerprint));
        self.last.get(self.cursor) != Some(&(slot, fingerprint))
    }

    pub fn end_walk(&mut self) {
        (self.last, self.cursor) = (std::mem::take(&mut self.next), 0);
    }
}

#[cfg(test)]
mod tests {
    use ulb_layout::Address;

    use super::*;

    #[test]
    fn a_slot_is_saved_if_it_is_new_or_has_changed() {
        let mut marks = Marks::default();
        let mut walk = |slots: &[(u32, u32)]| {
            let unsaved = Vec::from_iter(slots.iter().filter(|it| marks.note(it.0, it.1)).map(|it| it.0));
            marks.end_walk();
            unsaved
        };
        assert_eq!(walk(&[(2, 7), (5, 7), (9, 7)]), [2, 5, 9]);
        assert_eq!(walk(&[(1, 7), (5, 8), (9, 7), (12, 7)]), [1, 5, 12]);
        assert_eq!(walk(&[(2, 7), (9, 7)]), [2]);
    }

    #[test]
    fn a_client_that_never_stops_sending_is_saved_once_a_period() {
        for client in 0..100 {
            let key = Key::association(1, Address::from_v4_word(client), Port::new(7));
            let at = |tick| fingerprint(&key, Value::new(1, 1, tick, true), 1, None);
            assert_eq!((1000..3560).step_by(4).filter(|tick| at(*tick) != at(tick + 4)).count(), 10);
            assert_ne!(at(1000), fingerprint(&key, Value::new(1, 1, 1000, true), 2, None));
        }
    }
}
