//! Delivers heartbeats and associations between the agents. It loses, delays and repeats them, and
//! like TCP keeps their order. A lost association shows as an overrun or a broken connection.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::election::PeerStatus;
use ulb_core::peer::codec::Wire;
use ulb_core::peer::{BalancerHash, Copied, CopySource, Protocol};
use ulb_core::replication::{Digest, Entry, Response, removal_batches};

use crate::world::{Simulation, index};

/// The odds, in percent, and the longest delay.
#[derive(Clone, Copy)]
pub struct LinkQuality {
    pub lost: u64,
    pub repeated: u64,
    pub delay: Duration,
}

impl LinkQuality {
    pub const GOOD: Self = Self { lost: 2, repeated: 5, delay: Duration::from_millis(120) };
    /// Live nodes often seem dead.
    pub const BAD: Self = Self { lost: 40, repeated: 20, delay: Duration::from_millis(1500) };
}

pub struct Queue<T>(VecDeque<(Instant, T)>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Clone> Queue<T> {
    fn push(&mut self, message: T, world: &Simulation) {
        for _ in 0..=usize::from(world.happens(world.quality.repeated)) {
            let delay = Duration::from_millis(world.roll(world.quality.delay.as_millis() as u64));
            self.0.push_back((world.now + delay, message.clone()));
        }
    }

    fn pop(&mut self, now: Instant) -> Option<T> {
        self.0.pop_front_if(|(due, _)| *due <= now).map(|(_, message)| message)
    }
}

#[derive(Default)]
pub struct Heartbeats {
    last: Option<(Instant, Option<Arc<PeerStatus>>)>,
    /// `None` means that the peer's port is closed.
    queue: Queue<Option<Arc<PeerStatus>>>,
}

pub struct Stream {
    source: CopySource,
    /// Tells the sending agent from its successors.
    sender: Instant,
    queue: Queue<Vec<u8>>,
}

impl Simulation {
    pub fn deliver_heartbeats(&mut self, to: usize) {
        let Some(mut agent) = self.nodes[to].agent.take() else { return };
        let watched = &agent.election.result().watched;
        if !agent.heartbeats.keys().eq(watched.keys()) {
            agent.heartbeats.retain(|peer, _| watched.contains_key(peer));
            watched.keys().for_each(|peer| _ = agent.heartbeats.entry(peer.clone()).or_default());
        }
        let rates: Vec<_> = watched.values().copied().collect();
        for ((peer, link), rate) in agent.heartbeats.iter_mut().zip(rates) {
            let from = index(peer);
            let status = self.nodes[from].agent.as_ref().map(|it| &it.election.result().status);
            let is_due = link.last.as_ref().is_none_or(|(at, last)| {
                self.now - *at >= rate.interval() || last.as_ref().map(Arc::as_ptr) != status.map(Arc::as_ptr)
            });
            if is_due && self.reaches(from, to) {
                link.last = Some((self.now, status.cloned()));
                if !self.happens(self.quality.lost) {
                    link.queue.push(status.cloned(), self);
                }
            }
            while let Some(message) = link.queue.pop(self.now) {
                match message {
                    Some(status) => agent.election.hear(peer, &status, self.now),
                    None => agent.election.note_closed_port(peer, self.now),
                }
            }
        }
        self.nodes[to].agent = Some(agent);
    }

    pub fn deliver_associations(&mut self, to: usize) {
        let Some(agent) = &self.nodes[to].agent else { return };
        let sources = agent.election.result().sources.clone();
        self.streams.retain(|(_, follower), _| *follower != to || !sources.is_empty());
        for (peer, source) in sources {
            let from = index(&peer);
            let sender = self.nodes[from].agent.as_ref().filter(|it| it.election.result().informed);
            let sender = sender.filter(|_| self.reaches(from, to)).map(|it| it.started);
            let stream = self.streams.remove(&(from, to));
            let stream = stream.filter(|it| Some(it.sender) == sender && it.source == source);
            if stream.is_none() {
                self.report_copied(to, &peer, source.epoch, BTreeSet::new());
            }
            let Some(sender) = sender else { continue };
            let mut stream = stream.unwrap_or_else(|| {
                let mut stream = Stream { source, sender, queue: Queue::default() };
                self.catch_up(from, to, &mut stream);
                stream
            });
            while !self.copies_are_held_up
                && let Some(message) = stream.queue.pop(self.now)
            {
                match Response::decode(&message).unwrap() {
                    Response::Entries(_, entries) => self.receive(to, &entries, self.protocol(from, to)),
                    Response::Overrun => {
                        if self.agent(to).election.result().catching_up.is_empty() {
                            self.report_copied(to, &peer, stream.source.epoch, BTreeSet::new());
                        }
                        self.catch_up(from, to, &mut stream);
                    }
                    _ => self.report_copied(to, &peer, stream.source.epoch, stream.source.balancers.clone()),
                }
            }
            self.streams.insert((from, to), stream);
        }
    }

    fn protocol(&self, one: usize, other: usize) -> Protocol {
        if self.speaks_version_1.is_some_and(|node| node == one || node == other) {
            Protocol::V1
        } else {
            Protocol::V2
        }
    }

    fn report_copied(&mut self, node: usize, peer: &str, epoch: u64, balancers: BTreeSet<BalancerHash>) {
        self.agent(node).election.note_copied(Copied { peer: peer.to_owned(), epoch, balancers });
    }

    /// The batches with which a catch-up begins.
    pub fn removals_for_catch_up(&self, from: usize) -> Vec<Vec<Entry>> {
        let (sender, kernel) = (self.nodes[from].agent.as_ref().unwrap(), &self.nodes[from].kernel);
        let removals = Vec::from_iter(sender.replicator.removals());
        let batches = removal_batches(&removals);
        batches
            .map(|batch| sender.replicator.with_successors(batch, kernel, &sender.groups).unwrap())
            .collect()
    }

    fn catch_up(&self, from: usize, to: usize, stream: &mut Stream) {
        let [(sender, offered), (follower, held)] =
            [from, to].map(|it| (self.nodes[it].agent.as_ref().unwrap(), &self.nodes[it].kernel));
        let live = |kernel: &crate::kernel::SimulatedKernel| -> Vec<_> {
            kernel.backends().into_keys().filter_map(|client| kernel.get(client)).collect()
        };
        let (offered, held) = (live(offered), live(held));
        let mut theirs = Digest::new(held.len() as u64, self.roll(u64::MAX));
        let mut ours = theirs.blank();
        let protocol = self.protocol(from, to);
        held.iter().for_each(|it| theirs.add(it, &follower.groups, protocol));
        offered.iter().for_each(|it| ours.add(it, &sender.groups, protocol));
        let missing =
            offered.into_iter().filter(|it| theirs.may_lack(it, &ours) || sender.replicator.is_renewed(it));
        let removals = self.removals_for_catch_up(from).into_iter().flatten();
        let entries = removals.chain(missing.map(|it| sender.replicator.entry(it, &sender.groups)));
        let entries: Vec<_> = entries.map(|it| it.sent_in(protocol, &sender.groups)).collect();
        self.caught_up_entries.set(self.caught_up_entries.get() + entries.len());
        for response in [Response::Entries(0, entries), Response::CaughtUp] {
            stream.queue.push(encode(&response), self);
        }
    }

    pub fn broadcast(&mut self, from: usize, entries: Vec<Entry>) {
        if entries.is_empty() {
            return;
        }
        let mut streams = std::mem::take(&mut self.streams);
        let groups = &self.nodes[from].agent.as_ref().unwrap().groups;
        for ((_, to), stream) in streams.range_mut((from, 0)..(from + 1, 0)) {
            let entries = entries.iter().map(|it| it.sent_in(self.protocol(from, *to), groups)).collect();
            let is_lost = self.happens(self.quality.lost);
            stream
                .queue
                .push(encode(&if is_lost { Response::Overrun } else { Response::Entries(0, entries) }), self);
        }
        self.streams = streams;
    }
}

fn encode(message: &impl Wire) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.put(&mut bytes);
    bytes
}
