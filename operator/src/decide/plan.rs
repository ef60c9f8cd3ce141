//! Which balancers run, and with what config.

use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;
use ulb_crds::Identity;
use ulb_crds::config::{self, BackendsConfig, BalancerConfig, ClusterConfig};
use ulb_crds::endpoints::ServiceRef;

use super::claims::Claims;
use super::fleet::Fleet;
use super::guards::Guards;
use super::resolve::{Resolved, Resolver};
use super::{Fault, some_of, vni};
use crate::settings::Settings;
use crate::world::{Key, Stale, World};

pub struct Plan {
    pub outcomes: BTreeMap<Key, Outcome>,
    pub cluster: ClusterConfig,
    by_vni: HashMap<u32, Key>,
    by_service: HashMap<ServiceRef, Vec<Key>>,
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub vni: u32,
    /// Why the current spec does not run.
    pub refusal: Option<Fault>,
    /// Beside a refusal, this is the last accepted spec.
    pub running: Option<Resolved>,
}

impl Plan {
    /// With no `last` plan, the agents' ConfigMaps tell what runs.
    pub fn new(world: &World, settings: &Settings, fleet: &Fleet, last: Option<&Self>) -> Self {
        let last: HashMap<&str, &BalancerConfig> = match last {
            Some(plan) => plan.configs().map(|config| (config.uid.as_str(), config)).collect(),
            None => {
                let stored = world.config_files.values().filter_map(|file| file.balancer.as_ref());
                stored.map(|config| (config.uid.as_str(), config)).collect()
            }
        };
        let mut balancers: Vec<_> =
            world.balancers.iter().map(|(key, b)| (key, b, last.get(&*b.uid))).collect();
        // Ages are whole seconds. Within one, a spec that already runs comes before a new or edited one.
        balancers
            .sort_by_key(|(_, b, last)| (b.created, last.is_none_or(|last| last.generation != b.generation)));
        let had: Vec<_> = balancers
            .iter()
            .map(|(_, b, last)| (&*b.uid, last.map(|last| last.vni).or(b.status.vni)))
            .collect();

        let (resolver, guards) = (Resolver::new(world, settings, fleet), Guards::new(world, settings));
        let mut claims = Claims::default();
        let mut outcomes = BTreeMap::new();
        for (&(key, balancer, last), vni) in balancers.iter().zip(vni::assign(&had)) {
            let mut admit = |resolved: Resolved| {
                guards.check(&resolved.config)?;
                claims.take(key, &resolved.config)?;
                Ok(resolved)
            };
            let Key { namespace, name } = key;
            let identity =
                Identity { uid: &balancer.uid, namespace, name, generation: balancer.generation, vni };
            let admitted = match &balancer.spec {
                Ok(spec) => admit(resolver.resolve(identity, spec)),
                Err(problems) => Err(Fault::new("Invalid", format!("{}.", some_of(problems, "; ")))),
            };
            let (refusal, running) = match admitted {
                Ok(resolved) => (None, Some(resolved)),
                Err(fault) => {
                    (Some(fault), last.and_then(|last| admit(resolver.carry_over(last, vni)?).ok()))
                }
            };
            outcomes.insert(key.clone(), Outcome { vni, refusal, running });
        }
        Self::indexed(cluster(world, settings, fleet), outcomes)
    }

    fn indexed(mut cluster: ClusterConfig, outcomes: BTreeMap<Key, Outcome>) -> Self {
        let (mut by_vni, mut by_service) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (key, outcome) in &outcomes {
            let Some(Resolved { config, .. }) = &outcome.running else { continue };
            cluster.balancers.insert(config.uid.clone());
            by_vni.insert(config.vni, key.clone());
            if let BackendsConfig::Service { name, .. } = &config.backends {
                let service = ServiceRef { namespace: key.namespace.clone(), name: name.clone() };
                by_service.entry(service).or_default().push(key.clone());
            }
        }
        Self { outcomes, cluster, by_vni, by_service }
    }

    pub fn configs(&self) -> impl Iterator<Item = &BalancerConfig> {
        self.outcomes.values().filter_map(|outcome| Some(&outcome.running.as_ref()?.config))
    }

    /// The balancers whose outcome is not what it was.
    pub fn changed_since<'a>(&'a self, last: Option<&'a Self>) -> impl Iterator<Item = &'a Key> {
        let changed = move |(key, outcome): &(&Key, &Outcome)| {
            last.and_then(|last| last.outcomes.get(key)) != Some(outcome)
        };
        self.outcomes.iter().filter(changed).map(|(key, _)| key)
    }

    /// Turns every reason to look at a status into the name of its balancer.
    pub fn name_stale_statuses(&self, stale: &mut Stale) {
        if std::mem::take(&mut stale.every_status) {
            stale.statuses.extend(self.outcomes.keys().cloned());
        }
        let (vnis, services) = (std::mem::take(&mut stale.vnis), std::mem::take(&mut stale.services));
        stale.statuses.extend(vnis.iter().filter_map(|vni| self.by_vni.get(vni)).cloned());
        stale
            .statuses
            .extend(services.iter().filter_map(|service| self.by_service.get(service)).flatten().cloned());
    }
}

/// All but its balancers.
fn cluster(world: &World, settings: &Settings, fleet: &Fleet) -> ClusterConfig {
    let nodes = || world.nodes.iter().map(|(key, node)| (key.name.clone(), node));
    let pods = world.nodes.values().flat_map(|node| &node.pod_ranges);
    let services = world.service_ranges.values().flat_map(|ranges| &ranges.0);
    ClusterConfig {
        version: config::VERSION,
        nodes: nodes().map(|(name, node)| (name, node.addresses.clone())).collect(),
        without_agent: nodes().map(|(name, _)| name).filter(|name| !fleet.contains(name)).collect(),
        leaving: nodes().filter(|(_, node)| node.leaving).map(|(name, _)| name).collect(),
        inside: IpNet::aggregate(&pods.chain(services).chain(&settings.reserved_ranges).copied().collect()),
        balancers: Default::default(),
    }
}
