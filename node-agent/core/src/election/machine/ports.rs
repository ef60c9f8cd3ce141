//! Which leader has the common SNAT ports. See [`PortShare`].
//!
//! A leader gets them only after every other candidate has been heard to claim nothing, and has been copied. It keeps
//! them for as long as it leads, but for those that a change of the candidates may put into a block. So a successor
//! that can't hear the old leader makes do with its own block.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Election;
use crate::election::rules::View;
use crate::election::scope::Scope;
use crate::election::status::Candidacy;
use crate::snat::{CommonPorts, PortShare};

/// The time for a former leader's kernel to hear of its resignation, and for its last mappings to arrive.
const SETTLING: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct PortDraft {
    /// By UID.
    pub shares: BTreeMap<String, PortShare>,
    /// By UID: when this node gets the common ports, if it stays unopposed.
    pub common_at: BTreeMap<String, Instant>,
}

impl Election {
    pub(super) fn decide_ports(
        &self,
        scope: &Scope,
        view: &View,
        own: &Candidacy,
        now: Instant,
        draft: &mut PortDraft,
    ) {
        // A leader that is no candidate goes unheard, so another may get the common ports meanwhile.
        let leads = own.claims_to_lead() && scope.candidates.contains(&self.this_node);
        for uid in &scope.with_snat {
            let before = self.result.roles.port_shares.get(uid).filter(|_| leads);
            let unchanged = before.filter(|it| it.candidates == scope.candidates);
            let most = if unchanged.is_some() { CommonPorts::All } else { CommonPorts::Lasting };
            let mut common = before.map_or(CommonPorts::None, |it| it.common.min(most));
            if common != CommonPorts::All && leads && own.ready && view.is_unopposed() {
                let at = unchanged.and(self.common_at.get(uid)).copied().unwrap_or(now + SETTLING);
                if now >= at {
                    common = CommonPorts::All;
                } else {
                    draft.common_at.insert(uid.clone(), at);
                }
            }
            let (candidates, has_leader) = (Arc::clone(&scope.candidates), scope.is_announced());
            draft.shares.insert(uid.clone(), PortShare { candidates, has_leader, common });
        }
    }
}
