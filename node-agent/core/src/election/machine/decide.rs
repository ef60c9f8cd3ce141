//! One decision: this node's part in each scope's election, and what follows from all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Election;
use super::ports::PortDraft;
use super::routing::RouteDraft;
use super::standing::Standing;
use crate::desired::{Homes, Roles, Routable};
use crate::election::liveness::{HeartbeatRate, Liveness, PeerState};
use crate::election::result::ElectionResult;
use crate::election::rules::View;
use crate::election::scope::Scope;
use crate::election::status::{Candidacy, PeerStatus};
use crate::peer::{BalancerHash, CopySource, HEARTBEAT_INTERVAL};

/// How long a new address waits for a better candidate that is still programming it. Busy nodes hear each
/// other late, so without this wait several of them would claim the address.
const LONGEST_CLAIM_DELAY: Duration = Duration::from_secs(3);
/// How many of a restarting peer's addresses are probed.
const WITNESSES: usize = 4;

/// What a decision gathers from the scopes.
#[derive(Default)]
struct Draft<'a> {
    result: ElectionResult,
    roles: Roles,
    /// Each different value in `roles.homes`, so that balancers share them.
    homes: BTreeSet<Arc<Homes>>,
    routes: RouteDraft,
    ports: PortDraft,
    status: PeerStatus,
    caught_up: BTreeSet<BalancerHash>,
    first_claims: BTreeMap<BalancerHash, Instant>,
    next_claim: Option<Instant>,
    /// The UIDs of the balancers in which this node has a role, but is no longer a candidate.
    awaits_successor: BTreeSet<&'a str>,
    /// The peers that another node has replaced as dead.
    replaced: BTreeSet<String>,
}

impl Election {
    pub(super) fn decide(&mut self, now: Instant) -> ElectionResult {
        self.former_ingress.expire(now);
        let mut draft = Draft::default();
        (draft.roles, draft.status.candidacies) =
            self.unconfigured.keep(&self.this_node, &self.result.roles, &self.scopes, &self.peers);
        if !draft.status.candidacies.is_empty() {
            for name in &self.unconfigured.successors {
                self.peers.entry(name.clone()).or_insert_with(|| PeerState::new(now));
                draft.result.watched.insert(name.clone(), HeartbeatRate::Slow);
            }
        }
        self.scopes.iter().for_each(|scope| self.decide_scope(scope, now, &mut draft));

        let Draft { result: mut next, mut roles, mut status, .. } = draft;
        (roles.port_shares, self.common_at) = (draft.ports.shares, draft.ports.common_at);
        self.former_ingress.start_graces(&draft.awaits_successor, now);
        self.admitted.clone_from(&roles.admitted);
        (self.caught_up, self.first_claims) = (draft.caught_up, draft.first_claims);
        let deadlines = draft.next_claim.into_iter().chain(self.former_ingress.deadline());
        self.due = deadlines.chain(self.common_at.values().copied()).min();
        for name in &draft.replaced {
            self.peers.get_mut(name).into_iter().for_each(PeerState::give_up);
        }

        let in_step =
            next.sources.iter().filter(|(name, it)| it.balancers.is_subset(&self.peers[*name].copied));
        status.in_step = in_step.map(|(name, _)| name.clone()).collect();
        status.announced = Some(&roles.announced | &self.routes_out);
        let has_had_time = |name| self.peers[name].liveness != Liveness::Awaited;
        next.informed = self.result.informed || next.watched.keys().all(has_had_time);
        let is_settled = next.informed && !draft.routes.is_waiting && self.unconfigured.is_empty();
        let is_complete = self.result.routable.is_complete || is_settled;
        next.routable =
            reuse(&self.result.routable, Routable { addresses: draft.routes.routable, is_complete });
        self.eligible_routes = draft.routes.eligible;
        next.extra_ingress = self.former_ingress.extra();
        (next.roles, next.status) = (reuse(&self.result.roles, roles), reuse(&self.result.status, status));
        next
    }

    fn decide_scope<'a>(&self, scope: &'a Scope, now: Instant, draft: &mut Draft<'a>) {
        let before = scope.uids().find_map(|uid| self.result.roles.homes.get(uid)).map(|homes| &**homes);
        let standing = Standing::new(self, scope);
        let view = self.view(scope, &standing, before);
        standing.note_catch_up(&self.caught_up, &view, &mut draft.caught_up, &mut draft.result.catching_up);
        let admitted = self.admitted_in(scope, &view);

