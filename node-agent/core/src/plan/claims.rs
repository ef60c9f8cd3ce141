//! Who wants each key of an index. Several may, so the losers are kept for when the winner goes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};

use ulb_layout::{BackendId, FrontendId, GroupId, Sender, hand_off};

use crate::collections::{SharedMap, Sign};

/// An id of 0 is none.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    /// If not, it yields to any that is.
    pub is_firm: bool,
    pub group: GroupId,
    pub backend: BackendId,
    pub frontend: FrontendId,
}

impl Claim {
    /// A claim without a frontend only says that its address is a backend's.
    fn sender(self) -> Sender {
        if self.frontend == 0 {
            Sender::default()
        } else {
            Sender { backend: self.backend, frontend: self.frontend }
        }
    }
}

/// The value that each of some keys should have.
pub(super) type Winners<K, V> = BTreeMap<K, Option<V>>;

pub(super) struct Claims<K> {
    all: SharedMap<(K, Claim), ()>,
    /// The keys whose winners may have changed.
    touched: BTreeSet<K>,
    /// Whether the index may have had no room for some.
    was_crowded: bool,
}

impl<K: Ord + Copy> Claims<K> {
    /// The keys that `index` has now are removed from it unless they are claimed.
    pub fn new<V>(index: &SharedMap<K, V>) -> Self {
        Self { all: SharedMap::default(), touched: index.keys().copied().collect(), was_crowded: false }
    }

    pub fn note(&mut self, sign: Sign, key: K, claim: Claim) {
        match sign {
            Sign::Add => self.all.insert((key, claim), ()),
            Sign::Remove => self.all.remove(&(key, claim)),
        };
        self.touch(key);
    }

    pub fn touch(&mut self, key: K) {
        self.touched.insert(key);
    }

    /// The yielding ones come first.
    fn on(&self, key: K) -> impl Iterator<Item = Claim> + Clone {
        let from_key = self.all.keys_from(&(key, Claim::default()));
        from_key.take_while(move |(claimed, _)| *claimed == key).map(|(_, claim)| *claim)
    }

    pub fn take_frontends(&mut self) -> Winners<K, FrontendId> {
        let touched = take(&mut self.touched).into_iter();
        touched.map(|key| (key, self.on(key).last().map(|claim| claim.frontend))).collect()
    }

    /// Of several frontends that lead to one backend's port, the one in `index` stays its sender. Otherwise the first
    /// VIP is. Yielding claims count only until the index has `room` entries.
    pub fn take_senders(&mut self, index: &SharedMap<K, Sender>, room: usize) -> Winners<K, Sender> {
        let (is_crowded, mut spare) = (self.all.len() > room, usize::MAX);
        if replace(&mut self.was_crowded, is_crowded) || is_crowded {
            self.touched.extend(self.all.keys().map(|(key, _)| *key));
            let firm = self.touched.iter().filter(|key| self.on(**key).any(|claim| claim.is_firm));
            spare = room.saturating_sub(firm.count());
        }
        let touched = take(&mut self.touched);
        let winner = |key| {
            let is_incumbent = |claim: &Claim| index.get(&key) == Some(&claim.sender());
            let rank =
                |it: &Claim| (it.is_firm, is_incumbent(it), it.group, it.backend, Reverse(it.frontend));
            let best = self.on(key).max_by_key(rank);
            let fits =
                |claim: &Claim| claim.is_firm || spare.checked_sub(1).map(|left| spare = left).is_some();
            (key, best.filter(fits).map(Claim::sender))
        };
        touched.into_iter().map(winner).collect()
    }
}

impl Claims<u64> {
    /// A taker's backends yield to its owner's, so that those keep their keys. One that loses gets a second key.
    pub fn take_targets(&mut self) -> Winners<u64, BackendId> {
        let mut winners = Winners::new();
        for target in take(&mut self.touched) {
            let claims = self.on(target);
            let winner = claims.clone().filter(|claim| claim.is_firm).last().or(claims.clone().next());
            // With no claim it may be a second key, and then the first has the say.
            let entry = winners.entry(target).or_default();
            *entry = winner.map(|claim| claim.backend).or(*entry);
            for claim in claims.filter(|claim| !claim.is_firm) {
                let second = hand_off::second_target(target, claim.group);
                winners.insert(second, (Some(claim) != winner).then_some(claim.backend));
            }
        }
        winners
    }
}
