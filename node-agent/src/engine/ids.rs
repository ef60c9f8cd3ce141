//! The current [`IdMap`], which translates between the tables' ids and portable associations.

use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use ulb_core::image::GroupImages;
use ulb_core::portable::IdMap;

/// Clones share their value. The map is built on first use, because most versions are never asked for.
#[derive(Clone, Default)]
pub struct CurrentIds(watch::Sender<Arc<LazyIdMap>>);

#[derive(Default)]
struct LazyIdMap {
    groups: GroupImages,
    built: OnceLock<Arc<IdMap>>,
}

impl CurrentIds {
    /// `groups` is what the maps hold, or are just about to.
    pub fn set(&self, groups: &GroupImages) {
        self.0.send_replace(Arc::new(LazyIdMap { groups: groups.clone(), built: OnceLock::new() }));
    }

    pub fn get(&self) -> Arc<IdMap> {
        let lazy = Arc::clone(&self.0.borrow());
        let build = || Arc::new(IdMap::new(lazy.groups.iter().map(|(id, image)| (*id, image.as_ref()))));
        Arc::clone(lazy.built.get_or_init(build))
    }
}
