//! The rules of one election, as one node applies them: who takes a role, keeps it, or gives it up.
//!
//! An announced scope has one leader, which announces its addresses and is its only home. A scope that
//! is not announced has no leader, and its fittest candidates are all homes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ulb_layout::MAX_HOMES;

use super::liveness::Liveness;
use super::status::{Candidacy, Fitness};
use crate::desired::Homes;

/// What this node knows of one scope's election.
pub(super) struct View<'a> {
    pub this_node: &'a str,
    /// The scope's other candidates, and former candidates that still have a role in it.
    pub others: Vec<OtherCandidate<'a>>,
}

pub(super) struct OtherCandidate<'a> {
    pub name: &'a str,
    pub liveness: Liveness,
    pub candidacy: Candidacy,
    /// See [`super::PeerStatus::announced`].
    pub announced: Option<&'a BTreeSet<IpAddr>>,
    /// This node counted the candidate among the homes until now.
    pub was_home: bool,
    /// This node has copied the candidate's associations.
    pub copied: bool,
    /// The candidate has copied this node's associations.
    pub has_ours: bool,
}

impl OtherCandidate<'_> {
    /// Whether the candidate, which is the leader, announces this address of the scope.
    pub fn announces(&self, address: &IpAddr) -> bool {
        self.announced.is_none_or(|all| all.contains(address))
    }

    fn is_live(&self) -> bool {
        self.liveness == Liveness::Live
    }

    /// Whether the candidate's last status still holds. Its kernel keeps its roles through a restart
    /// of its agent.
    fn is_current(&self) -> bool {
        matches!(self.liveness, Liveness::Live | Liveness::Restarting)
    }

    /// The candidate was a home and has not been heard yet, so its kernel may still act as one.
    fn may_be_home(&self) -> bool {
        self.was_home && matches!(self.liveness, Liveness::Awaited | Liveness::Unheard)
    }

    /// Claims are ordered by term, and the node's name breaks a tie.
    fn claim(&self) -> (u32, &str) {
        (self.candidacy.term, self.name)
    }
}

