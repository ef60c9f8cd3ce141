//! Who takes a role, who keeps it, and who gives it up: one seat, as one node sees it.

use std::collections::BTreeSet;

use ulb_layout::MAX_HOMES;

use super::peer::Presence;
use super::{Fitness, Standing};
use crate::desired::Homes;

pub(super) struct View<'a> {
    pub this_node: &'a str,
    /// The seat's other candidates, and former ones that still have a role in it.
    pub others: Vec<Other<'a>>,
}

pub(super) struct Other<'a> {
    pub name: &'a str,
    pub presence: Presence,
    pub standing: Standing,
    /// This node counted it among the homes until now.
    pub was_home: bool,
    /// This node has caught up with it.
    pub copied: bool,
    /// It has caught up with this node.
    pub has_ours: bool,
}

impl Other<'_> {
    fn is_live(&self) -> bool {
        self.presence == Presence::Live
    }

    fn is_present(&self) -> bool {
        matches!(self.presence, Presence::Live | Presence::Restarting)
    }

    /// For all this node knows, its kernel is still at work as a home.
    fn may_be_home(&self) -> bool {
        self.was_home && matches!(self.presence, Presence::Awaited | Presence::Unheard)
    }

    fn claim(&self) -> (u32, &str) {
        (self.standing.term, self.name)
    }
}

impl View<'_> {
    /// Whether this node has all that it can get.
    pub fn has_caught_up(&self) -> bool {
        let has_a_full_copy = self.others.iter().any(|other| other.copied && other.standing.ready);
        self.others.iter().all(|other| match other.presence {
            Presence::Awaited => false,
            Presence::Unheard => has_a_full_copy,
            Presence::Live => other.copied,
            Presence::Restarting | Presence::Down => true,
        })
    }

    /// The others that announce.
    pub fn rivals(&self) -> impl Iterator<Item = &Other<'_>> {
        self.others.iter().filter(|other| other.is_present() && other.standing.term != 0)
    }

    pub fn live_servers(&self) -> impl Iterator<Item = &Other<'_>> {
        self.others.iter().filter(|other| other.is_live() && other.standing.can_serve())
    }

    /// The node that would fill a vacancy.
    fn heir(&self, own: &Standing) -> Option<&str> {
        let others = self.live_servers().map(|other| (&other.standing, other.name));
        let all = others.chain(own.can_serve().then_some((own, self.this_node)));
        all.max_by_key(|(standing, name)| (standing.fitness, standing.rank, *name)).map(|(_, name)| name)
    }

    /// This node's next claim to announce.
    pub fn term(&self, own: &Standing) -> u32 {
        // A successor that never heard of a former candidate makes no claim above that one's.
        if own.fitness == Fitness::Unfit && self.live_servers().any(|other| other.standing.term != 0) {
            return 0;
        }
        let claim = (own.term, self.this_node);
        let strongest = self.rivals().max_by_key(|rival| rival.claim());
        // Above the fallen too, whose fall other nodes may not have noticed yet.
        let highest = self.others.iter().map(|other| other.standing.term).fold(own.term, u32::max);
        let fresh = highest.max(Standing::INHERITED).saturating_add(1);

        let has_heard_all =
            !self.others.iter().any(|it| it.presence == Presence::Awaited || it.may_be_home());
        let is_heir = has_heard_all && self.heir(own) == Some(self.this_node);
        match strongest.filter(|rival| rival.claim() > claim) {
            None if own.term == 0 => {
                if is_heir {
                    fresh
                } else {
                    0
                }
            }
            None if own.term == Standing::INHERITED && own.ready && strongest.is_none() => fresh,
            None => own.term,
            Some(rival)
                if is_heir && rival.standing.fitness < own.fitness && (rival.copied || !rival.is_live()) =>
            {
                fresh
            }
            // After a partition both have clients, so the loser serves on until the winner knows them.
            Some(rival)
                if own.term > Standing::INHERITED && own.fitness != Fitness::Unfit && !rival.has_ours =>
            {
                own.term
            }
            Some(_) => 0,
        }
    }

    /// Whether this node is to be a home of a balancer that nobody announces.
    pub fn is_home(&self, own: &Standing) -> bool {
        let mut fitter = self.live_servers().filter(|other| other.standing.fitness > own.fitness);
        if own.home {
            !fitter.any(|other| other.standing.home && (other.has_ours || own.fitness == Fitness::Unfit))
        } else {
            own.can_serve() && fitter.next().is_none()
        }
    }

    /// The one home of an announced seat. In a vacancy that is the heir.
    pub fn announced_home(&self, own: &Standing) -> Homes {
        let announcer = if own.term != 0 {
            Some(self.this_node)
        } else {
            let claimant = self.rivals().max_by_key(|rival| rival.claim());
            claimant.or_else(|| self.others.iter().find(|other| other.may_be_home())).map(|other| other.name)
        };
        let nodes = announcer.or_else(|| self.heir(own)).map(str::to_owned).into_iter().collect();
        Homes { nodes, announcing: announcer.is_some(), has_copies: false }
    }

    pub fn shared_homes(&self, own: &Standing) -> Homes {
        // One that returns from a partition calls itself a home, but lacks what this one has made.
        let counts = |other: &&Other| {
            let admitted = other.was_home || other.has_ours || !own.home;
            other.is_present() && other.standing.home && admitted || other.may_be_home()
        };
        let others = self.others.iter().filter(counts).map(|other| other.name);
        let all: BTreeSet<_> = others.chain(own.home.then_some(self.this_node)).collect();
        Homes { nodes: all.into_iter().take(MAX_HOMES).map(str::to_owned).collect(), ..Homes::default() }
    }
}
