//! A change to one entry of the tables: asked for by a program or the agent, or reported to the agent.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::BackendId;
use crate::table::{Key, Value};

/// A request to merge an entry, which the merge turns into its result; or a report of a change.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct TableUpdate {
    /// In its wide form, even for an IPv4 association.
    pub key: Key<3>,
    /// In a request, [`Value::FREE`] removes the entry. In its result, what the table then holds.
    pub value: Value,
    /// A request does not replace another live backend, unless it names that backend here. In a result
    /// and a report, the backend that the entry had before, or 0.
    pub previous: BackendId,
    pub flags: UpdateFlags,
    pub reserved: u32,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct UpdateFlags(u16);

bitflags! {
    impl UpdateFlags: u16 {
        /// The entry is a reply record, and not an association. The newest reply record always wins.
        const REPLY_RECORD = 1;
        /// A packet was just seen, so an entry that is there already becomes established.
        const SEEN = 1 << 1;
        /// An entry of the same backend and the same tick keeps its frontend.
        const YIELDS = 1 << 2;
        /// In a report: the client has changed frontends within one tick, or shown many ids. Its further changes in
        /// that tick are not reported.
        const SWITCHED = 1 << 3;
    }
}

impl TableUpdate {
    /// The most requests in one run of the merge program.
    pub const BATCH: usize = 64;

    /// For an association.
    #[inline(always)]
    pub const fn new(key: Key<3>, value: Value) -> Self {
        Self { key, value, previous: 0, flags: UpdateFlags::empty(), reserved: 0 }
    }

    #[inline(always)]
    pub const fn with(self, flags: UpdateFlags) -> Self {
        Self { flags: self.flags.union(flags), ..self }
    }

    /// What an entry that holds `old` becomes. `None` if the request leaves it alone.
    #[inline(always)]
    pub fn merged_into(&self, old: Value, old_is_live: bool) -> Option<Value> {
        let (new, same) = (self.value, old.backend() == self.value.backend());
        if !same
            && old_is_live
            && old.backend() != self.previous
            && !self.flags.contains(UpdateFlags::REPLY_RECORD)
        {
            None
        } else if new == Value::FREE {
            Some(new)
        } else if self.flags.contains(UpdateFlags::SEEN) {
            Some(new.establish(true))
        } else if same && old.tick() + u32::from(self.flags.contains(UpdateFlags::YIELDS)) > new.tick() {
            Some(old.establish(new.established()))
        } else {
            Some(new.establish(same && old.established()))
        }
    }
}

impl Key<3> {
    /// The last tick of the period of `1 << shift` ticks that holds `tick`.
    ///
    /// An active client's age is reported once a period, so a copy on another home may expire only from
    /// this tick on. Periods start at different ticks for different clients, and alike on all nodes.
    #[inline(always)]
    pub const fn end_of_period(&self, tick: u32, shift: u8) -> u32 {
        let mask = (1 << (shift & 15)) - 1;
        let offset = self.client_hash() as u32 & mask;
        ((tick + offset) | mask) - offset
    }

    /// Whether other homes should hear that an association went from `old` to `new`.
    #[inline(always)]
    pub const fn is_news(&self, old: Value, new: Value, shift: u8) -> bool {
        old.backend() != new.backend()
            || old.established() != new.established()
            || old.frontend() != new.frontend() && old.tick() != new.tick()
            || new.tick() > self.end_of_period(old.tick(), shift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Address, Port};

    fn key(client: u32) -> Key<3> {
        Key::association(1, Address::from_v4_word(client), Port::new(7))
    }

    #[test]
    fn a_live_backend_is_kept_unless_the_request_names_it() {
        let (old, new) = (Value::new(1, 1, 10, true), Value::new(2, 1, 20, false));
        let request = TableUpdate::new(key(1), new);
        assert_eq!(request.merged_into(old, true), None);
        assert_eq!(request.merged_into(old, false), Some(new));
        assert_eq!(TableUpdate { previous: 1, ..request }.merged_into(old, true), Some(new));
        let removal = TableUpdate::new(key(1), Value::FREE);
        assert_eq!(removal.merged_into(old, true), None);
        assert_eq!(TableUpdate { previous: 1, ..removal }.merged_into(old, true), Some(Value::FREE));
    }

    #[test]
    fn copies_of_one_association_merge_alike_in_either_order() {
        let (early, late) = (Value::new(1, 5, 10, true), Value::new(1, 6, 20, false));
        let merged = |old, new| TableUpdate::new(key(1), new).merged_into(old, true);
        assert_eq!([merged(early, late), merged(late, early)], [Some(Value::new(1, 6, 20, true)); 2]);
    }

    #[test]
    fn an_active_client_is_news_once_a_period() {
        for client in (0..100).map(key) {
            let seen = |tick| Value::new(1, 1, tick, true);
            let reports = (1000..1640).filter(|tick| client.is_news(seen(*tick), seen(tick + 1), 6));
            assert_eq!(reports.count(), 10);
            let end = client.end_of_period(1000, 6);
            assert!((1000..1064).contains(&end) && client.end_of_period(end, 6) == end);
        }
    }
}