impl View<'_> {
    /// Whether this node has copied all the associations that it can get.
    pub fn has_caught_up(&self) -> bool {
        let has_a_full_copy = self.others.iter().any(|other| other.copied && other.candidacy.ready);
        self.others.iter().all(|other| match other.liveness {
            Liveness::Awaited => false,
            Liveness::Unheard => has_a_full_copy,
            Liveness::Live => other.copied,
            Liveness::Restarting | Liveness::Down => true,
        })
    }

    /// The other candidates that claim to lead.
    pub fn claimants(&self) -> impl Iterator<Item = &OtherCandidate<'_>> {
        self.others.iter().filter(|other| other.is_current() && other.candidacy.claims_to_lead())
    }

    /// The other candidates that could take a role now.
    pub fn available(&self) -> impl Iterator<Item = &OtherCandidate<'_>> {
        self.others.iter().filter(|other| other.is_live() && other.candidacy.can_serve())
    }

    /// The leader, if its agent is down and its kernel is taken to announce for it.
    pub fn leader_without_agent(&self) -> Option<&OtherCandidate<'_>> {
        let claimant = self.claimants().max_by_key(|other| other.claim());
        let leader = claimant.or_else(|| self.others.iter().find(|other| other.may_be_home()))?;
        matches!(leader.liveness, Liveness::Restarting | Liveness::Unheard).then_some(leader)
    }

    /// A role never passes from a willing leader, unless its successor has found it dead. The successor
    /// then answers for the addresses, so this node's own probes would not tell.
    pub fn replaced_leaders(&self) -> impl Iterator<Item = &str> {
        let successor = self.claimants().filter(|it| it.is_live()).map(|it| it.candidacy.term).max();
        let willing = self.claimants().filter(|it| !it.is_live() && it.candidacy.fitness == Fitness::Willing);
        willing.filter(move |it| Some(it.candidacy.term) < successor).map(|it| it.name)
    }

    /// Whether a candidate that is not ready yet would beat this node.
    pub fn has_better_on_its_way(&self, own: &Candidacy) -> bool {
        let mut unready = self.others.iter().filter(|other| other.is_live() && !other.candidacy.ready);
        unready.any(|other| (other.candidacy.fitness, other.candidacy.rank) > (own.fitness, own.rank))
    }

    /// Whether every other candidate has said that it runs the scope, so that no better one can turn up.
    pub fn are_all_ready(&self) -> bool {
        self.others.iter().all(|other| other.is_live() && other.candidacy.ready)
    }

    /// Whether every other candidate is heard, claims no lead, and has no association that this node lacks.
    pub fn is_unopposed(&self) -> bool {
        self.others.iter().all(|other| other.is_live() && other.copied && !other.candidacy.claims_to_lead())
    }

    /// The node that would become the leader if there were none.
    fn best_candidate(&self, own: &Candidacy) -> Option<&str> {
        let others = self.available().map(|other| (&other.candidacy, other.name));
        let all = others.chain(own.can_serve().then_some((own, self.this_node)));
        all.max_by_key(|(candidacy, name)| (candidacy.fitness, candidacy.rank, *name)).map(|(_, name)| name)
    }

    /// This node's next term in an announced scope. `own` holds its term until now.
    pub fn next_term(&self, own: &Candidacy) -> u32 {
        // An unfit node yields to any working leader, whatever the terms. A new leader that never
        // heard of this node may have chosen a lower term.
        if own.fitness == Fitness::Unfit && self.available().any(|other| other.candidacy.claims_to_lead()) {
            return Candidacy::NO_CLAIM;
        }
        // A new term also beats those of candidates that are down, since other nodes may not have
        // noticed yet that they are.
        let highest = self.others.iter().map(|other| other.candidacy.term).fold(own.term, u32::max);
        let new_term = highest.max(Candidacy::INHERITED).saturating_add(1);

        let has_heard_all =
            !self.others.iter().any(|it| it.liveness == Liveness::Awaited || it.may_be_home());
        let is_best = has_heard_all && self.best_candidate(own) == Some(self.this_node);
        let strongest = self.claimants().max_by_key(|other| other.claim());
        let Some(leader) = strongest.filter(|other| other.claim() > (own.term, self.this_node)) else {
            let fills_vacancy = !own.claims_to_lead() && is_best;
            let confirms_inherited = own.term == Candidacy::INHERITED && own.ready && strongest.is_none();
            return if fills_vacancy || confirms_inherited { new_term } else { own.term };
        };

        if is_best && leader.candidacy.fitness < own.fitness && (leader.copied || !leader.is_live()) {
            // This node is fitter than the leader and has all that it can copy, so it takes over.
            new_term
        } else if own.term > Candidacy::INHERITED && own.fitness != Fitness::Unfit && !leader.has_ours {
            // After a partition both nodes have clients. The loser keeps announcing until the winner
            // has copied them.
            own.term
        } else {
            Candidacy::NO_CLAIM
        }
    }

    /// Whether this node should be a home of a scope that is not announced.
    pub fn is_home(&self, own: &Candidacy) -> bool {
        let mut fitter = self.available().filter(|other| other.candidacy.fitness > own.fitness);
        if own.home {
            // A home steps down once a fitter home has its associations. An unfit one does not wait
            // for the copy.
            !fitter.any(|other| other.candidacy.home && (other.has_ours || own.fitness == Fitness::Unfit))
        } else {
            own.can_serve() && fitter.next().is_none()
        }
    }

    /// The one home of an announced scope: the leader, or while there is none, the best candidate.
    pub fn announced_home(&self, own: &Candidacy) -> Homes {
        let leader = if own.claims_to_lead() {
            Some(self.this_node)
        } else {
            let claimant = self.claimants().max_by_key(|other| other.claim());
            claimant.or_else(|| self.others.iter().find(|other| other.may_be_home())).map(|other| other.name)
        };
        let nodes = leader.or_else(|| self.best_candidate(own)).map(str::to_owned).into_iter().collect();
        Homes { nodes, announcing: leader.is_some(), has_copies: false }
    }

    /// The homes of a scope that is not announced.
    pub fn shared_homes(&self, own: &Candidacy) -> Homes {
        // A node that returns from a partition still calls itself a home, but lacks the associations
        // that this node made meanwhile. It counts again once it has copied them.
        let counts = |other: &&OtherCandidate| {
            let admitted = other.was_home || other.has_ours || !own.home;
            other.is_current() && other.candidacy.home && admitted || other.may_be_home()
        };
        let others = self.others.iter().filter(counts).map(|other| other.name);
        let all: BTreeSet<_> = others.chain(own.home.then_some(self.this_node)).collect();
        Homes { nodes: all.into_iter().take(MAX_HOMES).map(str::to_owned).collect(), ..Homes::default() }
    }
}
