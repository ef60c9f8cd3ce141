//! Which leader has the common SNAT ports. See [`PortShare`].
//!
//! A leader gets them only after every other candidate has been heard to claim nothing, and has been copied. It keeps
//! them for as long as it leads. So a successor that can't hear the old leader makes do with its own block.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Election;
use crate::election::rules::View;
use crate::election::scope::Scope;
use crate::election::status::Candidacy;
use crate::snat::PortShare;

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
        for uid in &scope.with_snat {
            let before =
                self.result.roles.port_shares.get(uid).filter(|it| it.candidates == scope.candidates);
            let mut has_common = own.claims_to_lead() && before.is_some_and(|it| it.has_common);
            if !has_common && own.claims_to_lead() && own.ready && view.is_unopposed() {
                let at = before.and(self.common_at.get(uid)).copied().unwrap_or(now + SETTLING);
                has_common = now >= at;
                draft.common_at.extend((!has_common).then(|| (uid.clone(), at)));
            }
            let (candidates, has_leader) = (Arc::clone(&scope.candidates), scope.is_announced());
            draft.shares.insert(uid.clone(), PortShare { candidates, has_leader, has_common });
        }
    }
}
