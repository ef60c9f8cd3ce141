//! Stage 4: builds the config that the agents read, for each admitted balancer and for the cluster.

mod config_maps;
mod health;
mod holds;
mod placement;
mod pods;
mod ports;
mod tcp;

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use ulb_crds::config::{self, BalancerConfig, ClusterConfig};

pub use self::config_maps::{ConfigMapChanges, config_map_changes, owned_metadata};
use self::health::ProbeResults;
pub use self::holds::{expired_holds, next_hold_expiry};
pub use self::pods::refresh_pods;
use self::tcp::ServedTcp;
use super::admit::{Admission, AdmissionResult};
use super::allocate::Addresses;
use super::inputs::Inputs;
use super::intent::{BalancerSpec, Intent};
use super::plan::{Plan, PlannedBalancer, PoolPlan, PreviousConfigs, RunningBalancer};
use crate::agents::nodes::AgentNodes;
use crate::settings::Settings;
use crate::world::World;

pub fn build(
    admissions: Vec<Admission<'_>>,
    pools: PoolPlan,
    previous: &PreviousConfigs<'_>,
    Inputs { world, settings, agents, .. }: Inputs<'_>,
) -> Plan {
    let (probes, tcp) = (ProbeResults::new(world, agents), ServedTcp::new(world));
    let builder = ConfigBuilder { world, settings, previous, probes, tcp };
    let balancers: BTreeMap<_, _> = admissions
        .into_iter()
        .map(|admission| (admission.intent.id.clone(), builder.balancer(admission)))
        .collect();
    let running = balancers.values().filter_map(PlannedBalancer::config).map(|config| config.uid.clone());
    let cluster = cluster_config(world, settings, agents, running.collect());
    Plan::new(balancers, cluster, pools)
}

struct ConfigBuilder<'a> {
    world: &'a World,
    settings: &'a Settings,
    previous: &'a PreviousConfigs<'a>,
    probes: ProbeResults<'a>,
    tcp: ServedTcp,
}

impl ConfigBuilder<'_> {
    fn balancer(&self, Admission { intent, vni, assignment, result }: Admission<'_>) -> PlannedBalancer {
        let (refusal, running) = match result {
            AdmissionResult::Accepted(spec, addresses) => {
                (None, Some(self.accepted(intent, spec, vni, addresses)))
            }
            AdmissionResult::Refused { fault, fallback } => (
                Some(fault),
                fallback.map(|(config, addresses)| self.fallback(intent, config, vni, addresses)),
            ),
        };
        let assignment = assignment.filter(|_| refusal.is_some() || intent.pool_request().is_some());
        PlannedBalancer { vni, assignment, refusal, running }
    }

    /// Looks up the ingress nodes and the backend Services' ports.
    fn accepted(
        &self,
        intent: &Intent,
        spec: &BalancerSpec,
        vni: u32,
        mut addresses: Addresses,
    ) -> RunningBalancer {
        let mut config = spec.draft.clone();
        let unplaced = placement::resolve(&mut config, &addresses.placement, self.world);
        addresses.fault = addresses.fault.or(unplaced);
        let service_fault = ports::resolve(&mut config, self.world);
        let running = self.finish(intent, config, vni, addresses);
        // A Service's own ports are about to be served, once its status has the addresses.
        let tcp_fault = self.tcp.check(&running.config, self.world).filter(|_| spec.other_ports.is_empty());
        RunningBalancer { service_fault, tcp_fault, ..running }
    }

    fn fallback(
        &self,
        intent: &Intent,
        earlier: &BalancerConfig,
        vni: u32,
        addresses: Addresses,
    ) -> RunningBalancer {
        let mut config = earlier.clone();
        if intent.standing_placement.is_some() {
            // The status shows the refusal, and not this fault.
            placement::resolve(&mut config, &addresses.placement, self.world);
        }
        self.finish(intent, config, vni, addresses)
    }

    /// Sets the fields that follow the cluster even while the balancer's current spec is refused.
    fn finish(
        &self,
        intent: &Intent,
        mut config: BalancerConfig,
        vni: u32,
        addresses: Addresses,
    ) -> RunningBalancer {
        config.vni = vni;
        config.addresses = addresses.all;
        config.address_owners = addresses.node_owned;
        config.address_service = addresses.service;
        config.takes_over = addresses.takes_over;
        config.has_other_backends = config.routing.is_some() && tcp::has_backends(&intent.id, self.world);
        let grant = self.settings.grant(&config.namespace, intent.is_tenant);
        config.backends.set_outside_ranges(grant.map(|grant| grant.static_backends.clone()));
        let previous = self.previous.get(&*config.uid);
        config.health = self.probes.results(&config, previous.and_then(|previous| previous.health.as_ref()));
        // `refresh_pods` starts from the previous pods, since a hold or a drain depends on their history.
        if let Some(previous) = previous {
            config.pods.clone_from(&previous.pods);
            // A Service has no generation of its own.
            let next = config.generation.max(previous.affinity_generation.unwrap_or_default() + 1);
            let is_changed = previous.affinity_by != config.affinity_by;
            config.affinity_generation = if is_changed { Some(next) } else { previous.affinity_generation };
        }
        RunningBalancer {
            config: config.with_revision(),
            address_fault: addresses.fault,
            service_fault: None,
            tcp_fault: None,
        }
    }
}

/// `balancers` holds the UIDs of the balancers that run.
fn cluster_config(
    world: &World,
    settings: &Settings,
    agents: &AgentNodes,
    balancers: BTreeSet<String>,
) -> ClusterConfig {
    let nodes = || world.nodes.iter().map(|(key, node)| (key.name.clone(), node));
    let pods = world.nodes.values().flat_map(|node| &node.pod_ranges);
    let services = world.service_ranges.values().flat_map(|ranges| &ranges.0);
    ClusterConfig {
        bgp_peers: BTreeMap::new(),
        version: config::VERSION,
        nodes: nodes().map(|(name, node)| (name, node.addresses.clone())).collect(),
        without_agent: nodes().map(|(name, _)| name).filter(|name| !agents.contains(name)).collect(),
        leaving: nodes()
            .filter(|(name, node)| node.leaving || !agents.is_node_ready(name))
            .map(|(name, _)| name)
            .collect(),
        inside: IpNet::aggregate(&pods.chain(services).chain(&settings.reserved_ranges).copied().collect()),
        balancers,
    }
}
