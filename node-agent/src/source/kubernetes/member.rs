//! One endpoint of a balancer over time, and its fate: the table in docs/backends.md.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::desired::{Backend, BackendState, Place, ServiceSet};
use ulb_core::presence::{PodHash, PodState, Presence, Reach};
use ulb_crds::config::PortConfig;
use ulb_crds::endpoints::{Endpoint, EndpointHealth};

use super::target_ports::TargetPorts;

/// An endpoint that moves between two slices may be in neither for a moment.
pub const UNLISTED_GRACE: Duration = Duration::from_secs(1);
/// How long a node's agent may contradict the slices once the node is Ready. A kubelet that returns needs
/// far less to correct them, so after that it is the agent that is out of touch.
pub const VOUCHING_LIMIT: Duration = Duration::from_secs(90);

/// What a pod's node has to say about it. An outside server has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sighting {
    pub reach: Reach,
    word: NodeWord,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum NodeWord {
    /// Nothing that the slices don't say.
    #[default]
    None,
    /// The pod serves, although the slices deny it.
    Serving,
    Gone,
}

impl Sighting {
    pub fn of(endpoint: &Endpoint, is_listed: bool, presence: &Presence) -> Self {
        let found = endpoint.pod.as_ref().and_then(|pod| Some((pod, presence.get(&pod.node)?)));
        let Some((pod, node)) = found else { return Self::default() };
        let pods = node.pods.as_ref().filter(|_| endpoint.follows_its_pod);
        let word = match pods.map(|pods| pods.get(&PodHash::of(&pod.uid, endpoint.address))) {
            Some(Some(PodState::Gone)) => NodeWord::Gone,
            Some(Some(PodState::Serving)) if endpoint.health == EndpointHealth::NotServing => {
                NodeWord::Serving
            }
            // A listed pod may just be too new for its node's agent.
            Some(None) if !is_listed => NodeWord::Gone,
            _ => NodeWord::None,
        };
        Self { reach: node.reach, word }
    }

    pub fn is_vouched_for(self) -> bool {
        self.word == NodeWord::Serving
    }

    fn is_gone(self) -> bool {
        self.word == NodeWord::Gone
    }
}

pub struct Member {
    pub endpoint: Endpoint,
    pub ports: TargetPorts,
    /// The Services that list it now.
    pub services: ServiceSet,
    pub sighting: Sighting,
    /// The slices' word, unless the pod's node knows better.
    health: EndpointHealth,
    /// `None` if none runs, as for most members.
    timers: Option<Box<Timers>>,
    /// What [`Self::backend`] last returned, and whether the fields above have been the same since.
    backend: Option<Arc<Backend>>,
    is_backend_current: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Timers {
    /// When its clients leave, or left, if it is not serving.
    grace_ends: Option<Instant>,
    /// When its node's word stops counting against the slices'.
    vouching_ends: Option<Instant>,
    /// When it stops getting its clients' packets, if it is not listed. Its address may then be another's.
    forwarding_ends: Option<Instant>,
    /// When its clients leave, if it is not listed and they have somewhere to go.
    memory_ends: Option<Instant>,
}

/// A listed endpoint, and what else bears on it.
pub struct Listing<'a> {
    pub endpoint: &'a Endpoint,
    pub ports: TargetPorts,
    pub services: ServiceSet,
    pub sighting: Sighting,
    /// Whether the control plane may be out of touch with the pod's node.
    pub is_node_unready: bool,
    /// How long it keeps its clients if it has just stopped serving.
    pub grace: Duration,
}

impl Member {
    pub fn listed(listing: Listing, before: Option<&Self>, now: Instant) -> Self {
        let Listing { endpoint, ports, services, sighting, is_node_unready, grace } = listing;
        let backend = before.and_then(|before| before.backend.clone());
        let before = before.map(Self::timers).unwrap_or_default();
        let vouching_ends = (sighting.is_vouched_for() && !is_node_unready)
            .then(|| before.vouching_ends.unwrap_or(now + VOUCHING_LIMIT));
        let health = match sighting.word {
            NodeWord::Serving if vouching_ends.is_none_or(|end| now < end) => endpoint.health_if_serving(),
            NodeWord::Gone => EndpointHealth::NotServing,
            _ => endpoint.health,
        };
        let grace_ends =
            (health == EndpointHealth::NotServing).then(|| before.grace_ends.unwrap_or(now + grace));
        let timers = Timers { grace_ends, vouching_ends, ..Timers::default() };
        let timers = (timers != Timers::default()).then(|| Box::new(timers));
        Self {
            endpoint: endpoint.clone(),
            ports,
            services,
            sighting,
            health,
            timers,
            backend,
            is_backend_current: false,
        }
    }

