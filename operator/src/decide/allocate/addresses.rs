//! Turns an intent's address source into addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ulb_crds::FaultReason;
use ulb_crds::config::BalancerConfig;

use super::holdings::InUse;
use super::ledger::Assignments;
use super::pools::Pools;
use super::sources::Sources;
use crate::decide::fault::Fault;
use crate::decide::inputs::Inputs;
use crate::decide::intent::{AddressSource, BalancerSpec, Intent, Placement};
use crate::decide::plan::PreviousConfigs;
use crate::settings::Settings;
use crate::world::{BalancerId, Key, Kind};

/// The addresses that one balancer answers on.
#[derive(Clone, Default)]
pub struct Addresses {
    pub all: Vec<IpAddr>,
    /// The addresses that are a node's own, each with the name of that node.
    pub node_owned: BTreeMap<IpAddr, String>,
    /// The namespace whose addresses they are.
    pub namespace: String,
    /// The addresses that a pool grants to that namespace.
    pub pooled: Vec<IpAddr>,
    /// The Service whose status the addresses came from.
    pub service: Option<String>,
    /// The UID of that Service's own balancer.
    pub takes_over: Option<String>,
    /// The spec's placement, completed by that of the addresses' pool or holder.
    pub placement: Placement,
    /// Why there are no addresses, or too few.
    pub fault: Option<Fault>,
}

impl Addresses {
    /// The addresses that are no node's own.
    pub fn floating(&self) -> impl Iterator<Item = IpAddr> {
        self.all.iter().copied().filter(|address| !self.node_owned.contains_key(address))
    }
}

pub struct AddressAllocator<'a> {
    intents: BTreeMap<&'a BalancerId, &'a Intent>,
    previous: &'a PreviousConfigs<'a>,
    pools: &'a Pools<'a>,
    in_use: &'a InUse,
    assignments: &'a Assignments,
    settings: &'a Settings,
    sources: Sources<'a>,
}

impl<'a> AddressAllocator<'a> {
    pub fn new(
        intents: &'a [Intent],
        previous: &'a PreviousConfigs<'a>,
        pools: &'a Pools<'a>,
        in_use: &'a InUse,
        assignments: &'a Assignments,
        Inputs { world, settings, agents, .. }: Inputs<'a>,
    ) -> Self {
        let intents = intents.iter().map(|intent| (&intent.id, intent)).collect();
        Self { intents, previous, pools, in_use, assignments, settings, sources: Sources::new(world, agents) }
    }

