//! Keeping the backends' load level: by where new clients go, and by moving clients.

mod fair_shares;
pub mod loads;
mod moves;
mod run;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use ulb_layout::{BackendId, GroupId};

pub use self::fair_shares::{FairShares, NOISE, Target};
pub use self::moves::{Move, Selection};
pub use self::run::Run;

pub type Targets = BTreeMap<GroupId, Vec<Target>>;

/// How many associations each backend has.
#[derive(Default)]
pub struct Census(Vec<u32>);

impl Census {
    pub fn add(&mut self, backend: BackendId) {
        let index = usize::from(backend);
        if index >= self.0.len() {
            self.0.resize(index + 1, 0);
        }
        self.0[index] += 1;
    }

    pub fn of(&self, backend: BackendId) -> u32 {
        self.0.get(usize::from(backend)).copied().unwrap_or(0)
    }
}