    fn timers(&self) -> Timers {
        self.timers.as_deref().copied().unwrap_or_default()
    }

    /// `None` once its clients are to get a new pick. `is_replaceable` says if another backend could serve them.
    pub fn unlisted(mut self, presence: &Presence, is_replaceable: bool, now: Instant) -> Option<Self> {
        self.sighting = Sighting::of(&self.endpoint, false, presence);
        (self.services, self.is_backend_current) = (ServiceSet::EMPTY, false);
        let timers = self.timers.get_or_insert_default();
        timers.forwarding_ends.get_or_insert(now + UNLISTED_GRACE);
        let is_leaving = is_replaceable || self.endpoint.terminating;
        timers.memory_ends = is_leaving.then(|| timers.memory_ends.unwrap_or(now + UNLISTED_GRACE));
        let has_ended = self.endpoint.terminating && self.health == EndpointHealth::NotServing;
        let is_over = timers.grace_ends.into_iter().chain(timers.memory_ends).any(|end| end <= now);
        (!has_ended && !is_over && !self.sighting.is_gone()).then_some(self)
    }

    pub fn is_listed(&self) -> bool {
        self.timers.as_ref().is_none_or(|timers| timers.forwarding_ends.is_none())
    }

    pub fn is_serving(&self) -> bool {
        self.is_listed() && self.health != EndpointHealth::NotServing
    }

    /// Whether neither time nor another endpoint can change it, but only its own listing or its node's word.
    pub fn is_steady(&self) -> bool {
        self.is_serving() && self.sighting.word == NodeWord::None && !self.ports.is_outdated()
    }

    /// `None` if it keeps no clients. A node's silence counts only if `has_alternative`: with no backend in
    /// reach, the silence may be a firewall's, and there is nothing to gain.
    pub fn state(&self, has_alternative: bool, grace: Duration, now: Instant) -> Option<BackendState> {
        let reach = if has_alternative { self.sighting.reach } else { Reach::Reachable };
        let has_passed = |end: Option<Instant>| end.is_some_and(|end| end <= now);
        let timers = self.timers();
        match (self.health, reach) {
            _ if self.sighting.is_gone() || has_passed(timers.grace_ends) => None,
            (_, Reach::Lost(since)) if since + grace <= now => None,
            _ if has_passed(timers.forwarding_ends) => Some(BackendState::Absent),
            (EndpointHealth::Ready, Reach::Reachable) if self.is_listed() => Some(BackendState::Ready),
            (EndpointHealth::Draining, Reach::Reachable) if self.is_listed() => Some(BackendState::Draining),
            _ => Some(BackendState::Lingering),
        }
    }

    /// Whether [`Self::deadlines`] may have any.
    pub fn is_waiting(&self) -> bool {
        self.timers.is_some() || self.ports.is_outdated() || matches!(self.sighting.reach, Reach::Lost(_))
    }

    /// The times at which its state may change by itself. Some may be past.
    pub fn deadlines(&self, grace: Duration) -> impl Iterator<Item = Instant> {
        let lost = if let Reach::Lost(since) = self.sighting.reach { Some(since + grace) } else { None };
        let Timers { grace_ends, vouching_ends, forwarding_ends, memory_ends } = self.timers();
        [grace_ends, vouching_ends, forwarding_ends, memory_ends, lost, self.ports.deadline()]
            .into_iter()
            .flatten()
    }

    /// Returns the same `Arc` while the backend is the same. After a change of `ports`, the member must be made anew.
    pub fn backend(&mut self, state: BackendState, ports: &[PortConfig]) -> Arc<Backend> {
        if let Some(last) = self.backend.as_ref().filter(|it| self.is_backend_current && it.state == state) {
            return Arc::clone(last);
        }
        let new = self.new_backend(state, ports);
        let backend = self.backend.take().filter(|last| **last == new).unwrap_or_else(|| Arc::new(new));
        self.is_backend_current = true;
        Arc::clone(self.backend.insert(backend))
    }

    fn new_backend(&self, state: BackendState, ports: &[PortConfig]) -> Backend {
        let address = self.endpoint.address;
        let (identity, name, place) = match self.endpoint.pod.as_deref() {
            Some(pod) => (pod.uid.clone(), pod.name.clone(), Place::Node(pod.node.clone())),
            None => (address.to_string(), address.to_string(), Place::Outside),
        };
        let ports = ports.iter().map(|port| self.ports.get(port.port)).collect();
        Backend {
            identity,
            name,
            address,
            place,
            state,
            ports,
            weight: 1,
            services: self.services,
            server_id: None,
            holder: None,
        }
    }
}
