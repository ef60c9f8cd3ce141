//! The current [`IdMap`], which translates between the tables' ids and portable associations.

use std::sync::Arc;

use tokio::sync::watch;
use ulb_core::image::GroupImages;
use ulb_core::portable::IdMap;

/// Clones share their value, which is the map and the groups that it is of.
#[derive(Clone, Default)]
pub struct CurrentIds(watch::Sender<(Arc<IdMap>, GroupImages)>);

impl CurrentIds {
    /// `groups` is what the maps hold, or are just about to. The map is copied only if a reader still holds it.
    pub fn set(&self, groups: &GroupImages) {
        self.0.send_modify(|(ids, known)| {
            Arc::make_mut(ids).follow(known, groups);
            known.clone_from(groups);
        });
    }

    pub fn get(&self) -> Arc<IdMap> {
        Arc::clone(&self.0.borrow().0)
    }
}
