//! The balancer that a request is about, and the names behind its ids.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ulb_core::desired::{Backend, Balancer, Desired};
use ulb_core::plan::Placed;
use ulb_layout::{BackendId, GroupId};
use ulb_verbs::Filter;
use ulb_verbs::wire::Request;

use super::agent::Agent;

/// A balancer that is in the maps.
pub struct Subject {
    pub placed: Arc<Placed>,
    /// Each id's place in the balancer's `backends`.
    backends: BTreeMap<BackendId, usize>,
}

impl Subject {
    pub fn new(placed: Arc<Placed>) -> Self {
        let backends = placed.groups.iter().flat_map(|group| &group.backends);
        Self { backends: backends.map(|backend| (backend.id, backend.index)).collect(), placed }
    }

    pub fn find(agent: &Agent, request: &Request) -> Result<Self> {
        let balancer = named(agent, &agent.desired(), request)?;
        Self::of(agent, &balancer.uid)
            .with_context(|| format!("{} is not programmed here: `status` says why", full_name(&balancer)))
    }

    pub fn of(agent: &Agent, uid: &str) -> Option<Self> {
        let placed = agent.inspector.snapshot.borrow().placed.get(uid).cloned();
        placed.map(Self::new)
    }

    pub fn groups(&self) -> Vec<GroupId> {
        self.placed.groups.iter().map(|group| group.id).collect()
    }

    pub fn backend(&self, id: BackendId) -> Option<&Backend> {
        self.backends.get(&id).map(|index| &self.placed.balancer.backends[*index])
    }

    /// A backend that the filter names must exist, so that a typing error is not taken for silence.
    pub fn chosen_backends(&self, filter: &Filter) -> Result<BTreeSet<BackendId>> {
        let is_chosen = |id: &BackendId| {
            self.backend(*id).is_some_and(|backend| filter.admits_backend(&backend.name, backend.address))
        };
        let chosen: BTreeSet<_> = self.backends.keys().copied().filter(is_chosen).collect();
        if let Some(wanted) = &filter.backend {
            let name = full_name(&self.placed.balancer);
            ensure!(!chosen.is_empty(), "{name} has no backend {wanted:?}: `status` lists those it has");
        }
        Ok(chosen)
    }
}

pub fn full_name(balancer: &Balancer) -> String {
    format!("{}/{}", balancer.namespace, balancer.name)
}

/// The balancer as it is wanted, which may not be as it is programmed.
pub fn named(agent: &Agent, desired: &Desired, request: &Request) -> Result<Arc<Balancer>> {
    ensure!(agent.programmed().is_some(), "the agent is still waiting for its config: see its log");
    let snapshot = agent.inspector.snapshot.borrow().clone();
    let unconfigured =
        desired.unconfigured.iter().filter_map(|uid| Some(&snapshot.placed.get(uid)?.balancer));
    let all: Vec<_> = desired.balancers.values().chain(unconfigured).collect();
    let (namespace, name) = (request.namespace.as_deref(), request.verb.balancer());
    // `service/dns` could also be the balancer `dns` in a namespace `service`.
    let is_a_name =
        all.iter().any(|it| Some(&*it.name) == name && namespace.is_none_or(|ns| ns == it.namespace));
    let fits = |balancer: &&Arc<Balancer>| {
        namespace.is_none_or(|namespace| namespace == balancer.namespace)
            && name.is_none_or(|name| name == balancer.name || !is_a_name && name == full_name(balancer))
    };
    let names = |balancers: &[&Arc<Balancer>]| {
        balancers.iter().map(|balancer| full_name(balancer)).collect::<Vec<_>>().join(", ")
    };
    match all.iter().copied().filter(fits).collect::<Vec<_>>().as_slice() {
        [only] => Ok(Arc::clone(only)),
        [] if desired.has_pods() => {
            bail!("this node has not been given the balancer: its condition Accepted may say why")
        }
        [] => bail!("there is no such balancer; this host has: {}", names(&all)),
        several => bail!("name one of the balancers: {}", names(several)),
    }
}
