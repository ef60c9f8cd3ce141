//! What a node says about itself in its heartbeats, and how that is encoded.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use bytes::{Buf, BufMut};

use crate::peer::BalancerHash;
use crate::peer::codec::{Malformed, Wire, flags, put_all, put_list, take_flags, take_list};

/// Announced addresses are sent among the names of the peers in step, each after this prefix. No node has
/// such a name, so agents that don't know the prefix ignore them. The prefix alone says that there is a list.
const ANNOUNCES: &str = "vip/";
/// As many as fit in a message. A successor probes the others before it announces them.
const MOST_ANNOUNCED: usize = 16_384;

/// The only message on a heartbeat connection. The node that was dialled sends it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Heartbeat {
    /// The last status still holds.
    Unchanged,
    Status(PeerStatus),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerStatus {
    /// An entry for each balancer of which the node is a candidate, or in which it still has a role.
    pub candidacies: BTreeMap<BalancerHash, Candidacy>,
    /// The peers that the node has caught up with, and is following.
    pub in_step: BTreeSet<String>,
    /// The addresses that the node announces, or has a route out for. `None` from an agent that does not probe,
    /// and so announces all that it leads for.
    pub announced: Option<BTreeSet<IpAddr>>,
}

/// A node's position in one election.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Candidacy {
    pub fitness: Fitness,
    /// The node has programmed the balancers, and has caught up on their associations.
    pub ready: bool,
    /// Among equally fit nodes, the one with the highest rank fills a vacancy. Ranks are sent rather
    /// than computed, so that two nodes with different configs don't each wait for the other.
    pub rank: u32,
    /// The node's claim to be the leader, which announces the addresses. The highest term wins.
    pub term: u32,
    /// The node is one of the homes of a balancer that is not announced.
    pub home: bool,
}

/// A role passes to any node that is fitter than its holder, and never between equally fit nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// Takes no role, but keeps the one that it has until it sees a successor.
    #[default]
    Unfit = 0,
    /// Takes a role only if no willing node can.
    Reluctant = 1,
    Willing = 2,
}

impl Candidacy {
    /// The term of a node that does not claim to lead.
    pub const NO_CLAIM: u32 = 0;
    /// The term of a claim that a restarted agent found in the maps, and has yet to confirm.
    pub const INHERITED: u32 = 1;

    pub fn claims_to_lead(&self) -> bool {
        self.term != Self::NO_CLAIM
    }

    pub fn has_role(&self) -> bool {
        self.claims_to_lead() || self.home
    }

    pub fn can_serve(&self) -> bool {
        self.ready && self.fitness != Fitness::Unfit
    }
}

impl Wire for Heartbeat {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Unchanged => out.put_u8(1),
            Self::Status(PeerStatus { candidacies, in_step, announced }) => {
                out.put_u8(2);
                put_list(candidacies.keys(), out);
                put_all(candidacies.values(), out);
                let addresses =
                    announced.iter().flatten().take(MOST_ANNOUNCED).map(|it| format!("{ANNOUNCES}{it}"));
                let list = announced.iter().map(|_| ANNOUNCES.to_owned()).chain(addresses);
                put_list(&Vec::from_iter(in_step.iter().cloned().chain(list)), out);
            }
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        match input.try_get_u8()? {
            1 => Ok(Self::Unchanged),
            2 => {
                let ids: Vec<BalancerHash> = take_list(input)?;
                let candidacies = ids.into_iter().map(|id| Ok((id, Candidacy::take(input)?)));
                let candidacies = candidacies.collect::<Result<_, Malformed>>()?;
                let mut status = PeerStatus { candidacies, ..PeerStatus::default() };
                for name in take_list::<String, Vec<_>>(input)? {
                    let Some(address) = name.strip_prefix(ANNOUNCES) else {
                        status.in_step.insert(name);
                        continue;
                    };
                    let address = (!address.is_empty()).then(|| address.parse::<IpAddr>()).transpose();
                    status.announced.get_or_insert_default().extend(address.or(Err(Malformed))?);
                }
                Ok(Self::Status(status))
            }
            _ => Err(Malformed),
        }
    }
}

impl Wire for Candidacy {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_slice(&[self.fitness as u8, flags([self.ready, self.home])]);
        put_all([&self.rank, &self.term], out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let levels = [Fitness::Unfit, Fitness::Reluctant, Fitness::Willing];
        let fitness = *levels.get(usize::from(input.try_get_u8()?)).ok_or(Malformed)?;
        let [ready, home] = take_flags(input)?;
        Ok(Self { fitness, ready, home, rank: input.try_get_u32()?, term: input.try_get_u32()? })
    }
}
