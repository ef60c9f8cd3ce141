//! What a plan has changed in the groups, in the form that the indexes, the needs and the VIPs follow.

use ulb_layout::{Backend, BackendId, Frontend, FrontendId, GroupId};

use crate::collections::Sign;
use crate::image::{GroupImage, GroupImages};

/// Entries that a group has lost or gained. One that has changed is lost and then gained.
pub(super) struct GroupChange<'a> {
    pub sign: Sign,
    pub id: GroupId,
    /// The version of the group that has these entries.
    pub group: &'a GroupImage,
    pub frontends: Vec<(FrontendId, &'a Frontend)>,
    pub backends: Vec<(BackendId, &'a Backend)>,
}

impl<'a> GroupChange<'a> {
    pub fn between(before: &'a GroupImages, after: &'a GroupImages) -> Vec<Self> {
        let mut changes = Vec::new();
        for changed in after.changes_since(before) {
            let id = *changed.key;
            match (changed.old, changed.new) {
                (Some(old), Some(new)) if old.frontends == new.frontends => {
                    let (mut lost, mut gained) =
                        (Self::empty(Sign::Remove, id, old), Self::empty(Sign::Add, id, new));
                    for backend in new.backends.diff_by(&old.backends, Backend::eq) {
                        lost.backends.extend(backend.old.map(|entry| (*backend.key, entry)));
                        gained.backends.extend(backend.new.map(|entry| (*backend.key, entry)));
                    }
                    changes.extend([lost, gained]);
                }
                // A backend's index entries name the frontends, so they change with those.
                (old, new) => {
                    changes.extend(old.map(|old| Self::whole(Sign::Remove, id, old)));
                    changes.extend(new.map(|new| Self::whole(Sign::Add, id, new)));
                }
            }
        }
        changes
    }

    fn empty(sign: Sign, id: GroupId, group: &'a GroupImage) -> Self {
        Self { sign, id, group, frontends: Vec::new(), backends: Vec::new() }
    }

    fn whole(sign: Sign, id: GroupId, group: &'a GroupImage) -> Self {
        let frontends = group.frontends.iter().map(|(id, entry)| (*id, entry)).collect();
        let backends = group.backends.iter().map(|(id, entry)| (*id, entry)).collect();
        Self { sign, id, group, frontends, backends }
    }
}