        // This node's own role comes first, because the homes depend on it.
        let mut own = self.candidacy(&standing, &draft.caught_up);
        let was_announced = own.claims_to_lead() || before.is_some_and(|homes| homes.announcing);
        (own.term, own.home) = match scope.is_announced() {
            _ if !standing.has_link() => (Candidacy::NO_CLAIM, false),
            true => (view.next_term(&own), false),
            false => (Candidacy::NO_CLAIM, view.is_home(&own)),
        };
        // A new address is probed next, and its clients are waiting.
        let is_settled = admitted.is_empty() && view.are_all_ready();
        if own.claims_to_lead() && !was_announced && !is_settled {
            let awaits_better = admitted.is_empty() && view.has_better_on_its_way(&own);
            let delay = if awaits_better { LONGEST_CLAIM_DELAY } else { HEARTBEAT_INTERVAL };
            let since = self.first_claims.get(&scope.balancers[0].0).copied().unwrap_or(now);
            if now < since + delay {
                own.term = Candidacy::NO_CLAIM;
                draft.first_claims.insert(scope.balancers[0].0, since);
                draft.next_claim = draft.next_claim.into_iter().chain([since + delay]).min();
            }
        }

        let mut homes =
            if scope.is_announced() { view.announced_home(&own) } else { view.shared_homes(&own) };
        for (id, uid) in &scope.balancers {
            homes.has_copies = draft.caught_up.contains(id) && !self.stopping;
            let shared = draft.homes.get(&homes).cloned().unwrap_or_else(|| {
                let same = self.result.roles.homes.get(uid).filter(|old| ***old == homes);
                let new = same.cloned().unwrap_or_else(|| Arc::new(homes.clone()));
                draft.homes.insert(Arc::clone(&new));
                new
            });
            draft.roles.homes.insert(uid.clone(), shared);
        }
        if !scope.routed.is_empty() {
            self.decide_routes(scope, &standing, &view, (&own, &homes), &mut draft.routes);
        }
        self.decide_ports(scope, &view, &own, now, &mut draft.ports);
        draft.roles.admitted.extend(&admitted);
        if own.claims_to_lead() {
            draft.roles.announced.extend(&admitted);
            draft
                .roles
                .held_back
                .extend(scope.addresses.iter().filter(|it| !draft.roles.admitted.contains(it)));
            draft.result.contested.extend(view.claimants().next().map(|_| &admitted).into_iter().flatten());
        } else if standing.is_candidate && standing.has_link() {
            note_witnesses(&view, scope, &mut draft.result);
        }
        draft.replaced.extend(view.replaced_leaders().map(str::to_owned));

        // With no candidate there will be no successor: the config asks that no node take these clients.
        if own.has_role() && !standing.is_candidate && !scope.candidates.is_empty() {
            draft.awaits_successor.extend(scope.uids());
        }
        let takes_part = standing.is_candidate
            || own.has_role()
            || scope.uids().any(|uid| self.former_ingress.contains(uid));
        if takes_part {
            draft.status.candidacies.extend(scope.ids().map(|id| (id, own)));
        }
        draft.result.replaceable |= own.has_role() && view.available().next().is_some();
        self.note_peers(&view, takes_part, standing.copying(), &mut draft.result);
    }

    /// The addresses that need no probe. That includes those which the cluster already announces, so that a
    /// failover neither waits nor fails.
    fn admitted_in(&self, scope: &Scope, view: &View) -> Vec<IpAddr> {
        let known = [&self.admitted, &scope.forced, &self.result.roles.announced];
        let is_admitted = |address: &&IpAddr| {
            known.iter().any(|all| all.contains(address)) || view.claimants().any(|it| it.announces(address))
        };
        scope.addresses.iter().filter(is_admitted).copied().collect()
    }

    fn note_peers(&self, view: &View, takes_part: bool, copying: &[BalancerHash], next: &mut ElectionResult) {
        for other in &view.others {
            let rate = next.watched.entry(other.name.to_owned()).or_default();
            if takes_part {
                *rate = HeartbeatRate::Fast;
            }
            if other.liveness != Liveness::Live {
                next.missing.extend(takes_part.then(|| other.name.to_owned()));
            } else if !copying.is_empty() {
                let blank = CopySource { epoch: self.peers[other.name].epoch, balancers: BTreeSet::new() };
                next.sources.entry(other.name.to_owned()).or_insert(blank).balancers.extend(copying);
            }
        }
    }
}

/// While a leader's agent is down, its kernel should answer for the addresses.
fn note_witnesses(view: &View, scope: &Scope, next: &mut ElectionResult) {
    let Some(leader) = view.leader_without_agent() else { return };
    for address in scope.addresses.iter().filter(|address| leader.announces(address)) {
        let witnesses = next.witnesses.entry(leader.name.to_owned()).or_default();
        witnesses.extend((witnesses.len() < WITNESSES).then_some(address));
    }
}

/// Keeps the old `Arc` if the value is the same, because readers compare pointers.
fn reuse<T: PartialEq>(old: &Arc<T>, new: T) -> Arc<T> {
    if **old == new { Arc::clone(old) } else { Arc::new(new) }
}