    pub fn allocate<'i>(&self, intent: &'i Intent) -> Result<(&'i BalancerSpec, Addresses), Fault> {
        let (spec, namespace) = (intent.spec.as_ref().map_err(Fault::clone)?, intent.id.namespace());
        let or_none = |found: Result<_, _>| match found {
            Ok(all) => self.describe(namespace, all),
            Err(fault) => Addresses { fault: Some(fault), ..self.describe(namespace, Vec::new()) },
        };
        let mut addresses = match &spec.addresses {
            AddressSource::Listed(listed) => self.listed(intent, listed)?,
            AddressSource::IngressNodes(kind) => {
                or_none(self.sources.of_nodes(spec.placement.node_selector.as_ref(), *kind))
            }
            AddressSource::ServiceStatus(name) => {
                self.of_service(name, or_none(self.sources.of_service(namespace, name)))
            }
            AddressSource::Pool(_) => self.of_pool(intent)?,
            // They are known once their owner is admitted.
            AddressSource::SharedWith { .. } => Addresses::default(),
        };
        addresses.placement = spec.placement.clone().or(addresses.placement);
        Ok((spec, addresses))
    }

    /// The addresses that an earlier config may keep. Returns `None` if none is left.
    pub fn retain(&self, intent: &Intent, config: &BalancerConfig) -> Option<Addresses> {
        let mut kept = self.describe(intent.id.namespace(), self.sources.still_given(config));
        // A holder that moves has let go of these, but runs on them until the ledger has the new ones.
        kept.pooled.extend(intent.recorded.addresses.iter().filter(|_| intent.recorded.is_assigned));
        let as_before = Placement { announce: Some(config.announcement()), ..Placement::default() };
        let kept = match &config.address_service {
            Some(name) => Addresses { takes_over: config.takes_over.clone(), ..self.of_service(name, kept) },
            None => Addresses { placement: self.holder_placement(intent).or(as_before), ..kept },
        };
        (!kept.all.is_empty()).then_some(kept)
    }

    /// Age settles other conflicts. But a pool is open to many, so an old balancer's edit must not take a pool's
    /// address from another namespace.
    fn listed(&self, intent: &Intent, listed: &[IpAddr]) -> Result<Addresses, Fault> {
        let namespace = intent.id.namespace();
        let running = self.previous.get(&*intent.uid).map_or(&[][..], |config| &config.addresses);
        let grant = self.settings.grant(namespace, intent.is_tenant);
        for &address in listed.iter().filter(|address| !running.contains(address)) {
            let holder = self.assignments.namespace_holding(address).filter(|it| *it != namespace);
            let needs_pool = grant.is_some_and(|grant| !grant.has_address(address));
            let user = self.in_use.served_outside(address, namespace).filter(|_| needs_pool);
            if let Some(other) = holder.or(user.map(BalancerId::namespace)) {
                let message =
                    format!("{address} is a pool's, and namespace {other} has it. Use another address.");
                return Err(Fault::new(FaultReason::Conflict, message));
            }
        }
        Ok(self.describe(namespace, listed.to_vec()))
    }

    fn of_pool(&self, intent: &Intent) -> Result<Addresses, Fault> {
        let outcome = self.assignments.of(&intent.uid);
        if let Some(refusal) = &outcome.refusal {
            return Err(refusal.clone());
        }
        let Some(held) = &outcome.held else {
            let message =
                "The backends' Service does not exist, so their address families are unknown. Create it.";
            return Err(Fault::new(FaultReason::ServiceNotFound, message));
        };
        let needs_all = intent.pool_request().is_some_and(|request| request.needs_all_families);
        Ok(Addresses {
            placement: self.holder_placement(intent),
            fault: held.shortage.clone().filter(|_| needs_all),
            ..self.describe(intent.id.namespace(), held.addresses.clone())
        })
    }

    /// A balancer on the addresses of a Service that ulb serves is announced with that Service.
    fn of_service(&self, name: &str, addresses: Addresses) -> Addresses {
        let served = self.intents.get(&BalancerId::new(Kind::Service, Key::new(&addresses.namespace, name)));
        let served = served
            .filter(|it| self.assignments.of(&it.uid).held.is_some() || self.previous.contains_key(&*it.uid));
        Addresses {
            service: Some(name.into()),
            takes_over: served.map(|service| service.uid.clone()),
            placement: served.map(|service| self.holder_placement(service)).unwrap_or_default(),
            ..addresses
        }
    }

    /// All that does not depend on the holder's spec being accepted.
    fn holder_placement(&self, holder: &Intent) -> Placement {
        let of_pool =
            self.assignments.pool_of(&holder.uid).map_or_else(Placement::default, |pool| Placement {
                announce: Some(pool.announce_or_default()),
                node_selector: pool.ingress_node_selector.clone(),
                local_to: None,
            });
        holder.standing_placement.clone().unwrap_or_default().or(of_pool)
    }

    fn describe(&self, namespace: &str, all: Vec<IpAddr>) -> Addresses {
        let is_pooled = |&address: &IpAddr| {
            self.assignments.namespace_holding(address) == Some(namespace)
                || self.pools.offering(address, namespace).is_some()
        };
        Addresses {
            node_owned: self.sources.owners(&all),
            namespace: namespace.into(),
            pooled: all.iter().copied().filter(is_pooled).collect(),
            all,
            ..Addresses::default()
        }
    }
}
