//! One node's state machine for all elections. It is told what happens and when, and reads no clock.

mod decide;
mod ports;
mod routing;
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::former_ingress::FormerIngress;
use super::liveness::{Liveness, PeerState, RESTART_GRACE};
use super::readiness::Readiness;
use super::result::ElectionResult;
use super::scope::{Scope, scopes};
use super::status::PeerStatus;
use super::unconfigured::Unconfigured;
use crate::desired::{Config, Roles};
use crate::peer::{BalancerHash, Copied, CopySource};

/// A longer gap between steps means that this process was stalled, and not that its peers were silent.
const LONGEST_STEP: Duration = Duration::from_millis(500);

pub struct Election {
    this_node: String,
    started: Instant,
    stepped: Instant,
    scopes: Vec<Scope>,
    unconfigured: Unconfigured,
    /// The nodes that are being drained or removed.
    leaving: BTreeSet<String>,
    stopping: bool,
    /// By UID.
    readiness: BTreeMap<String, Readiness>,
    peers: BTreeMap<String, PeerState>,
    /// The balancers on which this node has caught up since it became their candidate.
    caught_up: BTreeSet<BalancerHash>,
    /// Until the first step, `result` holds the roles that were found in the maps.
    inherited: bool,
    /// The addresses that this node may announce without a probe.
    admitted: BTreeSet<IpAddr>,
    /// See [`routing::RouteDraft::eligible`].
    eligible_routes: BTreeSet<IpAddr>,
    /// The addresses for which an earlier agent's programs take packets.
    inherited_routes: BTreeSet<IpAddr>,
    /// The addresses whose routes have left this node.
    routes_out: BTreeSet<IpAddr>,
    former_ingress: FormerIngress,
    /// Since when this node has wanted to claim each scope without a leader, by the scope's first balancer.
    /// A first claim waits, so that the quickest node does not take every new address.
    first_claims: BTreeMap<BalancerHash, Instant>,
    /// See [`ports::PortDraft::common_at`].
    common_at: BTreeMap<String, Instant>,
    /// When a decision is due even if no input changes.
    due: Option<Instant>,
    /// Whether an input has changed since the last decision.
    stale: bool,
    result: ElectionResult,
}

impl Election {
    /// `inherited` is what the maps hold from an earlier agent, which has been `away` this long.
    pub fn new(this_node: String, mut inherited: Roles, away: Duration, now: Instant) -> Self {
        if away >= RESTART_GRACE {
            // The other nodes have replaced this one. It keeps an address until it sees the new leader.
            inherited.homes.clear();
        }
        let copied = inherited.homes.iter().filter(|(_, homes)| homes.has_copies);
        Self {
            this_node,
            started: now,
            stepped: now,
            scopes: Vec::new(),
            unconfigured: Unconfigured::default(),
            leaving: BTreeSet::new(),
            stopping: false,
            readiness: BTreeMap::new(),
            peers: BTreeMap::new(),
            caught_up: copied.map(|(uid, _)| BalancerHash::of(uid)).collect(),
            inherited: true,
            admitted: inherited.admitted.clone(),
            eligible_routes: BTreeSet::new(),
            inherited_routes: BTreeSet::new(),
            routes_out: BTreeSet::new(),
            former_ingress: FormerIngress::default(),
            first_claims: BTreeMap::new(),
            common_at: BTreeMap::new(),
            due: None,
            stale: true,
            result: ElectionResult { roles: Arc::new(inherited), ..ElectionResult::default() },
        }
    }

    /// Must come before the first step.
    pub fn configure(&mut self, config: &Config) {
        let Some(cluster) = &config.cluster else { return };
        let (scopes, leaving) = (scopes(config, cluster), cluster.leaving.clone());
        let (unconfigured, peers) = (Unconfigured::new(config, cluster), self.peers.len());
        self.peers.retain(|name, _| cluster.nodes.contains_key(name));
        self.stale |= (&scopes, &leaving, &unconfigured, peers)
            != (&self.scopes, &self.leaving, &self.unconfigured, self.peers.len());
        (self.scopes, self.leaving, self.unconfigured) = (scopes, leaving, unconfigured);
        let inherited = self.inherited.then_some((&*self.this_node, &*self.result.roles));
        self.stale |= self.former_ingress.configure(config, inherited);
    }

    pub fn set_readiness(&mut self, readiness: BTreeMap<String, Readiness>, now: Instant) {
        let was_down = |uid| self.readiness.get(uid) == Some(&Readiness::LinkDown);
        if readiness.iter().any(|(uid, readiness)| *readiness != Readiness::LinkDown && was_down(uid)) {
            self.peers.values_mut().for_each(|peer| peer.await_again(now));
        }
        self.stale |= self.readiness != readiness;
        self.readiness = readiness;
    }

    /// The agent is about to end, and perhaps the node with it.
    pub fn stop(&mut self) {
        (self.stopping, self.stale) = (true, true);
    }

