//! Where this node and its peers stand in one scope, before the rules are applied.

use std::collections::BTreeSet;

use super::Election;
use crate::desired::Homes;
use crate::election::liveness::{Liveness, PeerState};
use crate::election::readiness::Readiness;
use crate::election::rules::{OtherCandidate, View};
use crate::election::scope::Scope;
use crate::election::status::{Candidacy, Fitness};
use crate::peer::BalancerHash;

/// This node's standing in one scope.
pub(super) struct Standing<'a> {
    scope: &'a Scope,
    pub is_candidate: bool,
    /// In the order of the scope's balancers.
    readiness: Vec<Readiness>,
    /// The balancers whose associations the table can take.
    running: Vec<BalancerHash>,
}

impl<'a> Standing<'a> {
    pub fn new(election: &Election, scope: &'a Scope) -> Self {
        let readiness: Vec<_> =
            scope.uids().map(|uid| election.readiness.get(uid).copied().unwrap_or_default()).collect();
        let running = scope.ids().zip(&readiness).filter(|(_, it)| it.runs()).map(|(id, _)| id).collect();
        Self { scope, is_candidate: scope.candidates.contains(&election.this_node), readiness, running }
    }

    pub fn has_link(&self) -> bool {
        !self.readiness.contains(&Readiness::LinkDown)
    }

    pub fn is_broken(&self) -> bool {
        self.readiness.iter().all(|it| *it == Readiness::Broken) || !self.has_link()
    }

    /// Whether the engine has yet to try one of the balancers.
    pub fn is_pending(&self) -> bool {
        self.readiness.contains(&Readiness::Pending)
    }

    /// The balancers whose associations this node should be copying.
    pub fn copying(&self) -> &[BalancerHash] {
        if self.is_candidate && self.has_link() { &self.running } else { &[] }
    }

    /// Sorts the balancers into those that this node has caught up on, now or `before`, and the others.
    pub fn note_catch_up(
        &self,
        before: &BTreeSet<BalancerHash>,
        view: &View,
        caught_up: &mut BTreeSet<BalancerHash>,
        catching_up: &mut BTreeSet<String>,
    ) {
        if !self.is_candidate || !self.has_link() {
            return;
        }
        let has_caught_up = view.has_caught_up();
        for ((id, uid), readiness) in self.scope.balancers.iter().zip(&self.readiness) {
            if before.contains(id) || has_caught_up && readiness.runs() {
                caught_up.insert(*id);
            } else if readiness.runs() {
                catching_up.insert(uid.clone());
            }
        }
    }
}

impl Election {
    pub(super) fn view<'a>(&'a self, scope: &Scope, standing: &Standing, homes: Option<&Homes>) -> View<'a> {
        let other = |(name, peer): (&'a String, &'a PeerState)| {
            let candidacy = peer.candidacy(scope);
            // A former candidate makes associations until its kernel has the new roles, so it is followed
            // for as long as it lists the scope.
            let serves_on = candidacy.is_some_and(|it| match peer.liveness {
                Liveness::Live => it.has_role() || it.fitness == Fitness::Unfit,
                Liveness::Down => false,
                _ => it.has_role(),
            });
            (scope.candidates.contains(name) || serves_on).then(|| OtherCandidate {
                name,
                liveness: peer.liveness,
                candidacy: candidacy.unwrap_or_default(),
                announced: peer.status.announced.as_ref(),
                was_home: homes.is_some_and(|homes| homes.nodes.contains(name)),
                copied: standing.running.iter().all(|id| peer.copied.contains(id)),
                has_ours: peer.status.in_step.contains(&self.this_node),
            })
        };
        View { this_node: &self.this_node, others: self.peers.iter().filter_map(other).collect() }
    }

    /// This node's current fitness and readiness, with the term and role that it had until now.
    pub(super) fn candidacy(&self, standing: &Standing, caught_up: &BTreeSet<BalancerHash>) -> Candidacy {
        let (scope, any) = (standing.scope, |wanted| standing.readiness.contains(&wanted));
        let fitness = if self.stopping || standing.is_broken() || !standing.is_candidate {
            Fitness::Unfit
        } else if self.leaving.contains(&self.this_node) || any(Readiness::Outdated) || any(Readiness::Broken)
        {
            Fitness::Reluctant
        } else {
            Fitness::Willing
        };
        let ready = !standing.is_pending() && standing.running.iter().all(|id| caught_up.contains(id));

        let (roles, status) = (&self.result.roles, &self.result.status);
        let (term, home) = if self.inherited {
            let mut homes = scope.uids().filter_map(|uid| roles.homes.get(uid));
            let term = if scope.addresses.is_disjoint(&roles.announced) {
                Candidacy::NO_CLAIM
            } else {
                Candidacy::INHERITED
            };
            (term, homes.any(|homes| homes.nodes.contains(&self.this_node)))
        } else {
            let before = scope.ids().filter_map(|id| status.candidacies.get(&id));
            before.fold((Candidacy::NO_CLAIM, false), |(term, home), it| (it.term.max(term), it.home || home))
        };
        Candidacy { fitness, ready, rank: scope.rank_of(&self.this_node), term, home }
    }
}
