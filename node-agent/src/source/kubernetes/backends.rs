//! Which endpoints are a balancer's backends. It follows them for each balancer, and not for each
//! Service, so that they outlast an edit of either.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use ulb_core::desired::Backend;
use ulb_core::presence::{Presence, Reach};
use ulb_crds::config::{ClusterConfig, PortConfig};
use ulb_crds::endpoints::{EndpointHealth, EndpointId};

use super::listings::Listings;
use super::member::{Listing, Member, Sighting, UNLISTED_GRACE};
use super::target_ports::TargetPorts;

/// All that is known of a balancer's endpoints at one moment.
pub struct Evidence<'a> {
    pub listings: &'a Listings<'a>,
    /// The endpoints that `listings` is limited to, from [`Backends::due`]. `None` is all.
    pub only: Option<&'a BTreeSet<EndpointId>>,
    pub ports: &'a [PortConfig],
    /// Where an endpoint that is no pod may lie. `None` is anywhere.
    pub outside_ranges: Option<&'a [IpNet]>,
    pub cluster: &'a ClusterConfig,
    pub presence: &'a Presence,
    /// How long a backend that fails keeps its clients.
    pub grace: Duration,
    pub now: Instant,
}

#[derive(Default)]
pub struct Backends {
    members: BTreeMap<EndpointId, Member>,
    /// The endpoints that are listed or members, but not [steady](Member::is_steady) members.
    unsteady: BTreeSet<EndpointId>,
    history: History,
    deadline: Option<Instant>,
}

/// Whether the maps may have backends from before this agent started, which it has never seen listed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum History {
    #[default]
    NoUpdate,
    NoneListed,
    /// The first backends are listed, and the others have until then to follow.
    Returning(Instant),
    Known,
}

impl Backends {
    /// The endpoints that an update must look at, if nothing has changed but the time and these endpoints' listings.
    pub fn due(&self, changed: &BTreeSet<EndpointId>) -> BTreeSet<EndpointId> {
        &self.unsteady | changed
    }

    pub fn update(&mut self, evidence: &Evidence) -> Vec<Arc<Backend>> {
        let Evidence { presence, grace, now, .. } = *evidence;
        let mut before = match evidence.only {
            Some(only) => only.iter().filter_map(|identity| self.members.remove_entry(identity)).collect(),
            None => std::mem::take(&mut self.members),
        };
        self.unsteady.clear();
        self.add_listed(&mut before, evidence);
        // A Service of weight 0 can't take the clients of a backend that is lost.
        let weighted = evidence.listings.weighted();
        let takes_clients = |member: &&Member| member.is_serving() && member.services.intersects(weighted);
        let replaceable = families(self.members.values().filter(takes_clients));
        let in_use = self.addresses_among(before.values().map(|member| member.endpoint.address));
        for (identity, member) in before {
            let address = member.endpoint.address;
            if member.endpoint.is_granted(evidence.outside_ranges)
                && !in_use.contains(&address)
                && let Some(member) =
                    member.unlisted(presence, replaceable[usize::from(address.is_ipv6())], now)
            {
                self.unsteady.insert(identity.clone());
                self.members.insert(identity, member);
            }
        }
        self.history = self.history.next(replaceable.contains(&true), now);

        let returning = if let History::Returning(end) = self.history { Some(end) } else { None };
        let waiting = self.members.values().filter(|member| member.is_waiting());
        let deadlines = waiting.flat_map(|member| member.deadlines(grace));
        self.deadline = deadlines.chain(returning).filter(|end| now < *end).min();

        let is_in_reach =
            |member: &&Member| takes_clients(member) && member.sighting.reach == Reach::Reachable;
        let in_reach = families(self.members.values().filter(is_in_reach));
        let backend = |member: &mut Member| {
            let state = member.state(in_reach[usize::from(member.endpoint.address.is_ipv6())], grace, now)?;
            Some(member.backend(state, evidence.ports))
        };
        let mut backends = Vec::with_capacity(self.members.len());
        backends.extend(self.members.values_mut().filter_map(backend));
        backends
    }