    pub fn hear(&mut self, node: &str, status: &Arc<PeerStatus>, now: Instant) {
        let Some(peer) = self.peers.get_mut(node) else { return };
        peer.hear(now);
        if Arc::ptr_eq(&peer.status, status) {
            return;
        }
        let before = replace(&mut peer.status, Arc::clone(status));
        self.stale = true;
        // The peer has stopped copying from a node that this one does not hear, such as a former candidate.
        let is_unheard = |name: &String| {
            *name != self.this_node && self.peers.get(name).is_none_or(|it| it.liveness != Liveness::Live)
        };
        if before.in_step.difference(&status.in_step).any(is_unheard) {
            self.peers.get_mut(node).into_iter().for_each(PeerState::distrust_copy);
        }
        // A home has come back empty before it was missed: see `tick`.
        let was_home = before.candidacies.values().any(|it| it.ready && it.has_role());
        if was_home && !status.candidacies.values().any(|it| it.ready || it.has_role()) {
            self.peers.values_mut().for_each(PeerState::distrust_copy);
        }
    }

    /// The node has reset a connection attempt: its kernel runs, and its agent does not.
    pub fn note_closed_port(&mut self, node: &str, now: Instant) {
        self.peers.get_mut(node).into_iter().for_each(|peer| peer.note_closed_port(now));
    }

    /// Takes a report from replication. One from an earlier epoch is ignored.
    pub fn note_copied(&mut self, Copied { peer, epoch, balancers }: Copied) {
        if let Some(peer) = self.peers.get_mut(&peer).filter(|peer| peer.epoch == epoch) {
            (peer.copied, self.stale) = (balancers, true);
        }
    }

    /// No other host has these addresses, or an earlier agent here announced them.
    pub fn admit(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        for address in addresses {
            self.stale |= self.admitted.insert(address);
        }
    }

    /// An earlier agent's programs take these addresses' packets, even if this agent can't replace them.
    pub fn inherit_routes(&mut self, addresses: BTreeSet<IpAddr>) {
        self.inherited_routes = addresses;
    }

    /// A node that wants to withdraw its own routes waits to hear of these.
    pub fn set_routes_out(&mut self, addresses: &BTreeSet<IpAddr>) {
        if self.routes_out != *addresses {
            (self.routes_out, self.stale) = (addresses.clone(), true);
        }
    }

    /// Takes the outcome of a probe for one of [`ElectionResult::witnesses`].
    pub fn note_witness(&mut self, address: IpAddr, is_answered: bool, now: Instant) {
        for (name, _) in self.result.witnesses.iter().filter(|(_, all)| all.contains(&address)) {
            self.peers.get_mut(name).into_iter().for_each(|peer| peer.note_witness(is_answered, now));
        }
    }

    pub fn result(&self) -> &ElectionResult {
        &self.result
    }

    /// Judges which peers are alive. Call it, or [`Self::step`], at least once a heartbeat.
    pub fn tick(&mut self, now: Instant) {
        let pause = now - replace(&mut self.stepped, now);
        let mut has_lost_a_source = false;
        for peer in self.peers.values_mut() {
            if pause > LONGEST_STEP {
                peer.discount_pause(pause, now);
            }
            let liveness = peer.liveness_at(now, self.started);
            let before = replace(&mut peer.liveness, liveness);
            if before != liveness {
                has_lost_a_source |= before == Liveness::Live && !peer.has_resigned();
                peer.distrust_copy();
                self.stale = true;
            }
        }
        // Its last associations may have reached only some of the others, so those catch up with each other.
        if has_lost_a_source {
            self.peers.values_mut().for_each(PeerState::distrust_copy);
        }
    }

    /// Decides on all that has happened since the last step. Returns whether the result changed.
    pub fn step(&mut self, now: Instant) -> bool {
        self.tick(now);
        if !take(&mut self.stale) && self.due.is_none_or(|due| now < due) {
            return false;
        }
        self.add_candidates_as_peers(now);
        let next = self.decide(now);
        // A source that leaves before this node has caught up with it may have left more with the others.
        let is_cut_short = |(name, source): (&String, &CopySource)| {
            !next.sources.contains_key(name)
                && self.peers.get(name).is_some_and(|peer| {
                    peer.liveness == Liveness::Live && !source.balancers.is_subset(&peer.copied)
                })
        };
        if self.result.sources.iter().any(is_cut_short) {
            self.peers.values_mut().for_each(PeerState::distrust_copy);
            self.stale = true;
        }
        self.peers.retain(|name, peer| next.watched.get(name).map(|rate| peer.rate = *rate).is_some());
        for (name, peer) in &mut self.peers {
            if self.result.sources.contains_key(name) && !next.sources.contains_key(name) {
                peer.distrust_copy();
            }
        }
        self.inherited = false;
        replace(&mut self.result, next) != self.result
    }

    fn add_candidates_as_peers(&mut self, now: Instant) {
        for name in self.scopes.iter().flat_map(|scope| scope.candidates.iter()) {
            if *name != self.this_node && !self.peers.contains_key(name) {
                self.peers.insert(name.clone(), PeerState::new(now));
            }
        }
    }
}
