//! For which of a routed scope's addresses this node may draw packets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::Election;
use super::standing::Standing;
use crate::desired::Homes;
use crate::election::liveness::Liveness;
use crate::election::rules::{OtherCandidate, View};
use crate::election::scope::Scope;
use crate::election::status::{Candidacy, Fitness};

#[derive(Default)]
pub(super) struct RouteDraft {
    /// The addresses that this node has become able to serve, and still is.
    pub eligible: BTreeSet<IpAddr>,
    /// Those of them that it does not leave to a fitter node.
    pub routable: BTreeSet<IpAddr>,
    /// Whether more may follow without a change of config.
    pub is_waiting: bool,
}

impl Election {
    /// A route goes only once a fitter node's is out. Stopping is no reason, since the kernel forwards on.
    pub(super) fn decide_routes(
        &self,
        scope: &Scope,
        standing: &Standing,
        view: &View,
        (own, homes): (&Candidacy, &Homes),
        draft: &mut RouteDraft,
    ) {
        let is_catching_up = !own.ready && !standing.copying().is_empty();
        draft.is_waiting |= standing.is_pending() || is_catching_up;
        let is_former_ingress = scope.uids().any(|uid| self.former_ingress.contains(uid));
        if !standing.has_link() || !scope.is_ingress && !is_former_ingress {
            return;
        }
        // A node that is no candidate has no copies to wait for. It sends every client's packets to their home.
        let is_ready =
            if standing.is_candidate { own.ready } else { !standing.is_pending() && !homes.nodes.is_empty() };
        let can_serve = scope.is_ingress && !standing.is_broken();
        let fitness = self.fitness_to_route(&self.this_node, can_serve);
        let is_fitter = |other: &&OtherCandidate| {
            let can_serve = scope.candidates.contains(other.name) && other.candidacy.can_serve();
            other.liveness == Liveness::Live && self.fitness_to_route(other.name, can_serve) > fitness
        };
        let fitter: Vec<_> =
            view.others.iter().filter(is_fitter).filter_map(|other| other.announced).collect();
        let was_served = |address| {
            self.eligible_routes.contains(address)
                || standing.is_broken() && self.inherited_routes.contains(address)
        };
        for address in scope.routed.iter().filter(|it| can_serve && is_ready || was_served(*it)) {
            draft.eligible.insert(*address);
            if !fitter.iter().any(|out| out.contains(address)) {
                draft.routable.insert(*address);
            }
        }
    }

    /// This node's config judges the others too. Two nodes that are cordoned together would otherwise each
    /// withdraw in favour of the other's last heartbeat.
    fn fitness_to_route(&self, node: &str, can_serve: bool) -> Fitness {
        match (can_serve, self.leaving.contains(node)) {
            (false, _) => Fitness::Unfit,
            (true, true) => Fitness::Reluctant,
            (true, false) => Fitness::Willing,
        }
    }
}