    /// Those of the addresses that a member has.
    fn addresses_among(&self, addresses: impl Iterator<Item = IpAddr>) -> BTreeSet<IpAddr> {
        let wanted: BTreeSet<_> = addresses.collect();
        let members = self.members.values().take_while(|_| !wanted.is_empty());
        members.map(|member| member.endpoint.address).filter(|address| wanted.contains(address)).collect()
    }

    /// Leaves in `known` the members that are no longer listed, or are listed in a way that ulb can't use.
    fn add_listed(&mut self, known: &mut BTreeMap<EndpointId, Member>, evidence: &Evidence) {
        let Evidence { listings, cluster, now, .. } = *evidence;
        let listed = listings.merged();
        let (failing, serving): (Vec<_>, Vec<_>) =
            listed.values().partition(|endpoint| endpoint.health == EndpointHealth::NotServing);
        // So far there are only steady members, and those all serve.
        let mut served = self.addresses_among(failing.iter().map(|endpoint| endpoint.address));
        served.extend(serving.iter().map(|endpoint| endpoint.address));
        for (&identity, endpoint) in &listed {
            let sighting = Sighting::of(endpoint, true, evidence.presence);
            let is_failing = endpoint.health == EndpointHealth::NotServing && !sighting.is_vouched_for();
            if is_failing && served.contains(&endpoint.address) {
                known.remove(identity);
                self.unsteady.insert(identity.clone());
                continue;
            }
            let before = known.get(identity);
            let ports =
                before.map_or(&TargetPorts::default(), |it| &it.ports).follow(listings.of(identity), now);
            let node = endpoint.pod.as_ref().map(|pod| &pod.node);
            let is_reachable = node.is_none_or(|node| cluster.has_agent(node));
            if ports.is_empty() || !is_reachable || !endpoint.is_granted(evidence.outside_ranges) {
                self.unsteady.insert(identity.clone());
                continue;
            }
            // After a restart, any endpoint may have served before, and may have clients to keep.
            let may_have_clients = before.is_some() || self.history == History::NoUpdate;
            let grace = if may_have_clients { evidence.grace } else { Duration::ZERO };
            let is_node_unready = node.is_some_and(|node| cluster.leaving.contains(node));
            let services = listings.services_of(identity);
            let listing = Listing { endpoint, ports, services, sighting, is_node_unready, grace };
            let member = Member::listed(listing, before, now);
            known.remove(identity);
            self.unsteady.extend((!member.is_steady()).then(|| identity.clone()));
            self.members.insert(identity.clone(), member);
        }
    }

    /// Whether news of these nodes calls for an update. Most is about other balancers' pods.
    pub fn is_affected(&self, nodes: &BTreeSet<String>, presence: &Presence) -> bool {
        self.members.values().any(|member| {
            member.endpoint.pod.as_ref().is_some_and(|pod| nodes.contains(&pod.node))
                && member.sighting != Sighting::of(&member.endpoint, member.is_listed(), presence)
        })
    }

    /// See [`ulb_core::desired::Balancer::awaits_backends`].
    pub fn awaits_unknown(&self) -> bool {
        self.history != History::Known
    }

    /// When the next wait ends, which calls for an update.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

impl History {
    fn next(self, has_backend: bool, now: Instant) -> Self {
        match self {
            Self::Known => Self::Known,
            _ if !has_backend => Self::NoneListed,
            Self::NoneListed => Self::Returning(now + UNLISTED_GRACE),
            Self::Returning(end) if now < end => self,
            Self::NoUpdate | Self::Returning(_) => Self::Known,
        }
    }
}

/// Whether any of the members is IPv4, and whether any is IPv6.
fn families<'a>(members: impl Iterator<Item = &'a Member>) -> [bool; 2] {
    let mut found = [false; 2];
    members.for_each(|member| found[usize::from(member.endpoint.address.is_ipv6())] = true);
    found
}
