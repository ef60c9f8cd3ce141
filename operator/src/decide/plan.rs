//! Which balancers run, and with what config.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use ulb_crds::Identity;
use ulb_crds::config::{self, BackendsConfig, BalancerConfig, ClusterConfig};
use ulb_crds::endpoints::ServiceRef;

use super::claims::Claims;
use super::fleet::Fleet;
use super::guards::Guards;
use super::health::Judge;
use super::pods::{self, RollCall};
use super::resolve::{Resolved, Resolver};
use super::{Fault, some_of, vni};
use crate::settings::Settings;
use crate::world::{Key, Stale, World};

pub struct Plan {
    pub outcomes: BTreeMap<Key, Outcome>,
    pub cluster: ClusterConfig,
    by_vni: HashMap<u32, Key>,
    by_service: HashMap<ServiceRef, Vec<Key>>,
    /// The balancers whose pods may not be as their config has them.
    stale_pods: BTreeSet<Key>,
    /// What has been told of each balancer's pods.
    pod_faults: BTreeMap<Key, Vec<Fault>>,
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
    pub fn new(world: &World, settings: &Settings, fleet: &Fleet, last_plan: Option<&Self>) -> Self {
        let last: HashMap<&str, &BalancerConfig> = match last_plan {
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
        let judge = Judge::new(world, fleet);
        let mut claims = Claims::default();
        let mut outcomes = BTreeMap::new();
        for (&(key, balancer, last), vni) in balancers.iter().zip(vni::assign(&had)) {
            let mut admit = |mut resolved: Resolved| {
                guards.check(&resolved.config)?;
                claims.take(key, &resolved.config)?;
                resolved.config.health =
                    judge.verdict(&resolved.config, last.and_then(|it| it.health.as_ref()));
                Ok(resolved)
            };
            let Key { namespace, name } = key;
            let identity =
                Identity { uid: &balancer.uid, namespace, name, generation: balancer.generation, vni };
            let admitted = match &balancer.spec {
                Ok(spec) => admit(resolver.resolve(identity, spec)),
                Err(problems) => Err(Fault::new("Invalid", format!("{}.", some_of(problems, "; ")))),
            };
            let (refusal, mut running) = match admitted {
                Ok(resolved) => (None, Some(resolved)),
                Err(fault) => {
                    (Some(fault), last.and_then(|last| admit(resolver.carry_over(last, vni)?).ok()))
                }
            };
            if let Some((running, last)) = running.as_mut().zip(last) {
                running.config.pods.clone_from(&last.pods);
            }
            outcomes.insert(key.clone(), Outcome { vni, refusal, running });
        }
        let mut plan = Self::indexed(cluster(world, settings, fleet), outcomes);
        plan.stale_pods = plan.changed_since(last_plan).cloned().collect();
        if let Some(last) = last_plan {
            plan.stale_pods.extend(last.stale_pods.iter().cloned());
            plan.pod_faults.clone_from(&last.pod_faults);
            plan.pod_faults.retain(|key, _| plan.outcomes.contains_key(key));
        }
        plan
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
        Self {
            outcomes,
            cluster,
            by_vni,
            by_service,
            stale_pods: BTreeSet::new(),
            pod_faults: BTreeMap::new(),
        }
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
    pub fn name_stale_statuses(&mut self, stale: &mut Stale) {
        let every = std::mem::take(&mut stale.every_status).then(|| self.outcomes.keys());
        let (vnis, services) = (std::mem::take(&mut stale.vnis), std::mem::take(&mut stale.services));
        let of_vnis = vnis.iter().filter_map(|vni| self.by_vni.get(vni));
        let of_services = services.iter().filter_map(|service| self.by_service.get(service)).flatten();
        for key in every.into_iter().flatten().chain(of_vnis).chain(of_services) {
            stale.statuses.insert(key.clone());
            self.stale_pods.insert(key.clone());
        }
    }

    /// Brings the configs' pods up to date, without a new plan. Returns the faults that are news.
    pub fn follow_pods(&mut self, world: &World, stale: &mut Stale, now: Timestamp) -> Vec<(Key, Fault)> {
        let (roll_call, mut news) = (RollCall::new(world, now), Vec::new());
        for key in std::mem::take(&mut self.stale_pods) {
            let Some(running) = self.outcomes.get_mut(&key).and_then(|it| it.running.as_mut()) else {
                continue;
            };
            let (pods, faults) = roll_call.of(&running.config);
            stale.config_files |= pods != running.config.pods;
            running.config.pods = pods;
            let told = self.pod_faults.remove(&key).unwrap_or_default();
            news.extend(faults.iter().filter(|it| !told.contains(it)).map(|it| (key.clone(), it.clone())));
            self.pod_faults.extend((!faults.is_empty()).then_some((key, faults)));
        }
        news
    }

    /// By VNI, when each balancer's next wait under `holdFor` ends.
    pub fn ends_of_holds(&self) -> impl Iterator<Item = (u32, Timestamp)> {
        self.configs().filter_map(|config| Some((config.vni, pods::next_end(config)?)))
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
        leaving: nodes()
            .filter(|(name, node)| node.leaving || !fleet.is_ready(name))
            .map(|(name, _)| name)
            .collect(),
        inside: IpNet::aggregate(&pods.chain(services).chain(&settings.reserved_ranges).copied().collect()),
        balancers: Default::default(),
    }
}
