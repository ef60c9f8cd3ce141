//! The changes of ConfigMaps that wait for the [`Pacer`]. No I/O, and no clock.

use std::collections::BTreeSet;
use std::time::Instant;

use super::change::{Change, ConfigObject, ObjectKey, Update};
use super::pacer::Pacer;
use super::state::State;

#[derive(Default)]
pub struct Backlog {
    pub pacer: Pacer,
    /// In their order.
    held: Vec<Change>,
    keys: BTreeSet<ObjectKey>,
    /// It is set with the first change, so that no later charge makes that one wait longer.
    release_at: Option<Instant>,
}

impl Backlog {
    /// Applies the change, or holds it and returns until when.
    pub fn offer(&mut self, change: Change, state: &mut State, now: Instant) -> Option<Instant> {
        let Change::Configs(update) = &change else {
            state.apply(change);
            return None;
        };
        match (update, self.release_at.or(self.pacer.pause_ends(now))) {
            (Update::One(key, Some(ConfigObject::Balancer(config))), _)
                if !self.keys.contains(key) && state.runs_with_outline_of(config) => {}
            // A change of the nodes costs time for every balancer anyway, and a list may hold anything.
            (Update::One(_, Some(ConfigObject::Cluster(config))), _) if !state.has_nodes_of(config) => {
                self.release(state);
            }
            (Update::All(_), _) | (_, None) => self.release(state),
            (Update::One(key, _), Some(release_at)) => {
                self.keys.insert(key.clone());
                self.held.push(change);
                self.release_at = Some(release_at);
                return self.release_at;
            }
        }
        state.apply(change);
        None
    }

    pub fn release_at(&self) -> Option<Instant> {
        self.release_at
    }

    pub fn release_if_due(&mut self, state: &mut State, now: Instant) {
        if self.release_at.is_some_and(|at| at <= now) {
            self.release(state);
        }
    }

    fn release(&mut self, state: &mut State) {
        self.held.drain(..).for_each(|change| state.apply(change));
        self.keys.clear();
        self.release_at = None;
    }
}
